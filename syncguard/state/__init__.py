"""Finds all that a step reaches, saves it, and puts it back."""
