"""Measure what default options add to each job: at its start, and once it has started.

Three processes train the same job, and only one of them has a guard. They take short turns on the
machine, the guarded one between the others, so that a steady drift of its speed cancels. The two
unguarded ones are also compared with each other, which shows the method's own noise.
"""

from __future__ import annotations

import ctypes
import math
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from benchmarks import clock
from benchmarks.estimates import Estimate, added_share, midpoints
from benchmarks.jobs import GPT2, Job, ResNet50, TinyMLP
from benchmarks.plan import Plan
from benchmarks.searches import MOST_STEPS_TO_EXPLAIN
from benchmarks.tables import Table, Target
from benchmarks.training import EARLY_CHECKS, FRAMEWORKS, Training, account, flaws, free_memory
from benchmarks.workers import Deadline, Figures, Link, Worker, WorkerError, forked
from tests.harness import GUARDS

# These are the project's targets: the default budget, and what a user will wait for at the start.
_MOST_ADDED, _MOST_ADDED_TO_A_SHORT_STEP, _SHORT_STEP_S = 0.01, 0.05, 0.010
_MOST_START_STEPS, _MOST_START_S = 30, 1.0
_ALWAYS_WATCHED = (ResNet50.title, GPT2.title)

_GUARDED_START, _UNGUARDED_START = (1, 39), (4,)
"""These are the sizes of the groups of steps that a run starts with, each followed by a sync. The
guarded start covers the early checks. Timed turns end in the same sync, and a guard that first saw
it there would look into it while being timed."""
_TURN_S, _FEWEST_TURN_STEPS = 0.2, 4
"""A timed turn lasts about this many seconds, and at least this many steps. Shorter turns cancel
more drift. Longer ones lose less at their closing sync, which ends the host's lead over the GPU."""
_PLANNED_SHARE = 0.8
"""A job aims to use this fraction of its even share of the time left. The rest is for jobs that
start slowly."""
_FEWEST_ROUNDS = 4
_STEADY_ROUNDS, _STEADY_ERROR = 8, _MOST_ADDED / 10
"""A comparison ends early once it has this many rounds and a standard error below this."""


def _wait_for_turn(link: Link, message: Any) -> int:
    """Return how many steps the next turn has, or 0 at the end."""
    with clock.stopped():
        return link.pause(message)


def _take_turns(link: Link, training: Training, framework: str, is_guarded: bool) -> Figures | None:
    """Train, and tell the parent the seconds of each turn. The first turn is the start."""
    cores, ends = os.sched_getaffinity(0), []

    def groups() -> Iterator[int]:
        yield from _GUARDED_START if is_guarded else _UNGUARDED_START
        os.sched_setaffinity(0, {max(cores)})  # cores differ in speed; other threads stay free
        turn_started = started
        while steps := _wait_for_turn(link, ends[-1] - turn_started):
            turn_started = time.perf_counter()
            yield steps
        os.sched_setaffinity(0, cores)

    def pace() -> Iterator[int]:
        for steps in groups():
            yield from range(steps)
            ends.append(training.clock())

    link.pause()
    started = training.clock()
    guard = GUARDS[framework]() if is_guarded else None
    training.run(framework, pace(), guard)
    if guard is None:
        return None
    return account(guard.report) | {"seconds_without_waits": time.perf_counter() - started}


def _keep_freed_memory() -> None:
    """Stop glibc from giving a CPU job's tensors back to the system after each step.

    By default it learns to keep them once a large block has been freed. A check frees such blocks,
    which would make the guarded process faster than the others.
    """
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(mmap_threshold, 32 << 20)


def _serve(job: type[Job], device: str, link: Link) -> None:
    """Warm up, then train a new model whenever the parent names a framework."""
    if device == "cpu":
        _keep_freed_memory()
    Training(job, device).warm_up(*FRAMEWORKS)
    result = None
    while True:
        free_memory()
        framework, is_guarded = link.pause(result)
        result = _take_turns(link, Training(job, device), framework, is_guarded)


def _added(turns: dict[str, list[float]]) -> Estimate:
    return added_share(turns["guarded"], midpoints(turns["before"], turns["after"]))


def _is_enough(turns: dict[str, list[float]], aim: Deadline, most_rounds: int) -> bool:
    rounds = len(turns["guarded"])
    if rounds < min(_FEWEST_ROUNDS, most_rounds):
        return False
    is_steady = rounds >= _STEADY_ROUNDS and _added(turns).error < _STEADY_ERROR
    round_seconds = sum(seconds[-1] for seconds in turns.values())
    return is_steady or rounds >= most_rounds or aim.seconds_left < round_seconds


