"""Detection and cost, beside the alternatives. Run `python -m benchmarks` in a checkout."""
