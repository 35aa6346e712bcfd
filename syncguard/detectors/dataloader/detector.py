"""Finds races between the loader and the step, with probes that span real steps."""

from __future__ import annotations

from typing import Any

from syncguard.detectors.dataloader.prober import Prober, end_other_probes
from syncguard.runtime.adapter import Step
from syncguard.runtime.check import CheckResult
from syncguard.runtime.detector import Run, StepObserver
from syncguard.runtime.loop_state import CheckRequest, LoopState


class LoaderDetector(StepObserver):
    name = "loader probes"

    def start_loop(self, run: Run, loop: LoopState) -> None:
        self._publisher, self._provoke = run.publisher, run.options.provoke
        loop.memory(Prober).wait_for_gpu = run.wait_for_gpu

    def before_step(self, loop: LoopState, step: Step, batch: Any) -> None:
        prober = loop.memory(Prober)
        end_other_probes(prober)
        if prober.is_active:
            prober.arrive(step, batch)
        if prober.is_delaying:
            loop.check_request = CheckRequest.POSTPONE
        elif prober.wants_check:
            loop.check_request = CheckRequest.NOW
        loop.keeps_to_its_stream = prober.is_active or prober.wants_check

    def before_check(self, loop: LoopState, step: Step, batch: Any) -> None:
        prober = loop.memory(Prober)
        if not (self._provoke and loop.has_real_steps):
            prober.silence()
        elif prober.is_delaying:  # the check cannot wait, because other ranks are starting theirs
            prober.interrupt()
        loop.wants_operator_trace = prober.plan_round(batch)

    def after_check(self, loop: LoopState, step: Step, result: CheckResult) -> None:
        prober = loop.memory(Prober)
        if loop.has_race or not result.may_wait_for_gpu:
            prober.silence()  # a delay would provoke that race, and a sync would not return
        unseen = bool(result.skipped) or loop.replays.watchable is False
        prober.checked(result, unseen)

    def step_starts(self, loop: LoopState, step: Step, batch: Any) -> None:
        prober = loop.memory(Prober)
        self._publish(loop, step, prober)
        prober.start(step, batch)

    def after_step(self, loop: LoopState, step: Step, batch: Any) -> None:
        if (prober := loop.memory(Prober)).is_active:
            prober.leave(batch)
            self._publish(loop, step, prober)
        loop.keeps_to_its_stream = prober.is_active

    def _publish(self, loop: LoopState, step: Step, prober: Prober) -> None:
        self._publisher.report._coverage.probes += prober.completed
        findings, prober.findings, prober.completed = prober.findings, [], 0
        if findings:
            self._publisher.act(step, self._publisher.found_alone(loop, step, findings))

    def end_loop(self) -> None:
        end_other_probes()

    def on_error(self, error: BaseException) -> None:
        end_other_probes(wait=False)

    def close(self, gpu_idle: bool) -> None:
        end_other_probes()
