"""This package renders and stores findings. Every output shows the same record."""
