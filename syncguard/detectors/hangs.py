"""This module notices a run that makes no progress. It only reports, as the job may carry on."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import traceback
from dataclasses import replace
from types import FrameType
from typing import NamedTuple

import torch

from syncguard.base import stacks, torch_private
from syncguard.base.process import OWN_THREAD, process
from syncguard.cuda import health
from syncguard.distributed import whereabouts
from syncguard.findings import Finding
from syncguard.runtime.detector import StepObserver
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.run import Run

_PATIENCE_WHEN_SLOW = 10
"""The timeout is multiplied by this while the job compiles or saves, which can take many minutes in
a healthy job. The factor is a judgement: a late report is better than a false one.
"""
_QUERY_TIMEOUT_S = 2.0
_ON_THE_GPU = "Look for a kernel that never ends, or a collective that another rank never joined."
_ON_THE_HOST = "Look in the stacks for a lock, a queue or a loader that is being waited for."
_IN_A_CHECK = (
    "Run with SYNCGUARD=off to see whether the job hangs without the guard.\nIf it does not, put "
    "the line above behind `if not syncguard.is_replaying():`, and report this as a bug."
)


class _Look(NamedTuple):
    """A `_Look` describes the stack of the loop's thread at one poll by the watchdog thread."""

    files: list[str]
    """These are the files on the stack of the loop's thread."""
    fetch: object
    """This object identifies the fetch of a batch that the loop is waiting for between two steps,
    or is None. It stays the same object until that batch arrives.
    """
    lines: object
    """This holds the count of loaded batches and the stack's lines, or None outside the loop."""

    def stands_still_since(self, earlier: _Look) -> bool:
        """Return whether the loop has made no progress since an earlier poll of its thread.

        That is so if it waits in the same fetch, or is at the same lines with no new batch loaded.
        Between steps, nothing else counts as a lack of progress.

        Between steps, nothing else counts as a lack of progress.
        """
        is_same_fetch = bool(self.fetch) and self.fetch is earlier.fetch
        return is_same_fetch or (self.lines is not None and self.lines == earlier.lines)


class HangDetector(StepObserver):
    """A `HangDetector` runs a watchdog thread that reports a loop that stops making progress."""

    name, part = "hang reports", "hangs"

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._progress = (0.0, False)
        """This holds the time of the last progress, and whether a step is running."""
        self._is_checking = False

    def start_loop(self, run: Run, loop: LoopState) -> None:
        if self._thread is None and run.options.hang_timeout_s is not None:
            self._timeout_s, self._loop_thread = run.options.hang_timeout_s, threading.get_ident()
            self._progress = (time.perf_counter(), False)
            self._stop = threading.Event()
            self._thread = threading.Thread(
                None, self._report_stalls, OWN_THREAD, [run], daemon=True
            )
            self._thread.start()

    def before_step(self, *_: object) -> None:
        self._progress = (time.perf_counter(), True)

    before_replay = before_step  # type: ignore[assignment]

    def before_check(self, *_: object) -> None:
        self._is_checking = True

    def after_check(self, *_: object) -> None:
        self._is_checking = False
        self._progress = (time.perf_counter(), True)

    def after_step(self, *_: object) -> None:
        self._progress = (time.perf_counter(), False)

    on_error = after_step  # type: ignore[assignment]

    def close(self, gpu_idle: bool) -> None:
        thread, self._thread, self._is_checking = self._thread, None, False
        if thread is not None:
            self._stop.set()
            thread.join(2 * _QUERY_TIMEOUT_S)

    def _report_stalls(self, run: Run) -> None:
        """Look at the loop's thread every second or so, and report each stall once.

        Time does not count while the whole process is suspended, or while the program is doing
        something else between two steps.
        """
        reported, interval = None, min(self._timeout_s / 8, 1.0)
        now, excused_until = time.perf_counter(), 0.0
        look = _Look([], None, None)
        while not self._stop.wait(interval):
            last, now = now, time.perf_counter()
            since, in_step = self._progress
            earlier, look = look, self._look(run)
            was_suspended = now - last > interval + self._timeout_s / 2
            if was_suspended or not (in_step or look.stands_still_since(earlier)):
                excused_until = now
            seconds = now - max(since, excused_until)
            if since != reported and seconds > self._allowed(look.files):
                reported = since
                finding = self._finding(seconds, sys._current_frames(), _is_busy(run.stream))
                finding = run.step.stamp(finding, run.rank) if run.step else finding
                run.publisher.reporter.publish([replace(finding, rank=run.rank)], run.logger_step)

    def _look(self, run: Run) -> _Look:
        """Return a `_Look` that describes the current stack of the loop's thread.

        It keeps no frame of a step, since a frame would keep its tensors alive, and a check's whole
        snapshot.
        """
        stack = stacks.all_frames(sys._current_frames().get(self._loop_thread))
        adapters = [loop.adapter for loop in list(run.loops.values())]
        fetch = next(filter(None, (adapter.fetch_in(stack) for adapter in adapters)), None)
        plain_loops = [adapter.plain_loops for adapter in adapters]
        is_in_loop = any(loops is None or loops.are_running_in(stack) for loops in plain_loops)
        lines = process.batches_loaded, [(frame.f_code, frame.f_lineno) for frame in stack]
        files = [frame.f_code.co_filename.replace(os.sep, "/") for frame in stack]
        _, in_step = self._progress
        return _Look(files, None if in_step else fetch, lines if is_in_loop else None)

    def _allowed(self, files: list[str]) -> float:
        """Return for how many seconds there may be no progress, given the files on the stack."""
        if any(file.endswith(("/bdb.py", "/pydevd.py")) for file in files):
            return float("inf")  # a debugger
        slow = any(part in file for file in files for part in torch_private.SLOW_FILES)
        return self._timeout_s * (_PATIENCE_WHEN_SLOW if slow else 1)

    def _finding(self, seconds: float, frames: dict[int, FrameType], busy: bool | None) -> Finding:
        """Return the finding for a hang, with every thread's stack and every rank's position."""
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        threads = {
            f"{names.get(ident, 'thread')} ({ident})": "".join(traceback.format_stack(frame))
            for ident, frame in frames.items()
            if ident != threading.get_ident()
        }
        stack = stacks.capture(frames[self._loop_thread]) if self._loop_thread in frames else ()
        what = "step" if self._progress[1] else "run"
        message = f"The {what} has made no progress for {seconds:.3g} s. The job keeps running."
        fix = f"{_ON_THE_GPU if busy else _ON_THE_HOST} If it is only slow, raise hang_timeout_s."
        if self._is_checking:
            message, fix = f"This is SyncGuard's own check, not a real step. {message}", _IN_A_CHECK
        ranks = whereabouts.as_evidence()
        return Finding(
            kind="hang",
            message=message,
            fix=fix,
            sites=(stacks.site_of("stuck", stack, lane="host"),) if stack else (),
            evidence={"seconds": round(seconds, 1), "gpu_busy": busy, "threads": threads, **ranks},
        )


def _is_busy(stream: torch.cuda.Stream | None) -> bool | None:
    """Return whether a stream has work queued, or None if that cannot be learnt.

    The query runs on a helper thread with a timeout, since the stuck thread may hold the driver's
    lock.
    """
    with contextlib.suppress(RuntimeError, TimeoutError):
        if stream is not None:
            return not health.on_helper_thread(stream.query, stream.device).result(_QUERY_TIMEOUT_S)
    return None
