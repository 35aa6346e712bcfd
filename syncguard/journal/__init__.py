"""The journal that each run keeps, and the comparison of two. Nothing here needs a GPU."""
