"""Detects a loss or weights that become NaN or infinite, and finds where those values began."""
