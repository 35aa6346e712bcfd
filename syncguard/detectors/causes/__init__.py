"""Holds the analyses that explain varying or wrong results when no race is the cause."""
