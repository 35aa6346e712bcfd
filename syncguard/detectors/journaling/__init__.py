"""Keeps the journal of each run, which `syncguard compare` reads."""
