"""Finds and locates races inside one step, by comparing its replays."""
