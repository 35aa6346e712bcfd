"""Measure the searches that run once: locating a race, and explaining why results vary."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from benchmarks.jobs import GPT2, GPT2WithRace, GPT2WithSideStream, GraphNetwork, Job
from benchmarks.plan import Plan
from benchmarks.tables import Table, Target
from benchmarks.training import EARLY_CHECKS, StepTime, Training, account, flaws
from benchmarks.workers import Deadline, Figures, Link, one_at_a_time
from syncguard import Finding
from tests.harness import GUARDS, bugs, lines_of, marked_lines

_MOST_STEPS_TO_LOCATE, MOST_STEPS_TO_EXPLAIN = 60, 10
_FRAMEWORK = "ignite"
_LONGEST_RUN = 16
"""A run ends after so many steps even if its early checks were skipped."""


def _early_steps(training: Training, **options: object) -> tuple[Figures, list[Finding]]:
    """Train through the early checks or until a bug is found, and return figures and findings."""
    guard = GUARDS[_FRAMEWORK](**options)

    def is_enough(steps: list[StepTime]) -> bool:
        checks = 1 if bugs(guard.report) else EARLY_CHECKS
        return guard.report.checks >= checks or len(steps) >= _LONGEST_RUN

    steps = training.time_steps(_FRAMEWORK, guard, is_enough)
    seconds = [step.seconds for step in steps[1:]]  # the first step builds lazy state
    return {"seconds": seconds, "guard": account(guard.report)}, guard.report.findings


def _locate(device: str, link: Link) -> Figures:
    training = Training(GPT2WithRace, device)
    training.warm_up(_FRAMEWORK)
    link.pause()
    step_seconds = training.plain_step_seconds(_FRAMEWORK)
    run, findings = _early_steps(training)
    culprits = marked_lines(GPT2WithSideStream)
    is_located = any(culprits <= lines_of(finding) for finding in findings)
    return {"step_seconds": step_seconds, "run": run, "is_located": is_located}


def _explain(job: type[Job], device: str, link: Link) -> Figures:
    """Time the early checks with explanations, between two runs that have them turned off."""
    training = Training(job, device)
    training.warm_up(_FRAMEWORK)
    without = partial(_early_steps, training, disable=["nondeterminism"])
    without()  # a process's first guard also loads code, which is not the explanation's cost
    link.pause()
    step_seconds = training.plain_step_seconds(_FRAMEWORK)
    (before, _), (run, _), (after, _) = without(), _early_steps(training), without()
    return {
        "step_seconds": step_seconds,
        "before": before,
        "run": run,
        "after": after,
    }


def measure(plan: Plan, deadline: Deadline) -> Iterator[tuple[str, Figures]]:
    cases = {job.title: partial(_explain, job, plan.device) for job in (GraphNetwork, GPT2)}
    return one_at_a_time(cases | {GPT2WithRace.title: partial(_locate, plan.device)}, deadline)


def _added_steps(figures: Figures, run: str) -> float:
    return sum(seconds / figures["step_seconds"] - 1 for seconds in figures[run]["seconds"])


def _located(name: str, figures: Figures) -> list[str | Target]:
    steps, is_located = _added_steps(figures, "run"), figures["is_located"]
    reasons = [] if is_located else ["not located"]
    text, is_met = f"{steps:.0f} (limit {_MOST_STEPS_TO_LOCATE})", steps <= _MOST_STEPS_TO_LOCATE
    return [Target.unless(reasons, text, is_met, needs_gpu=True)]


def _explained(name: str, figures: Figures) -> list[str | Target]:
    before, after = _added_steps(figures, "before"), _added_steps(figures, "after")
    steps = _added_steps(figures, "run") - (before + after) / 2
    reasons = flaws(figures["run"]["guard"], EARLY_CHECKS)
    reasons += [] if figures["run"]["guard"]["has_explained_noise"] else ["nothing was explained"]
    text, is_met = f"{steps:.1f} (limit {MOST_STEPS_TO_EXPLAIN})", steps <= MOST_STEPS_TO_EXPLAIN
    return [Target.unless(reasons, text, is_met, needs_gpu=True), f"{after - before:+.1f}"]


_ADDED = "Steps added"
TABLES = (
    Table(("Locating both lines", _ADDED), _located, lambda name: name == GPT2WithRace.title),
    Table(
        ("Explaining noise", _ADDED, "Between two runs that do not explain"),
        _explained,
        lambda name: name != GPT2WithRace.title,
    ),
)
