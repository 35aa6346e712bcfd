"""On the PYTHONPATH of a job, so it holds nothing else."""
