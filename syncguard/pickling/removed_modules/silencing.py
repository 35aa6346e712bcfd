"""Pickled guards of version 0.1.0 import this module as `syncguard.silencing`."""


class Silencer:
    """An unpickled `Silencer` only holds its attributes, for `version_0_1.read`."""


class Rule:
    """An unpickled `Rule` only holds its attributes, for `version_0_1.read`."""
