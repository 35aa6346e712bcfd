"""What the guard adds to a run, as ratios to unguarded steps in the same process."""

import itertools
import math
import statistics
import time

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from ignite.engine import Engine

import syncguard
from benchmarks.timing import MODELS, NEVER, alone, seconds_per_step, training
from tests.harness import FRAMEWORKS, GUARDS, QUIET, Module, bugs

_TINY_STEPS, _TINY_PAIRS = 150, 15
_GUARDED_S, _UNGUARDED_S = 10, 0.6


def _unchecked(name):
    step, batches = training(MODELS[name]())
    seconds_per_step(step, batches, 5)
    plain, guarded = [], []
    for _ in range(4):
        plain.append(seconds_per_step(step, batches, 15, warm_up=2))
        with syncguard.Guard(every_n_steps=NEVER) as guard:
            guarded.append(seconds_per_step(guard.wrap(step), batches, 15, warm_up=2))
    plain, guarded = statistics.median(plain), statistics.median(guarded)
    return f"{name}: {1e3 * plain:.1f} ms a step, {guarded / plain - 1:+.2%} with the guard"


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


def _mark():
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def _default_options(name, minutes):
    """Short unguarded stretches lie between the guarded ones, because a GPU's clock drifts.

    Events mark the stretches, so that timing them adds no sync. Set-up and closing are included.
    """
    step, batches = training(MODELS[name]())
    rough = seconds_per_step(step, batches, 10, warm_up=10)
    lengths = math.ceil(_GUARDED_S / rough), math.ceil(_UNGUARDED_S / rough)
    rounds, marks = math.ceil(60 * minutes / _GUARDED_S), [_mark()]
    with syncguard.Guard() as guard:
        stretches = list(zip((guard.wrap(step), step), lengths, strict=True)) * rounds
        for function, length in stretches:
            for batch in itertools.islice(batches, length):
                function(batch)
            marks.append(_mark())
    marks.append(_mark())
    torch.cuda.synchronize()
    spans = [a.elapsed_time(b) / 1e3 for a, b in itertools.pairwise(marks)]
    guarded, plain = sum(spans[::2]), sum(spans[1::2]) * lengths[0] / lengths[1]
    report, coverage = guard.report, guard.report._coverage
    return (
        f"{name}: {guarded / plain - 1:+.2%} over {rounds * lengths[0]} steps ({guarded:.0f} s); "
        f"{report.checks} checks took {coverage.check_seconds:.2f} s; {coverage.probes} probes, "
        f"{len(bugs(report))} alarms"
    )


def default_options(minutes):
    return (alone(_default_options, name, minutes) for name in MODELS)
