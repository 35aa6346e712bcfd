"""Holds the lowest layer: call stacks, patching, process-wide state and uses of private APIs."""
