"""What the guard adds to a run, as ratios to unguarded steps in the same process."""

import itertools
import math
import statistics
import time

import torch

import syncguard
from benchmarks import tiny
from benchmarks.timing import (
    MODELS,
    NEVER,
    alone,
    mark,
    median_and_interval,
    pause_recorder,
    seconds_between,
    seconds_per_step,
    training,
    watched,
)
from syncguard.cuda.kernel_overrides import Overrides
from tests.harness import FRAMEWORKS, bugs, crash_recorder

_SETTLING_STEPS, _TURNS, _TIMED_STEPS, _PAUSE_S = 32, 40, 4, 0.05
_GUARDED_S, _UNGUARDED_S = 1.5, 0.2


def _set_breadcrumbs(guard, operators):
    """They are on for the whole process, so unguarded steps would pay for them too.

    Every turn gets the same pause, because a GPU that has rested runs faster for a while.
    """
    torch.cuda.synchronize()
    until = time.perf_counter() + _PAUSE_S
    pause_recorder(guard)
    crumbs = crash_recorder(guard).breadcrumbs
    crumbs.close()
    crumbs._overrides = Overrides(crumbs._handle, operators)
    time.sleep(max(0, until - time.perf_counter()))


def _turn(step, batches):
    """Two steps go first, untimed, for the host to get as far ahead as it usually is."""
    for batch in itertools.islice(batches, 2):
        step(batch)
    start = mark()
    for batch in itertools.islice(batches, _TIMED_STEPS):
        step(batch)
    return seconds_between([start, mark()])[0] / _TIMED_STEPS


def _unchecked(name):
    """Guarded and unguarded steps take short turns, because a machine's speed drifts."""
    step, batches = training(MODELS[name]())
    with syncguard.Guard(every_n_steps=NEVER) as guard:
        guarded, plain, seconds = guard.wrap(step), [], []
        seconds_per_step(guarded, batches, _SETTLING_STEPS)
        operators = list(crash_recorder(guard).breadcrumbs._overrides._operators)
        turns = [(step, [], plain), (guarded, operators, seconds)]
        for _ in range(_TURNS):
            for function, overridden, results in turns:
                _set_breadcrumbs(guard, overridden)
                results.append(_turn(function, batches))
            turns.reverse()
    added, low, high = median_and_interval(a / b - 1 for a, b in zip(seconds, plain, strict=True))
    return (
        f"{name}: {1e3 * statistics.median(plain):.1f} ms a step, "
        f"{added:+.2%} with the guard (95% interval {low:+.2%} to {high:+.2%}); {watched(guard)}"
    )


def unchecked():
    yield from (alone(tiny.added, framework) for framework in FRAMEWORKS)
    yield from (alone(_unchecked, name) for name in MODELS)


def _default_options(name, minutes):
    """Short unguarded stretches lie between the guarded ones. Set-up and closing are included."""
    step, batches = training(MODELS[name]())
    rough = seconds_per_step(step, batches, 20, warm_up=10)
    lengths = math.ceil(_GUARDED_S / rough), math.ceil(_UNGUARDED_S / rough)
    deadline, marks = time.perf_counter() + 60 * minutes, [mark()]
    with syncguard.Guard() as guard:
        stretches = list(zip((guard.wrap(step), step), lengths, strict=True))
        while time.perf_counter() < deadline:
            for function, length in stretches:
                for batch in itertools.islice(batches, length):
                    function(batch)
                marks.append(mark())
                pause_recorder(guard)
    spans = seconds_between([*marks, mark()])
    scaled = [each * lengths[0] / lengths[1] for each in spans[1::2]]
    guarded, plain = sum(spans[::2]), sum(scaled)
    error = statistics.stdev(scaled) * math.sqrt(len(scaled)) / plain
    report, coverage = guard.report, guard.report._coverage
    return (
        f"{name}: {guarded / plain - 1:+.2%} (standard error {error:.2%}) over {guarded:.0f} s; "
        f"start-up, {report.checks} checks and the analyses took {coverage.check_seconds:.2f} s; "
        f"{watched(guard)}, {len(bugs(report))} alarms"
    )


def default_options(minutes):
    return (alone(_default_options, name, minutes) for name in MODELS)
