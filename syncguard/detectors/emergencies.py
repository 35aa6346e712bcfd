"""Watches a run for crashes and hangs, and reports each the moment it is known."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType

import torch

from syncguard.cuda import health
from syncguard.detectors.crashes import postmortem
from syncguard.detectors.crashes.recorder import Recorder
from syncguard.detectors.crashes.weight_backup import WeightBackup
from syncguard.detectors.hangs import Watchdog
from syncguard.findings import Finding
from syncguard.options import Options
from syncguard.replay.plan import Plan
from syncguard.reporting import console, files
from syncguard.runtime.adapter import LoopAdapter, Step
from syncguard.runtime.publisher import FindingPublisher
from syncguard.state.snapshot import graph_from

_STUCK_CHECK = (
    "Run with SYNCGUARD=off to see whether the job hangs without the guard. If it does not, put "
    "the line above behind `if not syncguard.is_replaying():`, and report this as a bug."
)

_explained = False
"""A process loses its GPU once, however many guards it has."""


class Emergencies:
    def __init__(
        self,
        options: Options,
        publisher: FindingPublisher,
        weights: WeightBackup,
        dirpath: Path | None,
        rank: int,
    ) -> None:
        self._options, self._publisher, self._weights = options, publisher, weights
        self._dirpath, self._rank = dirpath, rank
        self.recorder: Recorder | None = None
        self.adapters: dict[str, LoopAdapter] = {}
        self.step: Step | None = None
        """The latest."""
        self.progress = (time.perf_counter(), False)
        """The time of the last progress, and whether a step is running."""
        self.is_checking = False
        self._watchdog: Watchdog | None = None
        if (timeout_s := options.hang_timeout_s) is not None:
            self._watchdog = Watchdog(timeout_s, lambda: self.progress, self._hung, self._fetching)
        self._report_earlier_deaths()

    def _report_earlier_deaths(self) -> None:
        """A restart frees the shared memory of the run before it, and keeps what that held."""
        if self._dirpath is None:
            return
        for leftovers in postmortem.examine(self._dirpath):
            if leftovers.rank == self._rank and leftovers.files:
                self._publisher.tell(f"In an earlier run: {leftovers.note}")
                with suppress(OSError):
                    if leftovers.finding is not None:
                        self._publisher.tell(leftovers.finding.message)
                        files.append_finding(self._dirpath, self._rank, leftovers.finding, {})
                    leftovers.remove()

    def start_recording(self, adapter: LoopAdapter) -> None:
        if self.recorder is not None or not torch.cuda.is_initialized():
            return
        graph = None
        if self._weights.is_due:
            graph = graph_from(adapter.roots(), (), self._options.exclude, parks_tensors=False)
        devices = (
            tensor.device for _, tensor in (graph.tensors if graph else ()) if tensor.is_cuda
        )
        self._weights.device = next(devices, self._weights.device)
        with torch.cuda.device(self._weights.device):  # it need not be the current one
            self.recorder = Recorder(self._options, self._weights, self._dirpath, self._rank)
        if self._watchdog is not None:
            self._watchdog.stream = self.recorder.stream
        if graph is not None and self.wants_weights:
            self._weights.refresh(graph, adapter.steps_so_far())

    @property
    def wants_weights(self) -> bool:
        """Copying them syncs, so it is done at the start of a run and at checks only."""
        retries = self.recorder is not None and self._options.retry_timeout_s is not None
        return retries and self._weights.is_due

    def _fetching(self, stack: list[FrameType]) -> object:
        fetches = (adapter.fetch_in(stack) for adapter in list(self.adapters.values()))
        return next(filter(None, fetches), None)

    def on_replay(self, plan: Plan | None) -> None:
        """Written down first, in case the replay ends the process."""
        self.progress = (time.perf_counter(), True)
        if self.recorder is not None:
            self.recorder.ring.provoking = plan is not None and bool(plan.delays)

    def _hung(self, finding: Finding) -> None:
        step = self.step
        if self.is_checking:
            message = f"This is SyncGuard's own check, not a real step. {finding.message}"
            finding = replace(finding, message=message, fix=_STUCK_CHECK)
        finding = step.stamp(finding, self._rank) if step else replace(finding, rank=self._rank)
        self._publisher.reporter.publish([finding], step.logger_step if step else 0)

    def gpu_has_failed(self) -> bool:
        return self.recorder is not None and health.known_crash(self.recorder.stream)

    def explain(self, error: BaseException) -> None:
        """If the GPU has failed, say why, on every output and as a note on the error."""
        global _explained
        self.progress = (time.perf_counter(), False)
        if _explained or self.recorder is None or not self.gpu_has_failed():
            return
        _explained = True
        finding = replace(self.recorder.explain(error), rank=self._rank)
        new = self._publisher.reporter.publish([finding], self.step.logger_step if self.step else 0)
        for each in new:
            error.add_note(console.render_finding(each))
            if self.step is not None:
                self.step.adapter.on_finding(each)

    def close(self, idle: bool) -> None:
        if self._watchdog is not None:
            self._watchdog.close()
        if self.recorder is not None:
            crumbs = self.recorder.breadcrumbs
            if crumbs is not None and crumbs.dropped:
                names = ", ".join(sorted(crumbs.dropped))
                self._publisher.note_limit(
                    f"breadcrumbs for {names}, which cost too much of a step"
                )
            self.recorder.close(idle)
        self.recorder = self._watchdog = None  # or a cycle would keep the pinned batches
