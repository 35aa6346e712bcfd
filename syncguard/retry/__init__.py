"""Runs a crashed step again in another process."""
