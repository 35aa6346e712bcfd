"""Puts the guard around a Trainer's steps, by wrapping its methods. A callback sees no batch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import has_length

from syncguard.base import stacks
from syncguard.base.patching import Wrapper, patched
from syncguard.base.process import is_replaying
from syncguard.guard import BaseGuard
from syncguard.runtime.adapter import Step
from syncguard.runtime.monitor import Monitor
from transformers_syncguard.adapter import MethodCall, TrainerAdapter, TrainingStep

_ATTACHMENT = "_syncguard"
_LOOPS = {"train": "train", "evaluate": "validate", "predict": "predict"}


class SyncGuard(BaseGuard):
    """`SyncGuard().attach(trainer)`. It checks the steps of `train`, `evaluate` and `predict`."""

    def attach(self, trainer: Trainer) -> SyncGuard:
        """Guard a trainer, in place of any guard that it already has."""
        if not isinstance(trainer, Trainer):
            raise TypeError(f"SyncGuard: attach needs a Trainer, but got {type(trainer).__name__}.")
        if (earlier := vars(trainer).get(_ATTACHMENT)) is not None:
            earlier.remove()
        folder = self._folder(_beside_checkpoints(trainer.args.output_dir)).absolute()
        _Attachment(self._monitor, trainer, folder)
        return self

    def detach(self, trainer: Trainer) -> None:
        if self.is_attached(trainer):
            vars(trainer)[_ATTACHMENT].remove()

    def is_attached(self, trainer: Trainer) -> bool:
        return getattr(vars(trainer).get(_ATTACHMENT), "monitor", None) is self._monitor


def _beside_checkpoints(output_dir: str | None) -> Path | None:
    """`push_to_hub` uploads the folder, less what starts with an underscore. A saved batch holds
    training data."""
    return Path(output_dir, "_syncguard") if output_dir else None


class _Attachment(TrainerCallback):
    """Everything that attaching adds to one trainer. It is the first callback, so that a step ends
    before the others run, and a run before they close their loggers."""

    def __init__(self, monitor: Monitor, trainer: Any, folder: Path) -> None:
        self.monitor, self._trainer, self._folder = monitor, trainer, folder
        self._adapters = {loop: TrainerAdapter(trainer, loop) for loop in _LOOPS.values()}
        self._running: list[TrainerAdapter] = []
        self._batches = dict.fromkeys(self._adapters, 0)
        self._unfinished: tuple[Step, Any, Any] | None = None
        """A training step, its batch and its loss, until the optimizer has had its turn."""
        self._undo = ExitStack()
        self._undo.enter_context(patched(trainer, _ATTACHMENT, self))
        if monitor.enabled:
            for method, loop in _LOOPS.items():
                self._wrap(method, functools.partial(self._run_loop, self._adapters[loop]))
            self._wrap("training_step", self._train_step)
            self._wrap("prediction_step", self._predict_step)
            trainer.callback_handler.callbacks.insert(0, self)
            self._undo.callback(trainer.remove_callback, self)

    def _wrap(self, name: str, around: Callable[..., Any]) -> None:
        original = getattr(self._trainer, name)
        wrapper = Wrapper.of(original, functools.partial(around, original))
        self._undo.enter_context(patched(self._trainer, name, wrapper))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the trainer is not guarded."""
        return TrainerCallback, ()

    def remove(self) -> None:
        self._undo.close()

    def _run_loop(
        self, adapter: TrainerAdapter, run: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if is_replaying():
            return run(*args, **kwargs)
        if adapter.loop == "train":
            stacks.claim(type(self._trainer.model))
            self.monitor.start_afresh(same_model=self._trainer.model_init is None)
        self.monitor.prepare()
        self._batches[adapter.loop] = 0
        self._running.append(adapter)
        error = None
        try:
            return run(*args, **kwargs)
        except BaseException as raised:
            error, self._unfinished = raised, None
            raise
        finally:
            self._running.pop()
            try:
                self.monitor.end_loop(adapter if self._running else None, error)
            finally:
                error = None  # or it would be in a cycle with this frame

    def _step_for(self, adapter: TrainerAdapter, function: Callable[[Any], Any]) -> Step:
        self.monitor.start_loop(adapter, self._folder)
        index, number = self._batches[adapter.loop], adapter.steps_so_far()
        self._batches[adapter.loop] += 1
        return Step(adapter, function, number, index, number)

    def _train_step(
        self, method: Callable[..., Any], /, model: Any, inputs: Any, *rest: Any, **keywords: Any
    ) -> Any:
        call, trainer = MethodCall(method, model, rest, keywords), self._trainer
        if self._running[-1:] != [self._adapters["train"]] or is_replaying():
            return call(inputs)
        self._finish_step()
        whole = TrainingStep(trainer, call, trainer.accelerator.sync_gradients)
        step = self._step_for(self._adapters["train"], whole)
        inputs = self.monitor.enter(step, inputs)
        loss = call(inputs)
        self._unfinished = step, inputs, loss
        return loss

    def _predict_step(
        self, method: Callable[..., Any], /, model: Any, inputs: Any, *rest: Any, **keywords: Any
    ) -> Any:
        call = MethodCall(method, model, rest, keywords)
        if not self._running or self._running[-1].loop == "train" or is_replaying():
            return call(inputs)
        return self.monitor.run_step(self._step_for(self._running[-1], call), inputs)

    def _finish_step(self, *_: Any, **__: Any) -> None:
        unfinished, self._unfinished = self._unfinished, None
        if unfinished is not None:
            self.monitor.leave(*unfinished)

    on_step_end = on_substep_end = _finish_step

    def on_epoch_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.monitor.start_loop(self._adapters["train"], self._folder)
        self._batches["train"] = self._resumed_batches(args, state)

    def _resumed_batches(self, args: Any, state: Any) -> int:
        """A resumed run may start in the middle of an epoch."""
        loader = self._trainer.callback_handler.train_dataloader
        is_first = not self._batches["train"] and not args.ignore_data_skip
        return round((state.epoch or 0) % 1 * len(loader)) if is_first and has_length(loader) else 0

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.monitor.between_batches(self._adapters["train"])

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.monitor.end_loop()
