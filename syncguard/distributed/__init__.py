"""This package lets several ranks agree on a check, and replay a step together."""
