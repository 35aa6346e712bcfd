"""Notices a step that makes no progress. It only reports: the job may yet carry on."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

import torch

from syncguard.base import stacks
from syncguard.findings import Finding

_SLOW_BY_NATURE = ("torch/_dynamo/convert_frame", "torch/_inductor/compile", "torch/serialization")
_PATIENCE_FOR_THOSE = 10
_QUERY_TIMEOUT_S = 2.0


class Watchdog:
    def __init__(
        self,
        timeout_s: float,
        progress: Callable[[], tuple[float, bool]],
        report: Callable[[Finding], None],
        fetch_in: Callable[[list[FrameType]], object],
    ) -> None:
        """`progress` gives the time of the last progress, and whether a step is running.

        Between steps only a fetch can hang. `fetch_in` gets the loop's stack, innermost first,
        and returns something that stands for the fetch in it, if there is one.
        """
        self._progress, self._fetch_in = progress, fetch_in
        self.stream: torch.cuda.Stream | None = None
        self._timeout_s, self._report = timeout_s, report
        self._watched = threading.get_ident()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="syncguard", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join(2 * _QUERY_TIMEOUT_S)

    def _watch(self) -> None:
        reported, interval = None, min(self._timeout_s / 4, 10.0)
        now, excused_until = time.perf_counter(), 0.0
        fetch: object = None
        while not self._stop.wait(interval):
            last, now, (since, in_step) = now, time.perf_counter(), self._progress()
            stack = self._stack()
            files = [each.f_code.co_filename.replace(os.sep, "/") for each in stack]
            earlier, fetch = fetch, None if in_step else self._fetch_in(stack)
            was_suspended = now - last > interval + self._timeout_s / 2
            if was_suspended or not (in_step or (fetch and fetch is earlier)):
                excused_until = now
            seconds = now - max(since, excused_until)
            if since != reported and seconds > self._allowed(files):
                reported = since
                self._report(self._finding(seconds, sys._current_frames()))

    def _stack(self) -> list[FrameType]:
        frame = sys._current_frames().get(self._watched)
        return [each for each, _ in traceback.walk_stack(frame)] if frame else []

    def _allowed(self, files: list[str]) -> float:
        if any(file.endswith(("/bdb.py", "/pydevd.py")) for file in files):
            return float("inf")  # a debugger
        slow = any(part in file for file in files for part in _SLOW_BY_NATURE)
        return self._timeout_s * (_PATIENCE_FOR_THOSE if slow else 1)

    def _finding(self, seconds: float, frames: dict[int, FrameType]) -> Finding:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        threads = {
            f"{names.get(ident, 'thread')} ({ident})": "".join(traceback.format_stack(frame))
            for ident, frame in frames.items()
            if ident != threading.get_ident()
        }
        stack = stacks.capture(frames[self._watched]) if self._watched in frames else ()
        busy = self._gpu_is_busy()
        return Finding(
            kind="hang",
            message=f"The step has made no progress for {seconds:.3g} s. The job keeps running.",
            fix=(
                "Look for a kernel that never ends, or a collective that another rank never joined."
                if busy
                else "Look in the stacks for a lock, a queue or a loader that is being waited for."
            )
            + " If it is only slow, raise hang_timeout_s.",
            sites=(stacks.site_of("stuck", stack, lane="host"),) if stack else (),
            evidence={"seconds": round(seconds, 1), "gpu_busy": busy, "threads": threads},
        )

    def _gpu_is_busy(self) -> bool | None:
        """Asked from yet another thread, since the stuck one may hold the driver's lock."""
        answers: list[bool] = []

        def ask(stream: torch.cuda.Stream) -> None:
            with contextlib.suppress(RuntimeError):
                answers.append(not stream.query())

        if self.stream is not None:
            asker = threading.Thread(target=ask, args=(self.stream,), daemon=True)
            asker.start()
            asker.join(_QUERY_TIMEOUT_S)
        return answers[0] if answers else None
