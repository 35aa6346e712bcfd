"""Measure what the guard costs against its targets. Run `python -m benchmarks` in a checkout."""
