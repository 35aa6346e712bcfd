"""Notices a loss or weights that stop being finite, and traces that back."""