def _compare(
    workers: Sequence[Worker], framework: str, plan: Plan, aim: Deadline, limit: Deadline
) -> Figures:
    """Have three workers take turns until `aim`, with a guard in the first. Fail at `limit`."""
    guarded, before, after = workers
    roles = {"before": before, "guarded": guarded, "after": after}
    for worker in workers:
        worker.send((framework, worker is guarded))
    for worker in workers:
        worker.receive(limit)
    starts = {role: worker.ask(None, limit) for role, worker in roles.items()}
    trial_seconds = min(worker.ask(_FEWEST_TURN_STEPS, limit) for worker in (before, after))
    steps = math.ceil(_FEWEST_TURN_STEPS * max(1, _TURN_S / trial_seconds))

    turns: dict[str, list[float]] = {role: [] for role in roles}
    started = time.perf_counter()
    while not _is_enough(turns, aim, plan.most_rounds):
        for role, worker in roles.items():
            turns[role].append(worker.ask(steps, limit))
    handover_seconds = time.perf_counter() - started - sum(map(sum, turns.values()))

    for worker in workers:
        worker.send(0)
    guard, *_ = [worker.receive(limit) for worker in workers]
    return {
        "starts": starts,
        "start_steps": {"guarded": sum(_GUARDED_START), "unguarded": sum(_UNGUARDED_START)},
        "turns": turns,
        "turn_steps": steps,
        "handover_seconds": handover_seconds,
        "guard": guard,
    }


def _measure_job(
    job: type[Job], plan: Plan, aim: Deadline, limit: Deadline
) -> Iterator[tuple[str, Figures]]:
    """Yield a job's figures under each framework.

    A worker that has had a guard is not used again. One that has had none can be the next to get
    one, so four workers do for two comparisons.
    """
    names = [f"{job.title}, {title}" for title in FRAMEWORKS.values()]
    with forked([partial(_serve, job, plan.device)] * (len(FRAMEWORKS) + 2)) as workers:
        try:
            for worker in workers:
                worker.receive(limit)
            for index, framework in enumerate(FRAMEWORKS):
                share = aim.share(1 / len(names))
                figures = _compare(workers[index : index + 3], framework, plan, share, limit)
                yield names.pop(0), figures
        except WorkerError as error:
            yield from ((name, error.figures) for name in names)


def measure(plan: Plan, deadline: Deadline) -> Iterator[tuple[str, Figures]]:
    for index, job in enumerate(plan.jobs):
        left = len(plan.jobs) - index
        aim = deadline.share(_PLANNED_SHARE / left)
        yield from _measure_job(job, plan, aim, deadline.limit_for_one_of(left))


def _step_seconds(figures: Figures) -> float:
    turns = figures["turns"]
    return statistics.fmean(turns["before"] + turns["after"]) / figures["turn_steps"]


def _flaws(figures: Figures) -> list[str]:
    guard = figures["guard"]
    saw_waits = guard["wall_seconds"] > guard["seconds_without_waits"]
    return flaws(guard, EARLY_CHECKS) + ["the guard's clock saw the other turns"] * saw_waits


def _doubt(margin: float, *noises: float) -> str:
    """Return a warning if a figure is so near its limit that another run may judge otherwise."""
    return ", within noise" if abs(margin) < max(map(abs, noises)) else ""


def _once_started(name: str, figures: Figures) -> list[str | Target]:
    turns, guard, step_seconds = figures["turns"], figures["guard"], _step_seconds(figures)
    added, title = _added(turns), name.rpartition(", ")[0]
    is_short = title == TinyMLP.title or step_seconds < _SHORT_STEP_S
    most = _MOST_ADDED_TO_A_SHORT_STEP if is_short else _MOST_ADDED
    watched: str | Target = f"{guard['watched']:,} of {guard['steps']:,}"
    if title in _ALWAYS_WATCHED:
        watched = Target(watched, guard["watched"] == guard["steps"], needs_gpu=True)
    noise = added_share(turns["after"], turns["before"]).mean
    doubt = _doubt(added.mean - most, noise, 2 * added.error)
    text = f"{added.mean:+.2%} (limit {most:.0%}{doubt})"
    return [
        f"{1e3 * step_seconds:.1f} ms",
        Target.unless(_flaws(figures), text, added.mean < most),
        f"{added.error:.2%}",
        f"{noise:+.2%}",
        watched,
    ]


def _start(name: str, figures: Figures) -> list[str | Target]:
    """Return a row's cells: the time that the guard adds to a start, in steps too, and the noise.

    The guarded start has more steps, so the time that those would have taken anyway is subtracted.
    """
    starts, steps, step_seconds = figures["starts"], figures["start_steps"], _step_seconds(figures)
    unguarded = (starts["before"] + starts["after"]) / 2
    more_steps = steps["guarded"] - steps["unguarded"]
    added = starts["guarded"] - unguarded - more_steps * step_seconds
    to_explain = MOST_STEPS_TO_EXPLAIN * figures["guard"]["has_explained_noise"]
    most = (_MOST_START_STEPS + to_explain) * step_seconds + _MOST_START_S
    noise = starts["after"] - starts["before"]
    text = f"{added:.2f} s (limit {most:.2f} s{_doubt(added - most, noise)})"
    return [
        Target.unless(_flaws(figures), text, added <= most),
        f"{added / step_seconds:,.0f}",
        f"{noise:+.2f} s",
    ]


_NOISE = "Unguarded against unguarded"
TABLES = (
    Table(
        ("Once started", "Step", "Added", "Standard error", _NOISE, "Watched"),
        _once_started,
    ),
    Table(("Start-up and early checks", "Added", "In steps", _NOISE), _start),
)
