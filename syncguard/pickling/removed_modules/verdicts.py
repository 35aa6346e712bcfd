"""Pickled guards of version 0.1.0 import this module as `syncguard.verdicts`."""


class Verdicts:
    """An unpickled `Verdicts` only holds its attributes, for `version_0_1.read`."""
