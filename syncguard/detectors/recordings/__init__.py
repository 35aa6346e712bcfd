"""Finds the races that a recording of real iterations proves. Nothing here delays or replays."""
