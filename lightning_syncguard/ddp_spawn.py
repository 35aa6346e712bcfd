"""This module brings the report back from ranks that the trainer has spawned or forked.

Under ddp_spawn and in notebooks, the user's own callback object never sees a step. So rank 0 writes
the path of the results folder to a marker file, and the parent reads its report from that folder.
"""

from __future__ import annotations

import multiprocessing
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_syncguard import private
from syncguard.reporting import files
from syncguard.runtime.monitor import Monitor


def _marker(monitor: Monitor, parent: int) -> Path:
    return Path(tempfile.gettempdir(), f"syncguard-{monitor.publisher.reporter.run_id}-{parent}")


def write_marker(monitor: Monitor, trainer: Any, dirpath: Path) -> None:
    """On a spawned rank 0, write the results folder's path to a marker file for the parent.

    Other spawned ranks reset their counts of ignored and repeated findings, which add up over
    ranks.
    """
    parent = multiprocessing.parent_process()
    if not (parent and parent.pid and private.starts_processes(trainer)):
        return
    if trainer.is_global_zero:
        with suppress(OSError), _marker(monitor, parent.pid).open("x") as file:
            file.write(str(dirpath))
    else:  # these add up over the ranks, and rank 0 carries those of earlier launches
        coverage = monitor.publisher.report._coverage
        coverage.ignored = coverage.repeats = 0


def collect(monitor: Monitor) -> None:
    """Replace the parent's report with that of its ranks, if they have left a marker."""
    marker = _marker(monitor, os.getpid())
    with suppress(OSError, ValueError):
        merged = files.read_folder(marker.read_text(), [monitor.publisher.reporter.run_id])
        vars(monitor.publisher.report).update(vars(merged))
        marker.unlink()
