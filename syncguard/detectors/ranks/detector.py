"""This module tells the process's `RankTracker` how far each loop has come."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

from syncguard.detectors.ranks.position import CUT_OFF, FAILED, RUNNING, Progress
from syncguard.detectors.ranks.tracker import RankTracker
from syncguard.distributed.timeouts import timeouts
from syncguard.findings import BETWEEN_BATCHES, Finding
from syncguard.runtime.adapter import Step
from syncguard.runtime.detector import StepObserver
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.run import Run

_OF_A_COLLECTIVE = re.compile(r"gloo|nccl", re.IGNORECASE)
_LOOKS = 8
"""After a failed collective the ranks' positions are compared this many times, for about 4 s in
all. That is within the 6 s by which an abort is delayed.
"""
_NO_RECORDER = "whether ranks are in step, since torch's Flight Recorder is off"


class RankDetector(StepObserver):
    """A `RankDetector` tells the process's `RankTracker` how far one guard's loops have come.

    It adds no collective and no sync.
    """

    name, part = "comparisons of ranks", "ranks"

    def __init__(self) -> None:
        self._tracker: RankTracker | None = None
        self._counts: dict[str, Progress] = {}
        self._has_failed = False
        self._labelling = ExitStack()

    def is_idle(self, loops: Collection[LoopState]) -> bool:
        return self._tracker is None

    def start_loop(self, run: Run, loop: LoopState) -> None:
        """Join the process's tracker, if there are several ranks, and count the loop's new run."""
        if self._tracker is None and loop.adapter.has_real_steps:
            self._run, self._tracker, self._has_failed = run, RankTracker.current(), False
            if self._tracker is not None:
                self._tracker.open_runs += 1
        if (tracker := self._tracker) is None:
            return
        tracker.is_cut_off = False
        self._labelling.enter_context(loop.adapter.labelling_collectives())
        tracker.loop_thread, tracker.positions.dirpath = threading.get_ident(), run.dirpath
        publisher, dirpath, rank, loggers = run.publisher, run.dirpath, run.rank, run.loggers()

        def publish(finding: Finding) -> None:
            publisher.reporter.open(dirpath, loggers, rank)  # the run may be over
            publisher.reporter.publish([finding], finding.step)

        if tracker.open_runs == 1:
            tracker.publish = publish
            tracker.on_failure = partial(publisher.tell_failure, f"its {self.name} are disabled")
        earlier = self._latest(loop)
        self._counts[earlier.loop] = earlier._replace(run=earlier.run + 1, is_in_step=False)
        self.between_batches(loop)

    def _latest(self, loop: LoopState) -> Progress:
        return self._counts.get(loop.adapter.name) or Progress(loop.adapter.name)

    def _mark(self, progress: Progress) -> None:
        """Record a loop's progress with the time, so that collectives can be tied to batches."""
        assert self._tracker is not None
        self._counts[progress.loop] = progress
        self._tracker.marks.append((time.time_ns(), progress))

    def before_step(self, loop: LoopState, step: Step, batch: Any) -> None:
        if self._tracker is not None:
            self._tracker.is_cut_off = False
            name, run, batches = self._latest(loop).batch
            progress = Progress(
                name,
                run,
                batches + 1,
                is_in_step=True,
                step=step.number,
                batch_index=step.batch_index,
                kind=step.adapter.loop,
                is_in_loop=True,
            )
            self._mark(progress)

    def before_check(self, *_: object) -> None:
        if self._tracker is not None:
            self._tracker.is_checking = True

    def after_check(self, *_: object) -> None:
        if self._tracker is not None:
            self._tracker.is_checking = False

    def after_step(self, loop: LoopState, step: Step, batch: Any) -> None:
        if self._tracker is not None:
            latest = self._latest(loop)
            kind, is_plain = step.adapter.loop, step.adapter.caller is not None
            self._mark(latest._replace(is_in_step=False, kind=kind, is_in_loop=not is_plain))

    def between_batches(self, loop: LoopState) -> None:
        if self._tracker is not None:
            latest = self._latest(loop)
            self._mark(latest._replace(batch_index=BETWEEN_BATCHES, is_in_loop=False))

    def end_loop(self, loops: list[LoopState]) -> None:
        if (tracker := self._tracker) is not None:
            for loop in loops:
                self.between_batches(loop)
                name, run, batches = self._latest(loop).batch
                tracker.ended[name] = [run, batches]
            tracker.post(RUNNING, to_file=True)
            if tracker.own is not None and not tracker.own.has_recorder:
                self._run.publisher.note_limit(_NO_RECORDER)

    def on_error(self, error: BaseException) -> None:
        """Post that this rank has failed, and look for a mismatch if a collective has failed.

        Ranks that are cut off all fail at about the same time, so ranks 0 and 1 wait a little for
        the others' positions.
        """
        if (tracker := self._tracker) is None or self._has_failed:
            return
        self._has_failed, tracker.is_checking = True, False
        is_cut_off = isinstance(error, RuntimeError) and bool(_OF_A_COLLECTIVE.search(str(error)))
        tracker.is_cut_off = is_cut_off
        tracker.post(CUT_OFF if is_cut_off else FAILED)
        if not is_cut_off or tracker.rank > 1:
            return
        for look in range(_LOOKS):
            if tracker.has_reported_a_hang:
                return
            lets_rank_0_go_first = tracker.rank == 1 and look == 0
            time.sleep(timeouts.after_an_error * (2 if lets_rank_0_go_first else 1))
            tracker.compare(is_final=True)
        if gaps := tracker.gaps():
            self._run.publisher.tell(" ".join(["No mismatch of ranks could be shown.", *gaps]))

    def close(self, gpu_idle: bool) -> None:
        tracker, self._tracker = self._tracker, None
        vars(self).pop("_run", None)
        self._labelling.close()
        if tracker is not None:
            tracker.open_runs -= 1
            tracker.is_checking = False
            if tracker.rank == 0 and gpu_idle:
                tracker.compare()
