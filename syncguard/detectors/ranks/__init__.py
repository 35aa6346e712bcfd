"""This package finds ranks that have fallen out of step, from torch's Flight Recorder."""
