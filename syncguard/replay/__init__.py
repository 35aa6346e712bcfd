"""Runs a step under a plan, compares its results between replays, and undoes the step."""
