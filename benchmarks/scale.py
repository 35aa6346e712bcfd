"""Larger models, a full GPU and a long run."""

import itertools
import statistics
import threading
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

import syncguard
from benchmarks.checks import free_memory, measure_checks
from benchmarks.timing import alone, seconds_per_step, training
from tests.cases import models, races
from tests.cases.base import CLASSES, WIDTH
from tests.harness import bugs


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
    model = Stack(layers, width)
    measured, parameters = measure_checks(model, 4), list(model.parameters())
    seconds = statistics.median(measured.check_seconds[1:])
    return sum(map(torch.numel, parameters)), len(parameters), seconds, measured.extra_bytes


def _growth(name, small, large):
    small, large = _check_of(*small), _check_of(*large)
    return (
        f"{name}: {small[0] / 1e6:.0f}M parameters in {small[1]} tensors to {large[0] / 1e6:.0f}M "
        f"in {large[1]}; a check's time grows {large[2] / small[2]:.1f} times "
        f"(to {large[2]:.2f} s), its memory {large[3] / small[3]:.2f} times"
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


def _launch_until(stop):
    with torch.cuda.stream(torch.cuda.Stream()):
        values, rows = torch.ones(64, 64, device="cuda"), torch.arange(64, device="cuda")
        while not stop.wait(0.001):
            (values[rows] @ values).sum().item()


def _soak(checks):
    data = TensorDataset(torch.randn(4096, WIDTH), torch.randint(CLASSES, (4096,)))
    loader = DataLoader(data, 64, num_workers=2, pin_memory=True, persistent_workers=True)
    iter(loader)  # the workers are forked before the thread starts
    step, _ = training(races.MissingJoin(fixed=True).cuda())
    stop, marks = threading.Event(), {}
    beside = threading.Thread(target=_launch_until, args=(stop,), daemon=True)
    beside.start()
    with syncguard.Guard(every_n_steps=1) as guard:
        step, epochs = guard.wrap(step), itertools.chain.from_iterable(itertools.repeat(loader))
        for batch in itertools.islice(epochs, 2 * checks):
            step(tuple(batch))
            if guard.report.checks in (checks // 10, checks // 2, checks):
                marks[guard.report.checks] = _memory_mib()
            if guard.report.checks == checks:
                break
    assert beside.is_alive(), "the launching thread has failed"
    stop.set()
    beside.join()
    return [
        *(f"check {n}: host {host:.0f} MiB, GPU {gpu:.0f} MiB" for n, (host, gpu) in marks.items()),
        f"{guard.report.checks} checks, {sum(guard.report.skipped.values())} skipped, "
        f"{len(bugs(guard.report))} alarms",
    ]


def soak():
    return alone(_soak, 1000)
