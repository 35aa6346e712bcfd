"""This package finds ranks that should hold the same weights and learning rates, and do not."""
