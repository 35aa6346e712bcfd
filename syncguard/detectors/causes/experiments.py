"""Runs the extra replays that look for a cause, so that none of them can cost a check."""

from __future__ import annotations

from dataclasses import replace

from syncguard.base.errors import CannotReplay
from syncguard.findings import Finding
from syncguard.replay.plan import SYNCHRONIZED, Plan
from syncguard.replay.replayer import Observer, Outcome, Wanted
from syncguard.runtime.detector import CheckContext, ReplayAnalysis
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.results import AnalysisResult


class Inconclusive(Exception):
    """An experiment could not be run. The message says why."""


def experiment(
    check: CheckContext, observer: Observer, compare: Wanted = (), plan: Plan = SYNCHRONIZED
) -> Outcome:
    """Replay the step under an observer. By default it is synchronized, so no race can show."""
    plan = replace(plan, step_s=check.normal().trace.seconds)
    try:
        outcome = check.replayer.replay(plan, observer, compare)
    except CannotReplay as refusal:
        if not check.replayer.survives_errors:
            raise
        raise Inconclusive(refusal.reason) from None
    if outcome.trace.raised:
        raise Inconclusive("the step raised in a replay")
    return outcome


def require_one_rank(check: CheckContext) -> None:
    """Refuse to compare whole replays where another rank's experiments can change their results."""
    if check.loop.coordinator.size > 1:
        raise Inconclusive("the job has several ranks")


class CauseAnalysis(ReplayAnalysis):
    """Looks for one cause, once for a model, in the first check that gives it a reason to."""

    subject: str
    """This is what the summary calls not checked, if the experiments cannot be run."""

    def has_reason(self, check: CheckContext) -> bool:
        """Tell from the replays that the check has already run."""
        raise NotImplementedError

    def find(self, check: CheckContext) -> list[Finding]:
        raise NotImplementedError

    def run(self, check: CheckContext) -> AnalysisResult:
        with check.replayer.phase():
            return self._run(check)

    def _run(self, check: CheckContext) -> AnalysisResult:
        done, reference = check.loop.memory(_done), check.reference
        if self.name in done or reference is None or not self.has_reason(check):
            return AnalysisResult()
        done.add(self.name)
        try:
            if reference.trace.left_running:  # any sync could then wait for ever
                raise Inconclusive("a kernel seems to wait for a later launch")
            if check.replayer.history.watchable is False:
                raise Inconclusive("the step raises under a dispatch mode")
            return AnalysisResult(tuple(self.find(check)))
        except Inconclusive as why:
            return AnalysisResult(not_checked=(f"{self.subject} ({why})",))


def _done(loop: LoopState) -> set[str]:
    return set()
