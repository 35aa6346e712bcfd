"""Records each step cheaply and with no sync, so that the first crash is enough to explain."""

from __future__ import annotations

from contextlib import suppress

import torch

from syncguard.base import python_private
from syncguard.base.process import process
from syncguard.cuda import health
from syncguard.detectors.crashes import postmortem
from syncguard.detectors.crashes.breadcrumbs import Breadcrumbs
from syncguard.detectors.crashes.explanation import Explanation
from syncguard.detectors.crashes.shared_memory import MappedRing
from syncguard.findings import Finding
from syncguard.runtime.account import Activity
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.run import Run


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
            has_retry = options.retry_timeout_s is not None
            self.breadcrumbs = Breadcrumbs(
                self.mapped, self.device, has_retry, recent.running_layer
            )
        self.serial = self._finished = 0
        self._marker: postmortem.Marker | None = None
        if run.dirpath is not None and self.mapped.path is not None:
            with suppress(OSError):
                self._marker = postmortem.Marker(run.dirpath, run.rank, self.mapped.path)
        recent.is_told_of_progress = True

    def begin(self, loop: str, number: int, batch_index: int) -> None:
        """Write down that the latest turn begins, and have the GPU mark the end of the last."""
        self.serial = self._recent.serial
        self.mapped.finish_step(self.ring.started)
        self.ring.start_step(self.serial, loop, number, batch_index)

    def review(self, loop: LoopState) -> None:
        """Forget the turns that the GPU has finished, or raise CUDA's error if it has failed."""
        earlier, self._finished = self._finished, self.ring.finished
        if self._finished == earlier:  # a GPU that has just got through a step is not asked
            self.stream.query()
        else:
            self._history.forget(before=self._finished)
        if self.breadcrumbs is not None:
            allowance = loop.account.rate(Activity.BREADCRUMBS) * loop.schedule.step_seconds
            spent = self.breadcrumbs.review(loop.schedule.step_seconds, allowance)
            self._meter.charge(Activity.BREADCRUMBS, spent)

    def settle(self) -> None:
        """Forget the finished turns.

        A sync can succeed while CUDA gives up on a step, so the ring decides.
        """
        torch.cuda.synchronize(self.device)
        self._history.forget(before=min(self.ring.started, self.ring.finished + 1))

    def explain(self, run: Run, error: BaseException) -> Finding:
        """Return the finding for a GPU that has failed."""
        python_private.leak(self._history)
        explanation = Explanation(run, self._history, self.ring, error)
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
        if self._marker is not None:
            self._marker.remove()
        self.mapped.unlink()
        if idle:
            self.mapped.close()
        else:
            process.abandoned_rings.append(self.mapped)
            if health.known_crash(self.stream):
                python_private.leak(self._history)
