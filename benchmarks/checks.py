"""Measure what a check costs once the early ones are over, in steps of its job."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks.jobs import Job, TinyMLP
from benchmarks.plan import Plan
from benchmarks.tables import Table, Target
from benchmarks.training import EARLY_CHECKS, StepTime, Training, account, flaws
from benchmarks.workers import Deadline, Figures, Link, one_at_a_time
from tests.harness import GUARDS

_MOST_STEPS, _MOST_STEPS_WITH_SIDE_STREAMS = 4, 7
_LATER_CHECKS, _FEWEST_LATER_CHECKS = 8, 4
"""A job runs this many checks after the early ones, or the second number if its time is up. It
takes several, since some checks have longer delays than others."""


def time_checks(
    training: Training, framework: str, fewest: int, most: int, aim: Deadline
) -> Figures:
    """Check every other step, and return the time that each check adds to its step."""

    def is_enough(steps: list[StepTime]) -> bool:
        return len(steps) >= 2 * (most if aim.seconds_left else fewest)

    guard = GUARDS[framework](every_n_steps=2)
    _, *steps = training.time_steps(framework, guard, is_enough)  # the first builds lazy state
    unchecked = statistics.median(step.seconds for step in steps if not step.was_checked)
    return {
        "check_seconds": [step.seconds - unchecked for step in steps if step.was_checked],
        "checks_due": (len(steps) + 1) // 2,
        "resident_bytes": max(step.resident_bytes for step in steps),
        "guard": account(guard.report),
    }


def _measure_job(job: type[Job], device: str, link: Link) -> Figures:
    training = Training(job, device)
    training.warm_up("lightning")
    aim = link.pause()
    step_seconds = training.plain_step_seconds("lightning")
    fewest, most = EARLY_CHECKS + _FEWEST_LATER_CHECKS, EARLY_CHECKS + _LATER_CHECKS
    figures = time_checks(training, "lightning", fewest, most, aim)
    return figures | {"step_seconds": step_seconds, "has_side_streams": job.has_side_streams}


def measure(plan: Plan, deadline: Deadline) -> Iterator[tuple[str, Figures]]:
    cases = {job.title: partial(_measure_job, job, plan.device) for job in plan.jobs}
    return one_at_a_time(cases, deadline)


def _cells(name: str, figures: Figures) -> list[str | Target]:
    step_seconds, step = figures["step_seconds"], f"{1e3 * figures['step_seconds']:.1f} ms"
    later = [seconds / step_seconds for seconds in figures["check_seconds"][EARLY_CHECKS:]]
    reasons = flaws(figures["guard"], figures["checks_due"])
    if not later:
        return [step, "0", Target(", ".join(reasons), False), ""]
    mean = statistics.fmean(later)
    most = _MOST_STEPS_WITH_SIDE_STREAMS if figures["has_side_streams"] else _MOST_STEPS
    cost: str | Target = Target.unless(reasons, f"{mean:.1f} (limit {most})", mean <= most)
    if name == TinyMLP.title and not reasons:  # the fixed part of a check is many of its steps
        cost = f"{mean:.1f}"
    return [step, str(len(later)), cost, f"{max(later):.1f}"]


TABLES = (Table(("Job", "Step", "Later checks", "Their mean, in steps", "The longest"), _cells),)
