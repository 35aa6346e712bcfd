"""Runs real steps, and calls the detectors around them."""
