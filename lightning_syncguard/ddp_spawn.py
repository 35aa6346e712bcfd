"""Under ddp_spawn and in notebooks, the callback that the user holds never sees a step.

Rank 0 leaves word of where the files are, and the parent reads its report from them.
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


def _word(monitor: Monitor, parent: int) -> Path:
    return Path(tempfile.gettempdir(), f"syncguard-{monitor.verdicts.reporter.run_id}-{parent}")


def leave_word(monitor: Monitor, trainer: Any, dirpath: Path) -> None:
    parent, launcher = multiprocessing.parent_process(), trainer.strategy.launcher
    if not (parent and parent.pid and hasattr(launcher, "procs")):
        return
    if trainer.is_global_zero:
        with suppress(OSError), _word(monitor, parent.pid).open("x") as file:
            file.write(str(dirpath))
    else:  # these add up over the ranks, and rank 0 carries those of earlier launches
        coverage = monitor.verdicts.report._coverage
        coverage.ignored = coverage.repeats = 0


def collect(monitor: Monitor) -> None:
    word = _word(monitor, os.getpid())
    with suppress(OSError, ValueError):
        merged = files.read_folder(word.read_text(), [monitor.verdicts.reporter.run_id])
        vars(monitor.verdicts.report).update(vars(merged))
        word.unlink()
