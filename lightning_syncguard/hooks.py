"""This module puts the guard around a trainer's steps, by wrapping its loops and its strategy.

A callback's own hooks come too early: the module's batch-start hook runs after them.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lightning_syncguard import private
from lightning_syncguard.adapter import STEP_HOOKS, TrainerAdapter
from syncguard.base.patching import Wrapper, patched
from syncguard.runtime.adapter import Step
from syncguard.runtime.monitor import Monitor
from syncguard.state.batch import graph_of_batch

_LOOPS = {"sanity_check": "validate", **{loop: loop for loop in STEP_HOOKS}}


class StepHooks:
    """A `StepHooks` holds the wrappers on one trainer, from `setup` to `teardown`."""

    def __init__(self, trainer: Any, monitor: Monitor) -> None:
        self._trainer, self._monitor = trainer, monitor
        self.adapters = {loop: TrainerAdapter(trainer, loop) for loop in STEP_HOOKS}
        self.batch_index = 0
        """This is the index of the batch that an evaluation loop is about to run."""
        self._loader_index = 0
        self._stage: object = None
        self._fed: TrainerAdapter | None = None
        """This is the adapter of the loop whose batches are being moved to the device, if any."""
        self._sampled: set[str] = set()
        """These are the loops whose first batch has been searched for CUDA tensors."""
        self._patches = ExitStack()
        strategy = trainer.strategy
        for loop in private.optimization_loops(trainer):
            self._wrap(loop, "run", self._training)
        for name in ("validate", "test", "predict"):
            self._wrap(strategy, STEP_HOOKS[name], functools.partial(self._evaluating, name))
        self._wrap(strategy, "batch_to_device", self._moving)
        for name, (loop, method) in private.after_batches(trainer).items():
            self._wrap(loop, method, functools.partial(self._after_batches, name))

    def _wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        self._patches.enter_context(patched(owner, name, Wrapper.of(original, around(original))))

    def remove(self) -> None:
        self._patches.close()
        for adapter in self.adapters.values():
            adapter.undo_stop()

    def _moving(self, to_device: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `batch_to_device` so that it passes each new batch to the monitor.

        That method is the first to get each batch from the loader.
        """

        def moving(batch: Any, *args: Any, **kwargs: Any) -> Any:
            if self._trainer.state.stage is not self._stage:
                self._enter_stage(self._trainer.state.stage, batch)
            if self._fed is not None:
                self._monitor.batch_fetched(self._upcoming(self._fed, kwargs), batch)
            return to_device(batch, *args, **kwargs)

        return moving

    def _upcoming(self, adapter: TrainerAdapter, options: dict[str, Any]) -> Step:
        """Return a `Step` with the numbers of a batch that Lightning has not counted yet."""
        number, index, logger_step = private.position(self._trainer)
        if adapter.loop != "train":
            earlier, self._loader_index = self._loader_index, options.get("dataloader_idx", 0)
            index = self.batch_index if earlier == self._loader_index else -1
        return Step(adapter, lambda batch: None, number, index + 1, logger_step)

    def _after_batches(self, loop: str, run: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the method that runs the epoch-end hooks, to mark them as outside any batch."""

        def after_batches(*args: Any) -> Any:
            self._monitor.between_batches(self.adapters[loop])
            return run(*args)

        return after_batches

    def _enter_stage(self, stage: Any, batch: Any) -> None:
        """Record which loop gets the batches of the trainer's new stage, starting with `batch`.

        A loop's first batch also shows whether its loader yields CUDA tensors.
        """
        loop = _LOOPS.get(getattr(stage, "value", ""))
        self._stage, self._fed = stage, None
        if loop is not None and self.adapters[loop].has_batches:
            self._fed = self.adapters[loop]
            if loop not in self._sampled:
                self._sampled.add(loop)
                on_device = any(tensor.is_cuda for _, tensor in graph_of_batch(batch).tensors)
                self._fed.loader_gives_device_memory = on_device

    def _training(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap an optimization loop's `run` so that each call is a guarded training step.

        The last argument of `run` holds the arguments of `training_step` by name, the batch first.
        """

        def training(*args: Any) -> Any:
            values = tuple(args[-1].values())

            def step(batch: Any) -> Any:
                if batch is values[0]:
                    return run(*args)
                named = zip(args[-1], (batch, *values[1:]), strict=True)
                return run(*args[:-1], OrderedDict(named))

            try:
                return self._run("train", step, values[0], values[1:])
            finally:
                args = values = ()  # the step is kept, and must not keep the batch

        return training

    def _evaluating(self, loop: str, run: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the strategy's `validation_step`, `test_step` or `predict_step`."""

        def evaluating(batch: Any, *rest: Any) -> Any:
            return self._run(loop, lambda batch: run(batch, *rest), batch, rest)

        return evaluating

    def _run(self, loop: str, function: Any, batch: Any, rest: tuple[Any, ...]) -> Any:
        adapter, (number, index, logger_step) = self.adapters[loop], private.position(self._trainer)
        adapter.step_arguments = rest
        step = Step(
            adapter, function, number, index if loop == "train" else self.batch_index, logger_step
        )
        if adapter.has_batches:
            return self._monitor.run_step(step, batch)
        fetches = _Fetches(batch, self._monitor, step)
        output = step.run(fetches)
        fetches.finish()
        return output


class _Fetches:
    """A `_Fetches` stands in for `dataloader_iter`. Each batch taken from it counts as a step."""

    def __init__(self, iterator: Any, monitor: Monitor, step: Step) -> None:
        self._iterator, self._monitor, self._step = iterator, monitor, step
        self._in_use: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __iter__(self) -> _Fetches:
        return self

    def __next__(self) -> tuple[Any, int, int]:
        self.finish()
        batch, batch_index, loader_index = next(self._iterator)
        self._step = replace(self._step, batch_index=batch_index, watched=False)
        self._in_use.append(self._monitor.enter(self._step, batch))
        return self._in_use[0], batch_index, loader_index

    def finish(self) -> None:
        if self._in_use:
            self._monitor.leave(self._step, self._in_use.pop())
