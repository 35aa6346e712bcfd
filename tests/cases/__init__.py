"""Programs with one planted bug and a fixed twin, and correct ones that look suspicious."""
