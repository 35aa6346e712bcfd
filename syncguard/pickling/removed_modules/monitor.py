"""Pickled guards of version 0.1.0 import this module as `syncguard.monitor`."""


class Monitor:
    """An unpickled `Monitor` only holds its attributes, for `version_0_1.read`."""
