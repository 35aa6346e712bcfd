"""Finds CUDA ordering bugs and explains device-side asserts. Only these names are public."""

from syncguard import moved
from syncguard.base.process import is_replaying
from syncguard.findings import Finding, Frame, Site, SyncGuardError
from syncguard.guard import Guard
from syncguard.once import assert_no_races, check
from syncguard.report import Report

__all__ = [
    "Finding",
    "Frame",
    "Guard",
    "Report",
    "Site",
    "SyncGuardError",
    "assert_no_races",
    "check",
    "is_replaying",
]

moved.register_guard_modules()
