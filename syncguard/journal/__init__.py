"""This package stores the journal that each run keeps, and compares two. It needs no GPU."""
