"""Under ddp_spawn and in notebooks, the callback that the user holds never sees a step.

Rank 0 notes in a marker file where the files are, and the parent reads its report from them.
"""

from __future__ import annotations

import multiprocessing
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from syncguard.reporting import files
from syncguard.runtime.monitor import Monitor


def _marker(monitor: Monitor, parent: int) -> Path:
    return Path(tempfile.gettempdir(), f"syncguard-{monitor.publisher.reporter.run_id}-{parent}")


def write_marker(monitor: Monitor, trainer: Any, dirpath: Path) -> None:
    parent, launcher = multiprocessing.parent_process(), trainer.strategy.launcher
    if not (parent and parent.pid and hasattr(launcher, "procs")):
        return
    if trainer.is_global_zero:
        with suppress(OSError), _marker(monitor, parent.pid).open("x") as file:
            file.write(str(dirpath))
    else:  # these add up over the ranks, and rank 0 carries those of earlier launches
        coverage = monitor.publisher.report._coverage
        coverage.ignored = coverage.repeats = 0


def collect(monitor: Monitor) -> None:
    marker = _marker(monitor, os.getpid())
    with suppress(OSError, ValueError):
        merged = files.read_folder(marker.read_text(), [monitor.publisher.reporter.run_id])
        vars(monitor.publisher.report).update(vars(merged))
        marker.unlink()
