"""What the guard adds to a step that is nearly all Python.

A host's speed drifts by more than that, so a guarded run and an unguarded one take short turns.
A Trainer cannot be stepped, so each run has a thread, and waits for its turn inside its loader.
"""

import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from ignite.engine import Engine

from benchmarks.timing import NEVER, median_and_interval, pause_recorder, training, watched
from tests.harness import GUARDS, QUIET, Module

_TURNS, _SETTLING_TURNS, _TIMED_STEPS = 200, 4, 19
_LONGEST_WAIT_S = 60


class TinyMLP(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)
        self.net = torch.nn.Sequential(*layers).cuda()

    def batches(self, steps):
        return [(torch.randn(16, 32).pin_memory(), torch.randint(4, (16,)).pin_memory())] * steps

    def forward(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])


def _step_seconds(framework, guard, mine, theirs):
    """One figure for each turn, after breadcrumbs have stopped."""
    model, seconds = TinyMLP(), []

    def batches():
        first, *timed = model.batches(1 + _TIMED_STEPS)
        for _ in range(_SETTLING_TURNS + _TURNS):
            assert mine.acquire(timeout=_LONGEST_WAIT_S), "the other run has stopped"
            yield first
            started = time.perf_counter()
            yield from timed
            seconds.append((time.perf_counter() - started) / _TIMED_STEPS)
            if guard:
                pause_recorder(guard)
            theirs.release()

    if framework == "lightning":
        callbacks = [guard] if guard else []
        trainer = pl.Trainer(devices=1, max_epochs=1, callbacks=callbacks, **QUIET)
        trainer.fit(Module(model), batches())
    else:
        step, _ = training(model)
        engine = Engine(lambda engine, batch: step(batch))
        if guard:
            guard.attach(engine)
        engine.run(batches())
    return seconds[_SETTLING_TURNS:-1]  # the first run tears down during the other's last turn


def _keep_to_one_core():
    """Cores differ in speed. Autograd's thread starts first, and so is free as in any job."""
    torch.ones(1, device="cuda", requires_grad=True).sum().backward()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def added(framework):
    _keep_to_one_core()
    guard = GUARDS[framework](every_n_steps=NEVER)
    one, other = threading.Semaphore(1), threading.Semaphore(0)
    with ThreadPoolExecutor(2) as pool:
        runs = [(None, one, other), (guard, other, one)]
        plain, guarded = pool.map(lambda run: _step_seconds(framework, *run), runs)
    assert guard.report._coverage.steps and not guard.report._coverage.stood_down
    middle, low, high = median_and_interval(
        1e6 * (ours - theirs) for ours, theirs in zip(guarded, plain, strict=True)
    )
    return (
        f"tiny MLP, {framework}: {1e6 * statistics.median(plain):.0f} us a step, "
        f"{middle:+.0f} us with the guard (95% interval {low:+.0f} to {high:+.0f}); "
        + watched(guard)
    )
