"""Explains device-side asserts, the moment that their error is raised."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.base.process import process
from syncguard.cuda import health
from syncguard.detectors.crashes import postmortem
from syncguard.detectors.crashes.batch_backup import BatchBackup
from syncguard.detectors.crashes.recorder import Recorder
from syncguard.detectors.crashes.weight_backup import WeightBackup
from syncguard.replay.plan import Plan
from syncguard.reporting import console, files
from syncguard.runtime.adapter import LoopAdapter, Step
from syncguard.runtime.check import CheckResult
from syncguard.runtime.detector import Run, StepObserver
from syncguard.runtime.loop_state import LoopState
from syncguard.state.snapshot import graph_from


class CrashDetector(StepObserver):
    name = "crash reports"

    def __init__(self) -> None:
        self._weights = WeightBackup()
        """Outlives a run, because an evaluator starts one after every epoch."""
        self.recorder: Recorder | None = None
        self._backup: BatchBackup | None = None

    def start_loop(self, run: Run, loop: LoopState) -> None:
        self._run = run
        if len(run.loops) == 1 and run.dirpath is not None:
            for leftovers in postmortem.examine(run.dirpath):
                if leftovers.rank == run.rank and leftovers.files:
                    self._report_earlier_death(leftovers)
        self._start_recording(loop.adapter)

    def _report_earlier_death(self, leftovers: postmortem.Leftovers) -> None:
        """A restart frees the shared memory of the run before it, and keeps what that held."""
        run = self._run
        run.publisher.tell(f"In an earlier run: {leftovers.note}")
        with suppress(OSError):
            if leftovers.finding is not None and run.dirpath is not None:
                run.publisher.tell(leftovers.finding.message)
                files.append_finding(run.dirpath, run.rank, leftovers.finding, {})
            leftovers.remove()

    def _start_recording(self, adapter: LoopAdapter) -> None:
        if self.recorder is not None or not torch.cuda.is_initialized():
            return
        run, weights, graph = self._run, self._weights, None
        if weights.is_due:
            graph = graph_from(adapter.roots(), (), run.options.exclude, parks_tensors=False)
            devices = (tensor.device for _, tensor in graph.tensors if tensor.is_cuda)
            weights.device = next(devices, weights.device)
        with torch.cuda.device(weights.device):  # it need not be the current one
            self.recorder = Recorder(run.options, weights, run.dirpath, run.rank)
        run.stream = self.recorder.stream
        if graph is not None and run.options.retry_timeout_s is not None:
            weights.refresh(graph, adapter.steps_so_far())

    def batch_fetched(self, loop: LoopState, batch: Any, is_due: bool = False) -> None:
        if self.recorder is not None and not torch_private.is_profiling():
            seconds = loop.schedule.step_seconds
            self._backup = self.recorder.backups.keep(batch, loop, seconds, is_due)

    def before_step(self, loop: LoopState, step: Step, batch: Any) -> None:
        self._start_recording(step.adapter)
        if self.recorder is not None:
            if self._backup is None:
                self.batch_fetched(loop, batch, loop.is_scheduled(step))
            backup, self._backup = self._backup, None
            self.recorder.start_step(step, backup, loop.schedule.step_seconds)
            if self._weights.is_due and self._run.options.retry_timeout_s is not None:
                loop.is_cleared = False  # only a check can copy them

    def wait_for_gpu(self) -> None:
        if self.recorder is not None:
            self.recorder.settle()

    def before_replay(self, plan: Plan) -> None:
        if self.recorder is not None:
            self.recorder.ring.provoking = bool(plan.delays)

    def after_check(self, loop: LoopState, step: Step, result: CheckResult) -> None:
        """Copying the weights syncs, so it is done at the start of a run and at checks only."""
        if self.recorder is not None:
            self.recorder.ring.provoking = False
            has_retry = self._run.options.retry_timeout_s is not None
            if result.graph is not None and has_retry and self._weights.is_due:
                self._weights.refresh(result.graph, step.number)

    def after_step(self, loop: LoopState, step: Step, batch: Any) -> None:
        if self.recorder is not None:
            self.recorder.finish_step()

    def end_loop(self) -> None:
        if self.recorder is not None and (crash := health.crash(self.recorder.device)):
            raise crash

    def on_error(self, error: BaseException) -> None:
        """If the GPU has failed, say why, on every output and as a note on the error."""
        recorder = self.recorder
        if process.crash_is_explained or not recorder or not health.known_crash(recorder.stream):
            return
        process.crash_is_explained = True
        run = self._run
        finding = replace(recorder.explain(error), rank=run.rank)
        for each in run.publisher.reporter.publish([finding], run.logger_step):
            error.add_note(console.render_finding(each))
            if run.step is not None:
                run.step.adapter.on_finding(each)

    def close(self, gpu_idle: bool) -> None:
        recorder, self.recorder, self._backup = self.recorder, None, None
        run = vars(self).pop("_run", None)  # or a cycle would keep the latest step
        if recorder is not None:
            if recorder.breadcrumbs is not None and recorder.breadcrumbs.dropped:
                names = ", ".join(sorted(recorder.breadcrumbs.dropped))
                run.publisher.note_limit(f"breadcrumbs for {names}, which cost too much of a step")
            recorder.close(gpu_idle)
