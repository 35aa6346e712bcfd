"""Races inside one step: replay, compare, locate."""
