"""This module puts the guard around a Trainer's steps.

It wraps the trainer's methods, because a `TrainerCallback` never sees a batch.
"""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from syncguard.base import stacks
from syncguard.base.patching import Wrapper, patched
from syncguard.base.process import is_replaying
from syncguard.guard import BaseGuard, documents_options
from syncguard.runtime.adapter import Step
from syncguard.runtime.monitor import Monitor
from transformers_syncguard import private
from transformers_syncguard.adapter import MethodCall, TrainerAdapter, TrainingStep

_ATTACHMENT = "_syncguard"
_LOOPS = {"train": "train", "evaluate": "validate", "predict": "predict"}


@documents_options
class SyncGuard(BaseGuard):
    """Find CUDA races, and explain crashes, NaNs and hangs, while a Hugging Face Trainer runs.

    It covers `train`, `evaluate` and `predict`, and leaves their results unchanged. Findings are
    printed, logged to the trainer's TensorBoard or W&B, and kept in `report`. The files go to
    `_syncguard` in `output_dir`, or to `syncguard_logs` if a callback uploads that whole folder.

    Example:
        guard = SyncGuard().attach(trainer)
        trainer.train()
        print(guard.report)
    """

    def attach(self, trainer: Trainer) -> SyncGuard:
        """Guard a trainer, in place of any guard that it already has, and return this guard.

        Args:
            trainer: A `transformers.Trainer`, or a subclass such as one of TRL's.
        """
        if not isinstance(trainer, Trainer):
            raise TypeError(f"SyncGuard: attach needs a Trainer, but got {type(trainer).__name__}.")
        if (earlier := vars(trainer).get(_ATTACHMENT)) is not None:
            earlier.remove()
        usual = self._folder(_beside_checkpoints(trainer.args.output_dir))
        _Attachment(self._monitor, trainer, usual.absolute(), self._folder().absolute())
        return self

    def __getattr__(self, name: str) -> object:
        """Give a clear error to a trainer that has this guard among its callbacks."""
        if name.startswith("on_") and hasattr(TrainerCallback, name):
            raise AttributeError(
                "SyncGuard is not a TrainerCallback, since those never see a batch. Leave it out "
                "of the callbacks, and call SyncGuard().attach(trainer)."
            )
        return self.__getattribute__(name)

    def detach(self, trainer: Trainer) -> None:
        """Take this guard off a trainer. Do nothing if it is not attached to that one.

        Args:
            trainer: The trainer that was given to `attach`.
        """
        if self.is_attached(trainer):
            vars(trainer)[_ATTACHMENT].remove()

    def is_attached(self, trainer: Trainer) -> bool:
        """Return whether this guard is attached to a trainer.

        Args:
            trainer: Any trainer.
        """
        return getattr(vars(trainer).get(_ATTACHMENT), "monitor", None) is self._monitor


def _beside_checkpoints(output_dir: str | None) -> Path | None:
    """Return `_syncguard` in `output_dir`, or None if there is no `output_dir`.

    `push_to_hub` leaves out a name that starts with an underscore.
    """
    return Path(output_dir, "_syncguard") if output_dir else None


def _class_inside_peft(model: Any) -> type | None:
    """Return the class of the model's outermost module that is not one of PEFT's wrappers.

    That class counts as the user's code, and PEFT's classes do not.
    """
    kinds = map(type, model.modules())
    return next((kind for kind in kinds if not kind.__module__.startswith("peft.")), None)


class _Attachment(TrainerCallback):
    """An `_Attachment` holds everything that `attach` adds to one trainer.

    It is the trainer's first callback. A step therefore ends before the other callbacks run, and a
    run ends before they close their loggers.
    """

    def __init__(self, monitor: Monitor, trainer: Any, folder: Path, unshared_folder: Path) -> None:
        """Attach to a trainer. Files go to `unshared_folder` if all of `output_dir` is uploaded."""
        self.monitor, self._trainer, self._folder = monitor, trainer, folder
        self._usual_folder, self._unshared_folder = folder, unshared_folder
        self._adapters = {loop: TrainerAdapter(trainer, loop) for loop in _LOOPS.values()}
        self._running: list[TrainerAdapter] = []
        self._batches = dict.fromkeys(self._adapters, 0)
        self._unfinished: tuple[Step, Any, Any] | None = None
        """This holds the latest training step with its batch and its loss, until the optimizer has
        run."""
        self._undo = ExitStack()
        self._undo.enter_context(patched(trainer, _ATTACHMENT, self))
        if monitor.enabled:
            for method, loop in _LOOPS.items():
                self._wrap(method, functools.partial(self._run_loop, self._adapters[loop]))
            self._wrap("training_step", self._train_step)
            self._wrap("prediction_step", self._predict_step)
            self._undo.enter_context(private.as_first_callback(trainer, self))

    def _wrap(self, name: str, around: Callable[..., Any]) -> None:
        original = getattr(self._trainer, name)
        wrapper = Wrapper.of(original, functools.partial(around, original))
        self._undo.enter_context(patched(self._trainer, name, wrapper))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a callback that does nothing, so that a copy of the trainer is not guarded."""
        return TrainerCallback, ()

    def remove(self) -> None:
        self._undo.close()

    def _run_loop(
        self, adapter: TrainerAdapter, run: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run `train`, `evaluate` or `predict`, and end the guard's loop however that ends."""
        if is_replaying():
            return run(*args, **kwargs)
        if not self._running:
            self._choose_folder()
        if adapter.loop == "train":
            stacks.claim(_class_inside_peft(self._trainer.model))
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

    def _choose_folder(self) -> None:
        """Choose a results folder that no callback uploads, and warn if one would be uploaded.

        The batch that a crash saves is training data. The choice is made when a run starts, because
        callbacks may be added after `attach`.
        """
        uploader = private.uploader_of_output_dir(self._trainer)
        self._folder = self._unshared_folder if uploader else self._usual_folder
        exposed = self._usual_folder if os.path.exists(self._usual_folder) else self._folder
        if uploader and exposed.resolve().is_relative_to(
            Path(self._trainer.args.output_dir).resolve()
        ):
            warnings.warn(
                f"SyncGuard: {uploader} uploads all of output_dir, and so also {exposed}, where a "
                "crash saves its batch. Move that folder, and set dirpath= outside output_dir.",
                stacklevel=1,
            )

    def _step_for(self, adapter: TrainerAdapter, function: Callable[[Any], Any]) -> Step:
        self.monitor.start_loop(adapter, self._folder)
        index, number = self._batches[adapter.loop], adapter.steps_so_far()
        self._batches[adapter.loop] += 1
        return Step(adapter, function, number, index, number)

    def _train_step(
        self, method: Callable[..., Any], /, model: Any, inputs: Any, *rest: Any, **keywords: Any
    ) -> Any:
        """Run `training_step`. To the guard, the step lasts until the optimizer has run too."""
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
        """Return how many batches are skipped, as a resumed run may start within an epoch."""
        if self._batches["train"] or args.ignore_data_skip:
            return 0
        return round((state.epoch or 0) % 1 * (private.batches_per_epoch(self._trainer) or 0))

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.monitor.between_batches(self._adapters["train"])

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.monitor.end_loop()
