"""Pickled guards of version 0.1.0 import this module as `syncguard.crashes.weights`."""


class Weights:
    """An unpickled `Weights` only holds its attributes, for `version_0_1.read`."""
