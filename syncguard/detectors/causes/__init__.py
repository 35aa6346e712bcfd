"""Explains results that vary or go wrong with no race."""
