"""Runs a step that crashed or made a NaN again, in another process that can change nothing."""
