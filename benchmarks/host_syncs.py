"""Compare the price that the guard puts on a host sync with what removing the sync saves."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.estimates import mean_of
from benchmarks.jobs import Job
from benchmarks.plan import Plan
from benchmarks.tables import Table, Target
from benchmarks.training import Training, account
from benchmarks.workers import Deadline, Figures, Link, one_at_a_time
from tests.harness import GUARDS, lines_of, marked_lines

_MOST_MISPRICED = 1 / 3
_FRAMEWORK = "lightning"
_ROUNDS, _TURN_STEPS, _GUARDED_STEPS = 6, 6, 40


class CostlySyncs(Job):
    """This job reads its loss on the host, and each gradient's norm, which is 164 more syncs."""

    title = "A gradient norm, summed on the host"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        width, depth = self.size(gpu=(1024, 40), cpu=(16, 2))
        self.net = nn.Sequential(nn.Linear(64, width))
        for _ in range(depth):
            self.net.extend([nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()])
        self.net.append(nn.Linear(width, 10))
        self.reads_norm = True
        self.total_loss = self.norm = 0.0

    def batch(self) -> Any:
        rows = self.size(gpu=2048, cpu=8)
        return torch.randn(rows, 64), torch.randint(10, (rows,))

    def forward(self, batch: Any) -> Tensor:
        inputs, labels = batch
        loss = F.cross_entropy(self.net(inputs), labels)
        self.total_loss += loss.item()
        return loss

    def before_update(self) -> None:
        if self.reads_norm:
            squares = [weight.grad.norm().item() ** 2 for weight in self.parameters()]  # culprit
            self.norm = sum(squares) ** 0.5


def _step_seconds(training: Training) -> dict[str, list[float]]:
    """Time unguarded turns with the norm and without it, in an order that cancels drift."""
    seconds: dict[str, list[float]] = {"with": [], "without": []}

    def pace() -> Iterator[int]:
        yield from range(_TURN_STEPS)
        for turn in ["with", "without", "without", "with"] * (_ROUNDS // 2):
            training.job.reads_norm, started = turn == "with", training.clock()
            yield from range(_TURN_STEPS)
            seconds[turn].append((training.clock() - started) / _TURN_STEPS)

    training.run(_FRAMEWORK, pace())
    return seconds


def _price(device: str, link: Link) -> Figures:
    training = Training(CostlySyncs, device)
    training.warm_up(_FRAMEWORK)
    link.pause()
    seconds = _step_seconds(training)
    guard = GUARDS[_FRAMEWORK]()
    Training(CostlySyncs, device).run(_FRAMEWORK, range(_GUARDED_STEPS), guard)
    ((file, line),) = marked_lines(CostlySyncs)
    syncs = (finding for finding in guard.report.findings if finding.kind == "host-sync")
    evidence = next((sync.evidence for sync in syncs if (file, line) in lines_of(sync)), {})
    return {
        "step_seconds": seconds,
        "evidence": dict(evidence),
        "is_on_console": f"{Path(file).name}:{line}" in link.console(),
        "guard": account(guard.report),
    }


def measure(plan: Plan, deadline: Deadline) -> Iterator[tuple[str, Figures]]:
    return one_at_a_time({CostlySyncs.title: partial(_price, plan.device)}, deadline)


def _cells(name: str, figures: Figures) -> list[str | Target]:
    slow, fast = figures["step_seconds"]["with"], figures["step_seconds"]["without"]
    saved_ms = mean_of([1e3 * (ours - theirs) for ours, theirs in zip(slow, fast, strict=True)])
    price_ms, is_named = figures["evidence"].get("cost_ms"), figures["is_on_console"]
    if price_ms is None:
        price = Target("none", False, needs_gpu=True)
    else:
        is_close = abs(price_ms - saved_ms.mean) <= _MOST_MISPRICED * saved_ms.mean
        price = Target(f"{price_ms:.1f} ms", is_close, needs_gpu=True)
    return [
        f"{1e3 * mean_of(slow).mean:.1f} ms",
        f"{saved_ms.mean:.1f} ms",
        f"{saved_ms.error:.1f} ms",
        price,
        Target("yes" if is_named else "no", is_named, needs_gpu=True),
    ]


_HEADINGS = (
    *("Host sync", "Step", "Removing it saves", "Standard error"),
    *("The guard's price, within a third", "The console names its line"),
)
TABLES = (Table(_HEADINGS, _cells),)
