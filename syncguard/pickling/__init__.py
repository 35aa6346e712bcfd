"""This package converts a guard to and from its pickled record, and reads older pickles too."""
