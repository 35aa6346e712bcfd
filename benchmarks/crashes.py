"""Measure how long a user waits between a fault on the GPU and the first message naming its line.

Each case faults the GPU. So they come last in a run, and one starts only when the one before it has
gone. The run holds the lock of `tests/gpu_lock.py`.
"""

from __future__ import annotations

import contextlib
import io
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.plan import Plan
from benchmarks.tables import Table, Target
from benchmarks.training import FRAMEWORKS, account
from benchmarks.workers import Deadline, Figures, Link, WorkerError, forked
from tests.cases import crashes
from tests.harness import GUARDS, marked_lines, run

_MOST_S = 2.0
_CASES = {
    "A label out of range": (crashes.LabelOutOfRange, "lightning"),
    "An index out of range in compiled code": (crashes.CompiledLookup, "ignite"),
}


class _TimedConsole(io.StringIO):
    """This stands in for stderr, and notes when each piece of text was written."""

    def __init__(self) -> None:
        super().__init__()
        self.writes: list[tuple[float, str]] = []

    def write(self, text: str) -> int:
        self.writes.append((time.perf_counter(), text))
        return len(text)


def _crash(kind: type[crashes.Case], framework: str, device: str, link: Link) -> None:
    """Time a crash from the fetch of the bad batch, which is a step or two before its error."""
    case, guard, console, fetches = kind(), GUARDS[framework](), _TimedConsole(), []
    case.device = device

    def batches() -> Iterator[Any]:
        for batch in case.batches(24):
            fetches.append(time.perf_counter())
            yield batch

    with contextlib.redirect_stderr(console), contextlib.suppress(RuntimeError, IndexError):
        run(framework, case, guard, loader=batches())
    bad_batch_at = fetches[crashes.BAD_STEP]
    figures = {
        "lines": [f"{Path(file).name}:{line}" for file, line in marked_lines(kind)],
        "console": [(at - bad_batch_at, text) for at, text in console.writes if at > bad_batch_at],
        "seconds_to_exit": time.perf_counter() - bad_batch_at,
        "guard": account(guard.report),
    }
    link.pause(figures)  # a return could free pinned memory, which aborts a crashed process


def measure(plan: Plan, deadline: Deadline) -> Iterator[tuple[str, Figures]]:
    cases = dict(_CASES)
    if plan.device == "cuda":
        from tests.cases.faulting_kernels import InTriton

        cases["An illegal access in a Triton kernel"] = (InTriton, "ignite")
    for index, (title, (kind, framework)) in enumerate(cases.items()):
        with forked([partial(_crash, kind, framework, plan.device)]) as (worker,):
            try:
                figures = worker.receive(deadline.limit_for_one_of(len(cases) - index))
            except WorkerError as error:
                figures = error.figures
        yield f"{title}, {FRAMEWORKS[framework]}", figures


def _cells(name: str, figures: Figures) -> list[str | Target]:
    lines = figures["lines"]
    mentions = (at for at, text in figures["console"] if any(line in text for line in lines))
    if (seconds := min(mentions, default=None)) is None:
        finding = Target("never", False, needs_gpu=True)
    else:
        text = f"{seconds:.1f} s (limit {_MOST_S:.0f} s)"
        finding = Target(text, seconds <= _MOST_S, needs_gpu=True)
    return [finding, f"{figures['seconds_to_exit']:.1f} s"]


TABLES = (Table(("Crash", "Until its line is printed", "Until the job ends"), _cells),)
