"""A pickled or copied guard holds the record that this module defines, in place of its monitor.

Apart from the objects in the user's own options, the record holds plain values only. It therefore
depends on the name of no private class or attribute.
"""

from __future__ import annotations

import dataclasses
from typing import Any, TypedDict

from syncguard.detectors import built_in
from syncguard.options import Options
from syncguard.reporting.reporter import SavedReport
from syncguard.runtime import checkpoint
from syncguard.runtime.monitor import Monitor

FORMAT = 1


class GuardRecord(TypedDict):
    """A `GuardRecord` holds all that a copy of a guard needs. The copy starts with no run open."""

    format: int
    options: dict[str, Any]
    """The options are stored as the keyword arguments of the guard's constructor."""
    state_dict: dict[str, Any]
    name: str
    """Ranks find one another's guards by this name, so spawned ranks must all get the same."""
    report: SavedReport
    """This is the guard's report so far. A spawned rank adds to it, and so repeats no finding."""


def record_of(monitor: Monitor) -> GuardRecord:
    """Return the record of a guard's monitor."""
    options = monitor.options
    return GuardRecord(
        format=FORMAT,
        options={field.name: getattr(options, field.name) for field in dataclasses.fields(options)},
        state_dict=checkpoint.save(monitor),
        name=monitor.name,
        report=monitor.publisher.reporter.save(),
    )


def monitor_from(record: GuardRecord) -> Monitor:
    """Make a new monitor that carries on from a record."""
    if record["format"] != FORMAT:
        raise ValueError(
            f"SyncGuard: this pickled guard has format {record['format']!r}, and this version "
            f"reads format {FORMAT}. Upgrade syncguard to load it."
        )
    monitor = Monitor(Options(**record["options"]), record["name"], built_in)
    monitor.publisher.reporter.restore(record["report"])
    checkpoint.load(monitor, record["state_dict"])  # after the report, which its totals include
    return monitor
