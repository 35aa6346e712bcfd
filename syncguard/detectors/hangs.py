"""Notices a run that makes no progress. It only reports: the job may yet carry on."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import traceback
from dataclasses import replace
from types import FrameType

import torch

from syncguard.base import stacks, torch_private
from syncguard.base.process import OWN_THREAD, process
from syncguard.cuda import health
from syncguard.distributed import whereabouts
from syncguard.findings import Finding
from syncguard.runtime.detector import StepObserver
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.run import Run

_PATIENCE_FOR_THOSE = 10
_QUERY_TIMEOUT_S = 2.0
_ON_THE_GPU = "Look for a kernel that never ends, or a collective that another rank never joined."
_ON_THE_HOST = "Look in the stacks for a lock, a queue or a loader that is being waited for."
_IN_A_CHECK = (
    "Run with SYNCGUARD=off to see whether the job hangs without the guard. If it does not, put "
    "the line above behind `if not syncguard.is_replaying():`, and report this as a bug."
)


class HangDetector(StepObserver):
    """Notes each sign of progress, for a thread that looks at it now and then."""

    name, part = "hang reports", "hangs"

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._progress = (0.0, False)
        """The time of the last progress, and whether a step is running."""
        self._is_checking = False

    def start_loop(self, run: Run, loop: LoopState) -> None:
        if self._thread is None and run.options.hang_timeout_s is not None:
            self._timeout_s, self._watched = run.options.hang_timeout_s, threading.get_ident()
            self._progress = (time.perf_counter(), False)
            self._stop = threading.Event()
            self._thread = threading.Thread(None, self._watch, OWN_THREAD, [run], daemon=True)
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

    def _watch(self, run: Run) -> None:
        reported, interval = None, min(self._timeout_s / 8, 1.0)
        now, excused_until = time.perf_counter(), 0.0
        place: tuple[object, object] = (None, None)
        while not self._stop.wait(interval):
            last, now, (since, in_step) = now, time.perf_counter(), self._progress
            earlier = place
            files, place = self._look(run)
            is_still = (place[0] and place[0] is earlier[0]) or (
                place[1] and place[1] == earlier[1]
            )
            was_suspended = now - last > interval + self._timeout_s / 2
            if was_suspended or not (in_step or is_still):
                excused_until = now
            seconds = now - max(since, excused_until)
            if since != reported and seconds > self._allowed(files):
                reported = since
                finding = self._finding(seconds, sys._current_frames(), _is_busy(run.stream))
                finding = run.step.stamp(finding, run.rank) if run.step else finding
                run.publisher.reporter.publish([replace(finding, rank=run.rank)], run.logger_step)

    def _look(self, run: Run) -> tuple[list[str], tuple[object, object]]:
        """The files on the loop's stack, its fetch, and its lines while it is in the loop.

        Between steps, only a fetch that lasts, or lines that never change while no DataLoader
        gives a batch, are a lack of progress.
        A frame that was kept would keep its tensors, and with them a check's whole snapshot.
        """
        stack = stacks.all_frames(sys._current_frames().get(self._watched))
        adapters = [loop.adapter for loop in list(run.loops.values())]
        fetch = next(filter(None, (each.fetch_in(stack) for each in adapters)), None)
        codes = [each.f_code for each in stack]
        loops = [each.plain_loops for each in adapters]
        is_in_loop = any(each is None or each.are_running_in(stack) for each in loops)
        lines = process.batches_loaded, [(each.f_code, each.f_lineno) for each in stack]
        files = [each.co_filename.replace(os.sep, "/") for each in codes]
        return files, (None if self._progress[1] else fetch, lines if is_in_loop else None)

    def _allowed(self, files: list[str]) -> float:
        if any(file.endswith(("/bdb.py", "/pydevd.py")) for file in files):
            return float("inf")  # a debugger
        slow = any(part in file for file in files for part in torch_private.SLOW_FILES)
        return self._timeout_s * (_PATIENCE_FOR_THOSE if slow else 1)

    def _finding(self, seconds: float, frames: dict[int, FrameType], busy: bool | None) -> Finding:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        threads = {
            f"{names.get(ident, 'thread')} ({ident})": "".join(traceback.format_stack(frame))
            for ident, frame in frames.items()
            if ident != threading.get_ident()
        }
        stack = stacks.capture(frames[self._watched]) if self._watched in frames else ()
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
    """Asked from yet another thread, since the stuck one may hold the driver's lock."""
    with contextlib.suppress(RuntimeError, TimeoutError):
        if stream is not None:
            return not health.on_helper_thread(stream.query, stream.device).result(_QUERY_TIMEOUT_S)
    return None
