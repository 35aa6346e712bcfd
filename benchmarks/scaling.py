"""Measure how the guard's time and memory grow with ten times the parameters, tensors or steps."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.checks import time_checks
from benchmarks.jobs import Job, TinyMLP
from benchmarks.plan import Plan
from benchmarks.tables import Table, Target
from benchmarks.training import EARLY_CHECKS, Training, account, flaws, resident_bytes
from benchmarks.workers import Deadline, Figures, Link, one_at_a_time
from tests.harness import GUARDS

_MOST_GROWTH = 10
_FRAMEWORK = "ignite"
_CHECKS = 5
_SHORT_RUN = 400
_STACKS = {
    "cuda": {"Parameters": [(8, 1792), (8, 5664)], "Tensors": [(20, 256), (200, 256)]},
    "cpu": {"Parameters": [(2, 256), (2, 810)], "Tensors": [(5, 16), (50, 16)]},
}
"""These are the layers and the width of the smaller and the larger model."""


class Stack(Job):
    """This is a stack of linear layers. A side stream makes every check replay and compare."""

    def __init__(self, layers: int, width: int, device: str) -> None:
        super().__init__(device)
        self.width, self.side = width, torch.get_device_module(device).Stream()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def batch(self) -> Any:
        return torch.randn(64, self.width)

    def forward(self, hidden: Tensor) -> Tensor:
        streams = torch.get_device_module(self.device)
        self.side.wait_stream(streams.current_stream())
        with streams.stream(self.side):
            target = hidden.tanh()
        streams.current_stream().wait_stream(self.side)
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh() / len(self.layers)
        return (hidden - target).square().mean()


def _peak_gpu_bytes() -> int:
    return torch.cuda.max_memory_allocated()  # which is 0 where CUDA has not started


def _checks_of_stack(layers: int, width: int, device: str, link: Link) -> Figures:
    training = Training(partial(Stack, layers, width), device)
    training.warm_up(_FRAMEWORK)
    aim = link.pause()
    host_bytes, gpu_bytes = resident_bytes(), _peak_gpu_bytes()
    figures = time_checks(training, _FRAMEWORK, _CHECKS, _CHECKS, aim)
    tensors = list(training.job.parameters())
    return {
        "size": f"{sum(map(torch.numel, tensors)):,} in {len(tensors)} tensors",
        "seconds": statistics.fmean(figures["check_seconds"][1:]),  # the first also loads code
        "host_bytes": figures["resident_bytes"] - host_bytes,
        "gpu_bytes": _peak_gpu_bytes() - gpu_bytes,
        "flaws": flaws(figures["guard"], _CHECKS),
    }


def _long_run(device: str, link: Link) -> Figures:
    """Train with default options, and take stock after a tenth of the steps and after all."""
    training = Training(TinyMLP, device)
    training.warm_up(_FRAMEWORK)
    link.pause()
    host_bytes, gpu_bytes, started = resident_bytes(), _peak_gpu_bytes(), training.clock()
    guard, figures = GUARDS[_FRAMEWORK](), {}

    def pace() -> Iterator[int]:
        done = 0
        for size, steps in (("small", _SHORT_RUN), ("large", 10 * _SHORT_RUN)):
            yield from range(done, steps)
            done = steps
            figures[size] = {
                "size": f"{steps:,}",
                "seconds": training.clock() - started,
                "host_bytes": resident_bytes() - host_bytes,
                "gpu_bytes": _peak_gpu_bytes() - gpu_bytes,
                "flaws": flaws(account(guard.report), EARLY_CHECKS),
            }

    training.run(_FRAMEWORK, pace(), guard)
    return figures


def measure(plan: Plan, deadline: Deadline) -> Iterator[tuple[str, Figures]]:
    """Measure each model in a process of its own, so that none finds another's memory."""
    stacks, cases = _STACKS[plan.device], {}
    for name, (small, large) in stacks.items():
        cases[f"{name} small"] = partial(_checks_of_stack, *small, plan.device)
        cases[f"{name} large"] = partial(_checks_of_stack, *large, plan.device)
    measured = dict(one_at_a_time(cases | {"Steps": partial(_long_run, plan.device)}, deadline))
    for name in stacks:
        pair = {size: measured[f"{name} {size}"] for size in ("small", "large")}
        yield name, next((figures for figures in pair.values() if "failure" in figures), pair)
    yield "Steps", measured["Steps"]


def _growth(small: float, large: float, unit: str, reasons: list[str]) -> Target:
    text = f"{small:,.2f} to {large:,.2f} {unit}"
    return Target.unless(reasons, text, large <= _MOST_GROWTH * small)


def _cells(name: str, figures: Figures) -> list[str | Target]:
    small, large = figures["small"], figures["large"]
    reasons = sorted({*small["flaws"], *large["flaws"]})
    mebibytes = [(size["host_bytes"] + size["gpu_bytes"]) / 2**20 for size in (small, large)]
    return [
        f"{small['size']} to {large['size']}",
        _growth(small["seconds"], large["seconds"], "s", reasons),
        _growth(*mebibytes, "MiB", reasons),
    ]


_HEADINGS = ("Ten times the", "Size", "Time, at most ten times", "Memory, at most ten times")
TABLES = (Table(_HEADINGS, _cells),)
