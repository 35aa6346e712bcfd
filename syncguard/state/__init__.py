"""Finds all the state that a step can access, saves it, and restores it."""
