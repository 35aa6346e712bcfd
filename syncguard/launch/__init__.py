"""This package starts a guard in each Python process of a job under `syncguard run`."""
