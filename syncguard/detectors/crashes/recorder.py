"""Records each step cheaply and with no sync, so that the first crash is enough to explain."""

from __future__ import annotations

from contextlib import suppress

import torch

from syncguard.base import python_private, torch_private
from syncguard.base.process import has_ranks, process
from syncguard.cuda import health
from syncguard.cuda.recorder import recorder
from syncguard.detectors.crashes import postmortem
from syncguard.detectors.crashes.breadcrumbs import Breadcrumbs
from syncguard.detectors.crashes.explanation import Explanation
from syncguard.detectors.crashes.markers import Markers
from syncguard.detectors.crashes.shared_memory import MappedRing
from syncguard.findings import Finding
from syncguard.runtime.account import Activity
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.run import Run

_TURNS_A_REVIEW, _FIRST_REVIEW = 8, 16
"""Costs are fitted to the budget every `_TURNS_A_REVIEW` turns, from turn `_FIRST_REVIEW` on. A
loop's first steps hold checks and compilation, so they say little about later costs.
"""


class CrashRecorder:
    """A crash recorder keeps one run's record of the steps that the GPU may not have finished."""

    def __init__(self, run: Run) -> None:
        options, recent = run.options, run.recent
        self._meter = run.meter
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.stream = torch.cuda.current_stream()
        self.stream.query()  # makes the context current for the driver
        while process.abandoned_rings and health.becomes_idle():
            process.abandoned_rings.pop().close()
        self.mapped = MappedRing()
        self.ring = self.mapped.ring
        assert recent.history is not None
        self._recent, self._history = recent, recent.history
        self.breadcrumbs: Breadcrumbs | None = None
        if options.breadcrumbs:
            self.breadcrumbs = Breadcrumbs(self.mapped, self.device, recent.running_layer)
        self._has_retry = options.retry_timeout_s is not None
        self.markers = None if "recordings" in options.disable else Markers.open()
        self.serial = self._finished = self._reviewed = 0
        self._signpost: postmortem.Signpost | None = None
        if run.dirpath is not None and self.mapped.path is not None:
            with suppress(OSError):
                paths = self.mapped.path, self.markers.path if self.markers else None
                self._signpost = postmortem.Signpost(run.dirpath, run.rank, *paths)
        recent.is_told_of_progress = True

    def begin(self, loop: str, number: int, batch_index: int) -> None:
        """Record the start of a turn in the ring, and have the GPU mark the previous turn's end."""
        self.serial = self._recent.serial
        self.mapped.finish_step(self.ring.started)
        self.ring.start_step(self.serial, loop, number, batch_index)
        if self.markers is not None:
            self.markers.begin(self.serial)

    def review(self, loop: LoopState) -> None:
        """Drop the copies of finished turns, and fit markers and breadcrumbs to the budget if due.

        This runs before each new turn. It raises CUDA's error if the GPU has failed.
        """
        earlier, self._finished = self._finished, self.ring.finished
        if self._finished == earlier:  # a GPU that has just got through a step is not asked
            self.stream.query()
        else:
            self._history.forget(before=self._finished)
        if self.serial < _FIRST_REVIEW:
            self._fit_to_the_step(loop)
            if self.markers is not None and self.serial < _FIRST_REVIEW - _TURNS_A_REVIEW:
                self.markers.count_anew()  # a kernel counts as a suspect until it has been judged
        elif self.serial - self._reviewed >= _TURNS_A_REVIEW:
            self._fit_to_the_step(loop)
            self._fit_to_the_budget(loop)

    def _fit_to_the_step(self, loop: LoopState) -> None:
        if self.markers and not self.markers.follows_autograd and self._runs_backward(loop):
            self.markers.follow_autograd()
        if self.breadcrumbs is not None:
            self.breadcrumbs.fit(loop.schedule.step_seconds, loop.allowance(Activity.BREADCRUMBS))

    def _runs_backward(self, loop: LoopState) -> bool:
        """Return whether the job has run a backward pass, or its framework is about to run one.

        A guess is not enough, since following autograd stops a later fork from running its own.
        """
        trains = loop.adapter.loop == "train" and bool(self._recent.optimizers)
        if trains and not loop.has_run:
            return True
        return (trains or self.serial < _FIRST_REVIEW) and torch_private.has_autograd_threads()

    def _fit_to_the_budget(self, loop: LoopState) -> None:
        turns, self._reviewed = self.serial - self._reviewed, self.serial
        if self.markers is not None:
            spent = self.markers.review(loop.allowance(Activity.MARKERS))
            self._meter.charge(Activity.MARKERS, spent)
        if self.breadcrumbs is not None:
            # Recordings go on while the host has time to spare, which hides breadcrumbs too.
            is_hidden = recorder.is_on and not self.stream.query()
            # A sharded model gets no retry, so with ranks the markers must name the line.
            is_spare = self._has_retry and (self._is_logging or not has_ranks())
            allowance = loop.allowance(Activity.BREADCRUMBS)
            spent = self.breadcrumbs.review(turns, allowance, is_spare and not is_hidden)
            self._meter.charge(Activity.BREADCRUMBS, spent * (not is_hidden))

    @property
    def _is_logging(self) -> bool:
        return self.markers is not None and self.markers.is_logging

    def settle(self) -> None:
        """Synchronize the GPU, and forget the turns that it has finished.

        A sync can succeed while CUDA gives up on a step, so the ring says which have finished.
        """
        torch.cuda.synchronize(self.device)
        self._history.forget(before=min(self.ring.started, self.ring.finished + 1))

    def explain(self, run: Run, error: BaseException) -> Finding:
        """Return the finding for a GPU that has failed."""
        python_private.leak(self._history)
        log = self.markers.log if self.markers else None
        explanation = Explanation(run, self._history, self.ring, log, error)
        return explanation.finding(self.device.index, self._about_breadcrumbs())

    def _about_breadcrumbs(self) -> str:
        if self.breadcrumbs is None:
            return "breadcrumbs: turned off"
        partial = self.breadcrumbs.thinned or self.breadcrumbs.left_out
        return "breadcrumbs: all in range" + (", but some calls left none" if partial else "")

    def close(self, idle: bool) -> None:
        self._recent.is_told_of_progress = False
        if self.breadcrumbs is not None:
            self.breadcrumbs.close()
        if self.markers is not None:
            self.markers.close(idle)
        if self._signpost is not None:
            self._signpost.remove()
        self.mapped.unlink()
        if idle:
            self.mapped.close()
        else:
            process.abandoned_rings.append(self.mapped)
            if health.known_crash(self.stream):
                python_private.leak(self._history)
