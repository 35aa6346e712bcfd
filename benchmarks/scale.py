"""Larger models, a full GPU and a long run."""

import itertools
import statistics
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import syncguard
from benchmarks.checks import free_memory, measure_checks
from benchmarks.timing import alone, seconds_per_step, training, watched
from tests.cases import models, races
from tests.cases.base import CLASSES, WIDTH
from tests.harness import bugs, thread_using_the_gpu


class Stack(models.Model):
    def __init__(self, layers, width):
        super().__init__()
        self.width, self.side = width, torch.cuda.Stream()
        self.layers = torch.nn.ModuleList(
            torch.nn.Linear(width, width, device="cuda") for _ in range(layers)
        )

    def batch(self):
        return torch.randn(64, self.width).pin_memory()

    def loss(self, batch):
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):  # so that every check replays in full and compares
            target = batch.tanh()
        torch.cuda.current_stream().wait_stream(self.side)
        for layer in self.layers:
            batch = batch + layer(batch).tanh() / len(self.layers)
        return (batch - target).square().mean()


def _check_of(layers, width):
    """The mean of four checks, since every fourth has longer delays. The first is left out."""
    model = Stack(layers, width)
    measured, parameters = measure_checks(model, 5), list(model.parameters())
    size = f"{sum(map(torch.numel, parameters)) / 1e6:.0f}M parameters in {len(parameters)} tensors"
    seconds = statistics.mean(measured.check_seconds[1:])
    return size, seconds, measured.extra_bytes, measured.step_seconds


def _growth(name, small, large):
    (small_size, *small), (large_size, *large) = _check_of(*small), _check_of(*large)
    seconds, memory, step = (after / before for before, after in zip(small, large, strict=True))
    return (
        f"{name}: {small_size} to {large_size}; a check's time grows {seconds:.1f} times (to "
        f"{large[0]:.2f} s), its memory {memory:.2f} times, and a step's time {step:.1f} times"
    )


def _nearly_full(share):
    free_memory()
    step, batches = training(models.GPT2())
    seconds_per_step(step, batches, 3)
    free, total = torch.cuda.mem_get_info()
    ballast = torch.empty(int(free - (1 - share) * total), dtype=torch.uint8, device="cuda")
    with syncguard.Guard(every_n_steps=3) as guard:
        seconds_per_step(guard.wrap(step), batches, 6)
    del ballast
    report = guard.report
    place = "GPU" if report._coverage.snapshot_bytes else "host"
    return (
        f"GPT-2 with the GPU {share:.0%} full: finished; {report.checks} checks with the snapshot "
        f"on the {place}, {sum(report.skipped.values())} skipped"
    )


def _all_scaling():
    return [
        _growth("ten times the parameters", (16, 2592), (16, 8192)),
        _growth("ten times the tensors", (100, 256), (1000, 256)),
        *map(_nearly_full, (0.9, 0.98)),
    ]


def scaling():
    return alone(_all_scaling)


def _memory_mib():
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
    return resident / 2**20, torch.cuda.memory_reserved() / 2**20


def _by_fifths(readings):
    length = len(readings) // 5
    fifths = [readings[place * length : (place + 1) * length] for place in range(5)]
    host, gpu = (", ".join(f"{max(r[i] for r in part):.0f}" for part in fifths) for i in (0, 1))
    return f"the most in each fifth of the run: resident {host} MiB; reserved on the GPU {gpu} MiB"


def _soak(checks):
    data = TensorDataset(torch.randn(4096, WIDTH), torch.randint(CLASSES, (4096,)))
    loader = DataLoader(data, 64, num_workers=2, pin_memory=True, persistent_workers=True)
    iter(loader)  # the workers are forked before the thread starts
    step, _ = training(races.MissingJoin(fixed=True).cuda())
    readings = []
    with thread_using_the_gpu(), syncguard.Guard(every_n_steps=1) as guard:
        step, epochs = guard.wrap(step), itertools.chain.from_iterable(itertools.repeat(loader))
        for batch in itertools.islice(epochs, 2 * checks):
            step(tuple(batch))
            readings.append(_memory_mib())
            if guard.report.checks == checks:
                break
    return [
        f"{guard.report.checks} checks, {sum(guard.report.skipped.values())} skipped, "
        f"{len(bugs(guard.report))} alarms",
        _by_fifths(readings),
    ]


def soak():
    return alone(_soak, 1000)


def _long_watch(steps):
    """A short step with two streams and an upload. With the whole budget, all are recorded."""
    side, total, readings = torch.cuda.Stream(), torch.zeros(64, device="cuda"), []

    def step(batch):
        main, values = torch.cuda.current_stream(), batch.cuda(non_blocking=True)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            total.add_(values.tanh())
        main.wait_stream(side)

    with syncguard.Guard(budget=1.0) as guard:
        step, batch = guard.wrap(step), torch.randn(64).pin_memory()
        for _ in range(steps // 1000):
            seconds_per_step(step, itertools.repeat(batch), 1000)
            readings.append(_memory_mib())
    return [f"{watched(guard)}, {len(bugs(guard.report))} alarms", _by_fifths(readings)]


def long_watch():
    return alone(_long_watch, 100_000)
