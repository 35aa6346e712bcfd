"""Races between the loader and the step, and across steps. Only shadow reads are delayed."""
