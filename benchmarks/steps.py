"""What the guard adds to a run, as ratios to unguarded steps in the same process."""

import contextlib
import itertools
import math
import statistics
import time

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from ignite.engine import Engine

import syncguard
from benchmarks.timing import (
    MODELS,
    NEVER,
    alone,
    mark,
    seconds_between,
    seconds_per_step,
    training,
)
from syncguard.device.overrides import Overrides
from tests.harness import FRAMEWORKS, GUARDS, QUIET, Module, bugs

_TINY_STEPS, _TINY_PAIRS = 150, 15
_SETTLING_STEPS, _TURNS = 32, 25
_GUARDED_S, _UNGUARDED_S = 1.5, 0.2


@contextlib.contextmanager
def _without_breadcrumbs(guard):
    """They are on for the whole process, so unguarded steps would pay for them too."""
    crumbs = guard._monitor._emergencies.recorder.breadcrumbs
    operators = list(crumbs._overrides._operators)
    crumbs.close()
    yield
    crumbs._overrides = Overrides(crumbs._handle, operators)


def _three_steps(step, batches):
    step(next(batches))
    marks = [mark()]
    for batch in itertools.islice(batches, 3):
        step(batch)
        marks.append(mark())
    return marks


def _unchecked(name):
    """Guarded and unguarded steps take short turns, because a machine's speed drifts."""
    step, batches = training(MODELS[name]())
    with syncguard.Guard(every_n_steps=NEVER) as guard:
        guarded, turns = guard.wrap(step), []
        seconds_per_step(guarded, batches, _SETTLING_STEPS)
        for _ in range(_TURNS):
            with _without_breadcrumbs(guard):
                without = _three_steps(step, batches)
            turns.append((without, _three_steps(guarded, batches)))
    pairs = [[statistics.median(seconds_between(each)) for each in turn] for turn in turns]
    low, added, high = statistics.quantiles(guarded / plain - 1 for plain, guarded in pairs)
    return (
        f"{name}: {1e3 * statistics.median(plain for plain, _ in pairs):.1f} ms a step, "
        f"{added:+.2%} with the guard (quartiles {low:+.2%} and {high:+.2%})"
    )


class TinyMLP(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)
        self.net = torch.nn.Sequential(*layers).cuda()

    def batches(self, steps):
        return [(torch.randn(16, 32).pin_memory(), torch.randint(4, (16,)).pin_memory())] * steps

    def forward(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])


def _tiny_step_seconds(framework, guard):
    """Of the second half of a run, when breadcrumbs have stood down."""
    model, arrivals = TinyMLP(), []

    def batches():
        for batch in model.batches(_TINY_STEPS):
            arrivals.append(time.perf_counter())
            yield batch

    if framework == "lightning":
        callbacks = [guard] if guard else []
        pl.Trainer(devices=1, max_epochs=1, callbacks=callbacks, **QUIET).fit(
            Module(model), batches()
        )
    else:
        step, _ = training(model)
        engine = Engine(lambda engine, batch: step(batch))
        if guard:
            guard.attach(engine)
        engine.run(batches())
    return statistics.median(b - a for a, b in itertools.pairwise(arrivals[_TINY_STEPS // 2 :]))


def _tiny(framework):
    pairs = [
        [_tiny_step_seconds(framework, g) for g in (None, GUARDS[framework](every_n_steps=NEVER))]
        for _ in range(_TINY_PAIRS)
    ]
    plain = statistics.median(pair[0] for pair in pairs)
    low, added, high = statistics.quantiles(1e6 * (guarded - plain) for plain, guarded in pairs)
    return (
        f"tiny MLP, {framework}: {1e6 * plain:.0f} us a step, {added:+.0f} us with the guard "
        f"(quartiles {low:+.0f} and {high:+.0f})"
    )


def _all_unchecked():
    return [*map(_tiny, FRAMEWORKS), *map(_unchecked, MODELS)]


def unchecked():
    return alone(_all_unchecked)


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
    spans = seconds_between([*marks, mark()])
    scaled = [each * lengths[0] / lengths[1] for each in spans[1::2]]
    guarded, plain = sum(spans[::2]), sum(scaled)
    error = statistics.stdev(scaled) * math.sqrt(len(scaled)) / plain
    report, coverage = guard.report, guard.report._coverage
    return (
        f"{name}: {guarded / plain - 1:+.2%} (standard error {error:.2%}) over {coverage.steps} "
        f"steps ({guarded:.0f} s); {report.checks} checks took {coverage.check_seconds:.2f} s; "
        f"{coverage.probes} probes, {len(bugs(report))} alarms"
    )


def default_options(minutes):
    return (alone(_default_options, name, minutes) for name in MODELS)
