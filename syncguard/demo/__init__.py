"""This package holds the programs of `syncguard demo`. Findings treat them as the user's code."""
