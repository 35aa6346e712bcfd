"""Train a job through Lightning's Trainer or an Ignite Engine, and time its steps.

A Trainer cannot be stepped from outside, so a measurement is a generator, called its *pace*, that
yields once for each step. It serves as the DataLoader's sampler, so what it does between two yields
happens between two steps, and never in a replay.
"""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from ignite.engine import Engine
from ignite.utils import convert_tensor
from lightning_utilities import apply_to_collection
from torch.utils.data import DataLoader, Sampler

import syncguard
from benchmarks.jobs import Job
from benchmarks.workers import Figures
from tests.harness import QUIET, bugs, seed

FRAMEWORKS = {"lightning": "Trainer", "ignite": "Engine"}
EARLY_CHECKS = 3
_BATCHES, _WARM_UP_STEPS, _PLAIN_STEPS = 2, 3, 12


class _Module(pl.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return self.job(batch)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.job.before_update()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.job.optimizer()


def step_function(job: Job) -> Callable[[Any], float]:
    """Return a step that ends by reading its loss, as Ignite's own supervised trainer does."""
    optimizer = job.to(job.device).optimizer()

    def step(batch: Any) -> float:
        batch = convert_tensor(batch, job.device, non_blocking=True)
        optimizer.zero_grad()
        with torch.autocast(job.device, torch.bfloat16, enabled=job.uses_bf16):
            loss = job(batch)
        loss.backward()
        job.before_update()
        optimizer.step()
        return loss.item()

    return step


class _Sampler(Sampler[int]):
    """This hands out the batches in turn, one for each time that a pace yields."""

    def __init__(self, pace: Iterable[object]) -> None:
        self._indices = (step % _BATCHES for step, _ in enumerate(pace))

    def __iter__(self) -> Iterator[int]:
        return self._indices

    def __len__(self) -> int:
        """Return more steps than any pace has. With no length, a Trainer fetches a batch ahead."""
        return 1_000_000


class StepTime(NamedTuple):
    """A `StepTime` describes one step, between two syncs."""

    seconds: float
    was_checked: bool
    resident_bytes: int


class Training:
    """A `Training` holds a new model and two batches, which are the same in every process."""

    def __init__(self, make_job: Callable[[str], Job], device: str) -> None:
        seed()
        with torch.device(device):
            self.job = make_job(device)
        self.batches = [self.job.batch() for _ in range(_BATCHES)]
        if device == "cuda":
            self.batches = apply_to_collection(self.batches, torch.Tensor, torch.Tensor.pin_memory)

    def clock(self) -> float:
        """Wait for the device, and return the time."""
        torch.get_device_module(self.job.device).synchronize()
        return time.perf_counter()

    def run(self, framework: str, pace: Iterable[object], guard: Any = None) -> None:
        """Train for as many steps as `pace` yields."""
        loader = DataLoader(self.batches, batch_size=None, sampler=_Sampler(pace))
        if framework == "lightning":
            trainer = pl.Trainer(
                accelerator=self.job.device,
                devices=1,
                precision="bf16-mixed" if self.job.uses_bf16 else "32-true",
                max_epochs=1,
                callbacks=[guard] if guard else [],
                **QUIET,
            )
            trainer.fit(_Module(self.job), loader)
        else:
            step = step_function(self.job)
            engine = Engine(lambda engine, batch: step(batch))
            if guard:
                guard.attach(engine)
            engine.run(loader)

    def warm_up(self, *frameworks: str) -> None:
        """Load and compile the job's kernels, with no guard."""
        for framework in frameworks:
            self.run(framework, range(_WARM_UP_STEPS))
        free_memory()

    def plain_step_seconds(self, framework: str) -> float:
        """Return the mean time of a step with no guard, and with no sync between steps."""
        times = []

        def pace() -> Iterator[int]:
            for steps in (_WARM_UP_STEPS, _PLAIN_STEPS):
                yield from range(steps)
                times.append(self.clock())

        self.run(framework, pace())
        free_memory()
        return (times[1] - times[0]) / _PLAIN_STEPS

    def time_steps(
        self, framework: str, guard: Any, is_enough: Callable[[list[StepTime]], bool]
    ) -> list[StepTime]:
        """Time guarded steps one by one, until `is_enough` accepts those so far."""
        steps: list[StepTime] = []

        def pace() -> Iterator[None]:
            while not is_enough(steps):
                checks, started = guard.report.checks, self.clock()
                yield
                seconds = self.clock() - started
                steps.append(StepTime(seconds, guard.report.checks > checks, resident_bytes()))

        self.run(framework, pace(), guard)
        free_memory()
        return steps


def free_memory() -> None:
    """Free the last run's optimizer, and leave the GPU's memory to the other workers.

    In a forked process, the first collection also pays for the first write to most of its pages.
    """
    gc.collect()
    torch.cuda.empty_cache()


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def account(report: syncguard.Report) -> Figures:
    """Return a report's counts, bugs, times and text as plain values."""
    coverage = report._coverage
    return {
        "checks": report.checks,
        "skipped": sum(report.skipped.values()),
        "bugs": [finding.kind for finding in bugs(report)],
        "has_explained_noise": any(each.kind == "nondeterministic" for each in report.findings),
        "steps": coverage.steps,
        "watched": sum(coverage.watched.values()),
        "own_seconds": coverage.check_seconds,
        "wall_seconds": coverage.wall_seconds,
        "has_failed": bool(coverage.stood_down),
        "summary": str(report),
    }


def flaws(guard: Figures, checks: int) -> list[str]:
    """Return why a correct job's figure does not count: a guard that does less is not cheaper.

    `guard` is the guard's account, and `checks` is how many it should have run.
    """
    reasons = {
        "the guard failed": guard["has_failed"],
        "a false alarm": bool(guard["bugs"]),
        f"{guard['checks']} of {checks} checks ran": guard["checks"] < checks,
    }
    return [reason for reason, applies in reasons.items() if applies]
