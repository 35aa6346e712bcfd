"""Holds what every other layer builds on: stacks, patching, process-wide state and private APIs."""
