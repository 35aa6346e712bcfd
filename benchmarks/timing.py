"""Training steps to time, and the clock."""

import contextlib
import gc
import io
import itertools
import logging
import math
import statistics
import time

import torch

from syncguard.cuda.recorder import recorder
from syncguard.detectors.watching.detector import WatchDetector
from tests.cases import models
from tests.processes import in_new_process

MODELS = {"ResNet-50": models.ResNet50, "GPT-2": models.GPT2}
NEVER = 10**9


def training(model):
    """A step that uploads its own batch from pinned memory, and an endless supply of those."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step(batch):
        if isinstance(batch, tuple):
            batch = tuple(each.cuda(non_blocking=True) for each in batch)
        else:
            batch = batch.cuda(non_blocking=True)
        loss = model(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, itertools.cycle(list(model.batches(2)))


def seconds_per_step(step, batches, steps, warm_up=0):
    for _ in range(warm_up):
        step(next(batches))
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(steps):
        step(next(batches))
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / steps


def mark():
    """Times read from these add no sync, and include any time for which the GPU sat idle."""
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def seconds_between(marks):
    torch.cuda.synchronize()
    return [earlier.elapsed_time(later) / 1e3 for earlier, later in itertools.pairwise(marks)]


def pause_recorder(guard):
    """Until the guard's next step. It records the whole process, unguarded steps too."""
    recorder.want(guard._monitor._boundary.enabled(WatchDetector)[0], False)


def watched(guard):
    coverage = guard.report._coverage
    return f"{sum(coverage.watched.values())} of {coverage.steps} steps watched"


def median_and_interval(values):
    """The median, and the two values between which it lies with 95% confidence."""
    values = sorted(values)
    outside = max(0, math.floor(len(values) / 2 - 0.98 * math.sqrt(len(values))) - 1)
    return statistics.median(values), values[outside], values[-1 - outside]


def _quietly(function, args):
    gc.collect()  # a forked process pays for its first write to each page: let that be now
    logging.disable(logging.WARNING)
    with contextlib.redirect_stderr(io.StringIO()):
        return function(*args)


def alone(function, *args):
    return in_new_process(_quietly, function, args)
