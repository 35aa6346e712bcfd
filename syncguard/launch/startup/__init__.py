"""This folder holds the `sitecustomize` of `syncguard run`.

It goes on a job's PYTHONPATH, so it must hold nothing else.
"""
