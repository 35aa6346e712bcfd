"""Measure the journal of a million real steps.

That takes minutes of one core and no GPU, so it runs beside the other sections.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F

import syncguard
from benchmarks.plan import Plan
from benchmarks.tables import Table, Target
from benchmarks.training import account
from benchmarks.workers import Deadline, Figures

_MILLION, _MOST_MIB = 1_000_000, 10
_STEPS = {"cuda": _MILLION, "cpu": 10_000}
_CLOSING_S = 3


def measure(plan: Plan, deadline: Deadline) -> Iterator[tuple[str, Figures]]:
    """Train a linear model on the CPU with default options, in the process that calls this."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    model, batch = torch.nn.Linear(4, 1), (torch.randn(2, 4), torch.randn(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        loss = F.mse_loss(model(F.dropout(inputs)), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    with syncguard.Guard(dirpath="guard") as guard:
        guarded_step = guard.wrap(step)
        for _ in range(_STEPS[plan.device]):
            guarded_step(*batch)
            if deadline.seconds_left < _CLOSING_S:
                break
    size = sum(path.stat().st_size for path in Path("guard").glob("journal-*"))
    yield "A linear model with dropout", {"bytes": size, "guard": account(guard.report)}


def _cells(name: str, figures: Figures) -> list[str | Target]:
    """Return a row's cells: the steps, the journal's size, and the verdict for a million steps.

    A run that ended early is scaled up in proportion, which a thinned journal stays below.
    """
    steps, mebibytes = figures["guard"]["steps"], figures["bytes"] / 2**20
    bound = mebibytes * _MILLION / steps
    text = f"{'at most ' * (steps < _MILLION)}{bound:.1f} MiB (limit {_MOST_MIB} MiB)"
    reasons = ["the journal is not whole"] * (figures["guard"]["has_failed"] or not mebibytes)
    verdict = Target.unless(reasons, text, bound < _MOST_MIB, needs_gpu=True)
    return [f"{steps:,}", f"{mebibytes:.1f} MiB", verdict]


TABLES = (Table(("Job", "Steps", "Journal", "For a million steps"), _cells),)
