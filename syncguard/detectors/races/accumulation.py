"""Under gradient accumulation, has one early check fall on a step that runs the optimizer."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.runtime.adapter import Step
from syncguard.runtime.detector import StepObserver
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.results import CheckResult
from syncguard.runtime.run import Run

_MOST_STEPS, _MOST_GUESSES = 1024, 3
_SAMPLES = 4


class OptimizerStepFinder(StepObserver):
    """This observer learns how often the optimizers step, and requests a check when they next will.

    It reads tensors' version counters, since not every optimizer takes hooks. A fused optimizer
    leaves the counters of its parameters alone, but not those of its state.
    """

    name = "checks of optimizer steps"

    def __init__(self) -> None:
        self._optimizers: list[torch.optim.Optimizer] = []
        self._loop: LoopState | None = None

    def is_idle(self, loops: Collection[LoopState]) -> bool:
        return self._loop is None

    def start_loop(self, run: Run, loop: LoopState) -> None:
        self._is_wanted = run.options.every_n_steps is None

    def after_check(self, loop: LoopState, step: Step, result: CheckResult) -> None:
        is_free = self._is_wanted and step.due is None and loop.coordinator.size == 1
        is_first = not result.skipped and not loop.memory(_tried) and self._loop is None
        if is_free and is_first and result.graph is not None and step.adapter.loop == "train":
            loop.memory(_tried).append(True)
            self._loop, self._stepped, self._guesses = loop, [0], 0
            self._optimizers = list(result.graph.optimizers)
            self._versions = _versions(self._optimizers)
        if loop is self._loop:
            self._checked = loop.schedule.steps

    def before_step(self, loop: LoopState, step: Step, batch: Any) -> bool:
        if loop is not self._loop:
            return False
        steps, versions = loop.schedule.steps, _versions(self._optimizers)
        if versions != self._versions:
            self._versions, self._stepped = versions, [self._stepped[-1], steps - 1]
        last = self._stepped[-1]
        if last == self._checked or self._guesses == _MOST_GUESSES or steps > _MOST_STEPS:
            self.close(True)
        elif last and steps == 2 * last - self._stepped[0]:
            self._guesses += 1
            return True
        return False

    def close(self, gpu_idle: bool) -> None:
        self._optimizers, self._loop = [], None


def _versions(optimizers: list[torch.optim.Optimizer]) -> list[int | None]:
    """Return the version counters of a few of each optimizer's parameters and state tensors.

    An optimizer that wraps another may have no tensors of its own.
    """
    samples: list[object] = []
    for each in map(vars, optimizers):
        samples += [group["params"][-_SAMPLES:] for group in each.get("param_groups", ())]
        samples += itertools.islice(each.get("state", {}).values(), _SAMPLES)
    return [torch_private.version(each) for each in torch_private.tensors_in(samples)]


def _tried(loop: LoopState) -> list[bool]:
    return []
