"""This folder holds empty classes under the names that pickled guards of version 0.1.0 import.

It is on `syncguard.__path__`, so `monitor.py` is found as `syncguard.monitor`. Nothing but an old
pickle imports these modules.
"""
