"""Runs the extra replays that look for a cause. The check can go on if one of them fails."""

from __future__ import annotations

import math
from dataclasses import replace

from syncguard.base.errors import CannotReplay
from syncguard.findings import Finding
from syncguard.replay.plan import SYNCHRONIZED, Plan
from syncguard.replay.replayer import Outcome, ReplayObserver, Wanted
from syncguard.runtime.detector import CheckContext, ReplayAnalysis
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.results import AnalysisResult

_PUT_OFF_FACTOR = 4
"""This factor multiplies a loop's count of checks to give the check at which postponed experiments
run again. It keeps a second try out of the early checks, and makes further ones ever rarer.
"""


class Inconclusive(Exception):
    """An experiment could not be run. The message says why."""


def experiment(
    check: CheckContext, observer: ReplayObserver, compare: Wanted = (), plan: Plan = SYNCHRONIZED
) -> Outcome:
    """Replay the step under an observer. By default it is synchronized, so no race can show.

    Raises:
        Inconclusive: The replay raised or was given up, and the check can go on without it.
    """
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


class CauseAnalysis(ReplayAnalysis):
    """A `CauseAnalysis` runs extra replays to look for one cause of varying or wrong results.

    It runs them once for a loop, in the first check for which `has_reason` is true.
    """

    subject: str
    """This phrase describes the analysis's topic, such as "why results vary". The summary lists it
    as not checked if the experiments cannot be run.
    """

    def has_reason(self, check: CheckContext) -> bool:
        """Return whether the replays that the check has already run call for experiments."""
        raise NotImplementedError

    def find(self, check: CheckContext) -> list[Finding]:
        """Run this rank's experiments and return their findings. Other ranks run their own."""
        raise NotImplementedError

    def run(self, check: CheckContext) -> AnalysisResult:
        with check.replayer.phase():
            try:
                return AnalysisResult(tuple(self.find(check) if self.begins(check) else ()))
            except Inconclusive as why:
                return self.not_checked(why)

    def begins(self, check: CheckContext) -> bool:
        """Return whether the experiments are to run now. Unless put off, they run only once."""
        due, reference = check.loop.memory(_due), check.reference
        if check.loop.checks < due.get(self.name, 0) or not (reference and self.has_reason(check)):
            return False
        due[self.name] = math.inf
        if reference.trace.left_running:  # any sync could then wait for ever
            raise Inconclusive("a kernel seems to wait for a later launch")
        if check.replayer.history.runs_under_a_mode is False:
            raise Inconclusive("the step raises under a dispatch mode")
        return True

    def put_off(self, check: CheckContext) -> None:
        """Have the experiments run again, once the loop has had several times as many checks."""
        check.loop.memory(_due)[self.name] = _PUT_OFF_FACTOR * check.loop.checks

    def not_checked(self, why: Inconclusive) -> AnalysisResult:
        return AnalysisResult(not_checked=(f"{self.subject} ({why})",))


def _due(loop: LoopState) -> dict[str, float]:
    """Return the dict in which a loop keeps the check from which each analysis may run again."""
    return {}
