"""Pickled guards of version 0.1.0 import this package as `syncguard.crashes`."""
