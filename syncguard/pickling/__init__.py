"""This package turns a guard into what its pickle holds, and reads every release's pickles."""
