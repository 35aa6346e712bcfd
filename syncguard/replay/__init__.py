"""Runs a step under a plan, compares it, and undoes it."""
