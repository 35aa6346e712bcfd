"""Explains device-side asserts, the moment that their error is raised."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

from syncguard.base.errors import add_note
from syncguard.base.process import process
from syncguard.cuda import health
from syncguard.detectors.crashes import postmortem
from syncguard.detectors.crashes.recorder import CrashRecorder
from syncguard.findings import BETWEEN_BATCHES
from syncguard.replay.plan import Plan
from syncguard.reporting import console, files
from syncguard.runtime.adapter import Step
from syncguard.runtime.detector import StepObserver
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.results import CheckResult
from syncguard.runtime.run import Run


class CrashDetector(StepObserver):
    """This detector has the GPU mark each turn that it finishes, and explains the first fault."""

    name, part = "crash reports", "crashes"

    def __init__(self) -> None:
        self.recorder: CrashRecorder | None = None

    def start_loop(self, run: Run, loop: LoopState) -> None:
        self._run = run
        if len(run.loops) == 1 and run.dirpath is not None:
            for killed in postmortem.examine(run.dirpath):
                if killed.rank == run.rank and killed.files:
                    self._report_earlier_death(killed)
        self.between_batches(loop)

    def _report_earlier_death(self, killed: postmortem.KilledRun) -> None:
        """Report on an earlier run that was killed, and free the shared memory that it left."""
        run = self._run
        run.publisher.tell(f"In an earlier run: {killed.note}")
        with suppress(OSError):
            if killed.finding is not None and run.dirpath is not None:
                run.publisher.tell(killed.finding.message)
                files.append_finding(run.dirpath, run.rank, killed.finding, {})
            killed.remove()

    def _recorder_for_new_turn(self) -> CrashRecorder | None:
        """Return the crash recorder, made on first use, if it has not recorded the current turn."""
        run = self._run
        if run.stream is None:
            return None
        if run.recent.history is None:  # with no more turns, a fault would be put in the wrong one
            self._stop_recording(gpu_idle=False)
            return None
        if self.recorder is None:
            with torch.cuda.device(run.stream.device):  # it need not be the current one
                self.recorder = CrashRecorder(run)
        return self.recorder if self.recorder.serial != run.recent.serial else None

    def batch_fetched(self, loop: LoopState, step: Step, batch: Any) -> None:
        if (recorder := self._recorder_for_new_turn()) is not None:
            recorder.review(loop)
            recorder.begin(step.adapter.loop, step.number, step.batch_index)

    def before_step(self, loop: LoopState, step: Step, batch: Any) -> None:
        self.batch_fetched(loop, step, batch)

    def between_batches(self, loop: LoopState) -> None:
        if (recorder := self._recorder_for_new_turn()) is not None:
            recorder.begin(loop.adapter.loop, loop.adapter.steps_so_far(), BETWEEN_BATCHES)

    def after_sync(self) -> None:
        if self.recorder is not None:
            self.recorder.settle()

    def before_replay(self, plan: Plan) -> None:
        if self.recorder is not None:
            self.recorder.ring.provoking = bool(plan.delays)

    def after_check(self, loop: LoopState, step: Step, result: CheckResult) -> None:
        if self.recorder is not None:
            self.recorder.ring.provoking = False
            if self.recorder.markers is not None:
                self.recorder.markers.count_anew(in_a_turn=True)

    def end_loop(self, loops: list[LoopState]) -> None:
        if self.recorder is not None:
            with self._run.meter.timing(None):
                crash = health.crash(self.recorder.device)
            if crash is not None:
                raise crash

    def on_error(self, error: BaseException) -> None:
        """If the GPU has failed, publish the crash's finding, and add it to the error as a note."""
        recorder = self.recorder
        if process.crash_is_explained or not recorder or not health.known_crash(recorder.stream):
            return
        process.crash_is_explained = True
        run = self._run
        for each in run.publisher.reporter.publish([recorder.explain(run, error)], run.logger_step):
            add_note(error, console.render_brief(each, "above"))
            if run.step is not None:
                run.step.adapter.on_finding(each)

    def _stop_recording(self, gpu_idle: bool) -> None:
        recorder, self.recorder = self.recorder, None
        if recorder is not None:
            if recorder.breadcrumbs is not None and recorder.breadcrumbs.left_out:
                self._run.publisher.note_limit(recorder.breadcrumbs.left_out)
            if recorder.markers is not None and recorder.markers.is_thinned:
                self._run.publisher.note_thinned("progress markers")
            recorder.close(gpu_idle)

    def close(self, gpu_idle: bool) -> None:
        self._stop_recording(gpu_idle)
        vars(self).pop("_run", None)  # or a cycle would keep the latest step
