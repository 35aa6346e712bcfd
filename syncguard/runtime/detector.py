"""Defines a detector's two interfaces: one for real steps, and one for the replays of a check.

Detectors do not call one another. Each reads the arguments of its hooks, and returns its findings,
its requests for a check and its hints.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from syncguard.findings import RACE_KINDS, Finding
from syncguard.options import Options
from syncguard.replay.operator_trace import OperatorTrace, trace_operators
from syncguard.replay.plan import NORMAL, Plan
from syncguard.replay.replayer import Outcome, Replayer
from syncguard.runtime.adapter import Step
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.results import AnalysisResult, CheckResult, Found, Hints
from syncguard.runtime.run import Run
from syncguard.state.batch import BatchCopy


class Detector:
    """A detector looks for one kind of problem. If it raises, it alone is disabled."""

    name: str
    """This is the detector's name in messages. It is a plural, such as "crash reports"."""
    part = ""
    """`disable=` turns the detector off by this name from `options.PARTS`."""


class StepObserver(Detector):
    """An observer is called around real steps, and must not change what they compute.

    It overrides the hooks that it needs. Hooks that return findings may also return None. Their
    time counts as bookkeeping, unless they charge it to another activity with the run's meter.
    """

    def is_idle(self, loops: Collection[LoopState]) -> bool:
        """Return whether this observer's per-step hooks have nothing to do in the running loops.

        Those hooks are then skipped. This is asked again when a loop starts, after each check, and
        every few dozen steps.
        """
        return False

    def prepare(self) -> None:
        """Get ready for a run whose loaders have not been started yet."""

    def start_loop(self, run: Run, loop: LoopState) -> None:
        """Handle the start of a loop, which is about to fetch its first batch."""

    def batch_fetched(self, loop: LoopState, step: Step, batch: Any) -> None:
        """Look at a batch before hooks or handlers get it. So far `step` has only its numbers."""

    def between_batches(self, loop: LoopState) -> None:
        """Handle the start of code that belongs to a loop but to none of its batches."""

    def before_step(self, loop: LoopState, step: Step, batch: Any) -> bool | None:
        """Look at a step before any check of it, and return True to ask for one.

        With several ranks the schedule alone decides, since they must all check the same step.
        """

    def hints(self, loop: LoopState) -> Hints | None:
        """Return hints from the loop's real iterations for a check that is due, or None."""

    def before_sync(self, loop: LoopState) -> None:
        """Act just before the guard waits for the GPU between two steps."""

    def before_check(self, loop: LoopState, step: Step, batch: Any) -> None:
        """Act just before a check, once all ranks have agreed to check this step."""

    def after_sync(self) -> None:
        """Act just after the guard has waited for the GPU to finish all earlier steps."""

    def before_replay(self, plan: Plan) -> None:
        """Act just before a replay starts. The replay may end the process."""

    def after_check(
        self, loop: LoopState, step: Step, result: CheckResult
    ) -> Sequence[Finding] | None:
        """Look at a check that ran, was skipped or failed, and return findings to add to it."""

    def before_weights_copy(self) -> Sequence[Found] | None:
        """Use the host's copy of the weights for the last time before it is replaced."""

    def step_starts(self, loop: LoopState, step: Step, batch: Any) -> Sequence[Found] | None:
        """Look at the batch that the real step gets, after any check."""

    def after_step(self, loop: LoopState, step: Step, batch: Any) -> Sequence[Found] | None:
        """Look at a real step that has returned. Observers get this hook in reverse order."""

    def end_loop(self, loops: list[LoopState]) -> Sequence[Found] | None:
        """Finish the work on these loops, which have ended with no error so far."""

    def on_error(self, error: BaseException) -> Sequence[Found] | None:
        """Look at an error on its way out of the loop."""

    def close(self, gpu_idle: bool) -> None:
        """Release the observer's resources, since the run is over or the observer has failed."""


@dataclass
class CheckContext:
    """A check's context holds the inputs of its analyses, and the replays that they share."""

    loop: LoopState
    options: Options
    replayer: Replayer
    batch_copy: BatchCopy
    hints: Hints
    results: list[AnalysisResult]
    """These are the analyses' results so far. They are kept if the rest of the check is skipped."""
    latest_normal: Outcome | None = None
    """This is the latest replay with no delay and no sync. An analysis that runs one of its own
    leaves it here for the others."""
    reference: Outcome | None = None
    """This is the synchronized replay that the search for races compared its other replays with."""
    traced: list[OperatorTrace | None] = field(default_factory=list)

    @property
    def has_race(self) -> bool:
        """Return whether replays have found a race in this loop, in this check or before."""
        found = (finding for result in self.results for finding in result.findings)
        return self.loop.has_race or any(finding.kind in RACE_KINDS for finding in found)

    def normal(self) -> Outcome:
        """Return a replay with no delay and no sync, which runs only if none has yet."""
        self.latest_normal = self.latest_normal or self.replayer.replay(NORMAL, compare=())
        return self.latest_normal

    def operator_trace(self, wanted: bool) -> OperatorTrace | None:
        """Return the step's operator trace, or None if no rank has asked for one in this check.

        The trace is made once, when any rank passes a true `wanted`. All ranks call this together.
        """
        if not self.traced and any(self.loop.coordinator.share(wanted)):
            self.traced.append(trace_operators(self.replayer, self.batch_copy))
        return self.traced[0] if self.traced else None


class ReplayAnalysis(Detector):
    """An analysis runs replays inside a check. Every rank calls each one, in the same order."""

    def run(self, check: CheckContext) -> AnalysisResult:
        raise NotImplementedError
