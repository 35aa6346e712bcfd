"""Finds CUDA ordering bugs and explains device-side asserts. Only these names are public."""

from syncguard import moved, options
from syncguard.base import torch_private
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
if (
    not options.is_switched_off()
):  # a guard is often made after the process group, which is too late
    torch_private.turn_on_flight_recorder()
