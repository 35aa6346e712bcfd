"""Explains device-side asserts, the moment that their error is raised."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from syncguard.base.errors import add_note
from syncguard.base.process import process
from syncguard.cuda import health
from syncguard.detectors.crashes import postmortem
from syncguard.detectors.crashes.recorder import Recorder
from syncguard.findings import BETWEEN_BATCHES
from syncguard.replay.plan import Plan
from syncguard.reporting import console, files
from syncguard.runtime.adapter import LoopAdapter, Step
from syncguard.runtime.check import CheckResult
from syncguard.runtime.detector import Run, StepObserver
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.recent import samples
from syncguard.runtime.recent.step_log import StepLog


class CrashDetector(StepObserver):
    """A batch's turn lasts until the next batch's, so that it takes in hooks and metrics."""

    name, part = "crash reports", "crashes"

    def __init__(self) -> None:
        self.log = StepLog()
        self.recorder: Recorder | None = None
        self._fetched_for: LoopState | None = None
        self._stepping: LoopState | None = None

    def prepare(self) -> None:
        samples.tracker.join(self)

    def start_loop(self, run: Run, loop: LoopState) -> None:
        self._run = run
        self.prepare()
        if len(run.loops) == 1 and run.dirpath is not None:
            for leftovers in postmortem.examine(run.dirpath):
                if leftovers.rank == run.rank and leftovers.files:
                    self._report_earlier_death(leftovers)
        self._start_recording(loop.adapter)
        self.between_batches(loop)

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
        run, log = self._run, self.log
        if self.recorder is None and torch.cuda.is_initialized():
            log.open(adapter, run.options)
            with torch.cuda.device(log.weights.device):  # it need not be the current one
                self.recorder = Recorder(
                    run.options, log, run.dirpath, run.rank, run.publisher.tell
                )
            run.stream, self._fetched_for = self.recorder.stream, None
        elif log.history is None and adapter.has_real_steps:
            log.open(adapter, run.options)

    def batch_fetched(self, loop: LoopState, step: Step, batch: Any) -> None:
        if self._stepping is not loop:  # a step may move data of its own
            self._begin(loop, step, batch, is_due=False)
            self._fetched_for = loop if step.adapter.moves_batches else None

    def before_step(self, loop: LoopState, step: Step, batch: Any) -> None:
        self._start_recording(step.adapter)
        if self._fetched_for is loop and self.log.history is not None:
            self.log.history.replace_step(step)
        else:
            self._begin(loop, step, batch, loop.is_scheduled(step))
        self._fetched_for, self._stepping = None, loop
        has_retry = self._run.options.retry_timeout_s is not None
        if self.recorder is not None and self.log.weights.is_due and has_retry:
            loop.is_cleared = False  # only a check can copy them

    def _begin(self, loop: LoopState, step: Step, batch: Any, is_due: bool) -> None:
        if (history := self.log.history) is None:
            return
        self.log.add(loop, step, batch, is_due)
        if self.recorder is None:
            history.forget(before=self.log.serial)
        else:
            self.recorder.begin(step.adapter.loop, step.number, step.batch_index)
            self.recorder.review(loop.schedule.step_seconds)

    def between_batches(self, loop: LoopState) -> None:
        self._fetched_for = None
        if self.recorder is not None:
            self.log.serial += 1
            self.recorder.begin(loop.adapter.loop, loop.adapter.steps_so_far(), BETWEEN_BATCHES)

    def wait_for_gpu(self) -> None:
        if self.recorder is not None:
            self.recorder.settle()

    def before_replay(self, plan: Plan) -> None:
        if self.recorder is not None:
            self.recorder.ring.provoking = bool(plan.delays)

    def after_check(self, loop: LoopState, step: Step, result: CheckResult) -> None:
        if self.recorder is not None:
            self.recorder.ring.provoking = False
        if result.graph is not None and self.log.history is not None:
            self.log.note(result.graph, step.number, self._run.options, self.log.weights.is_due)

    def after_step(self, loop: LoopState, step: Step, batch: Any) -> None:
        self._stepping = None
        if (history := self.log.history) is not None and history.is_watching:
            history.note_draws()

    def end_loop(self, loops: list[LoopState]) -> None:
        if self.recorder is not None and (crash := health.crash(self.recorder.device)):
            raise crash

    def on_error(self, error: BaseException) -> None:
        """If the GPU has failed, say why, on every output and in a note on the error."""
        recorder, self._stepping = self.recorder, None
        if process.crash_is_explained or not recorder or not health.known_crash(recorder.stream):
            return
        process.crash_is_explained = True
        run = self._run
        finding = replace(recorder.explain(error, run.publisher.report.findings), rank=run.rank)
        for each in run.publisher.reporter.publish([finding], run.logger_step):
            add_note(error, console.render_note(each))
            if run.step is not None:
                run.step.adapter.on_finding(each)

    def close(self, gpu_idle: bool) -> None:
        samples.tracker.leave(self)
        recorder, self.recorder = self.recorder, None
        self.log.clear()
        self._fetched_for = self._stepping = None
        run = vars(self).pop("_run", None)  # or a cycle would keep the latest step
        if recorder is not None:
            if recorder.breadcrumbs is not None and recorder.breadcrumbs.left_out:
                run.publisher.note_limit(recorder.breadcrumbs.left_out)
            recorder.close(gpu_idle)
