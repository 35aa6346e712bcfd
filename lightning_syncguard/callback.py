"""This module defines the `SyncGuard` callback for Lightning's Trainer."""

from __future__ import annotations

import importlib
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_syncguard import ddp_spawn, private
from lightning_syncguard.hooks import StepHooks
from syncguard.base import stacks
from syncguard.base.patching import patched
from syncguard.findings import BETWEEN_BATCHES, SyncGuardError
from syncguard.guard import BaseGuard, documents_options
from syncguard.report import Report


def _callback_classes() -> list[type]:
    """Return the `Callback` class of each of Lightning's two packages that is installed.

    With both as bases, either package's Trainer and LightningCLI take the callback as their own.
    """
    found, errors = [], []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            found.append(importlib.import_module(name).Callback)
        except ImportError as error:
            errors.append(error)
    if not found:
        raise ImportError(f"lightning_syncguard cannot import Lightning: {errors}") from errors[0]
    return found


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    _Callback = type("_Callback", tuple(_callback_classes()), {"__module__": __name__})


@documents_options
class SyncGuard(BaseGuard, _Callback):
    """Find CUDA races, and explain crashes, NaNs and hangs, while a Lightning Trainer runs.

    This callback covers `fit`, `validate`, `test` and `predict`, and leaves their results
    unchanged. Findings are printed, logged to the trainer's loggers, and kept in `report`. The
    files go to `syncguard` in the logger's folder, or else to `syncguard_logs`.

    Example:
        guard = SyncGuard()
        Trainer(callbacks=[guard]).fit(model)
        print(guard.report)
    """

    _hooks: StepHooks | None = None
    _dirpath: Path | None = None
    _module: weakref.ref[Any] | None = None
    _not_pickled = ("_hooks", "_dirpath", "_module")

    def __getstate__(self) -> dict[str, Any]:
        ddp_spawn.collect(self._monitor)
        return super().__getstate__()

    @property
    def report(self) -> Report:
        """Return the findings so far, and how much was checked, on all ranks after ddp_spawn."""
        ddp_spawn.collect(self._monitor)
        return super().report

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._release()
        if self._monitor.enabled:
            stacks.claim(type(pl_module))
            same_model = self._module is not None and self._module() is pl_module
            if stage == "fit" or not same_model:
                self._monitor.start_afresh(same_model or self._module is None)
            self._module = weakref.ref(pl_module)
            self._dirpath = self._folder(_beside_logs(trainer)).absolute()
            self._hooks = StepHooks(trainer, self._monitor)
            self._monitor.prepare()
            ddp_spawn.write_marker(self._monitor, trainer, self._dirpath)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._release()
        for name in ("log", "log_dict"):  # Lightning binds these to the module for every run
            vars(self).pop(name, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._monitor.gpu_has_failed:
            _skip_teardown(trainer)
        self._release(exception)

    def _release(self, error: BaseException | None = None) -> None:
        """Take the wrappers off the trainer, and end any loop that is still open."""
        hooks, self._hooks = self._hooks, None
        if hooks is not None:
            hooks.remove()
            self._monitor.end_loop(error=error)
            self._monitor.forget_model()

    def _begin(self, loop: str) -> None:
        if self._hooks is not None:
            self._hooks.batch_index = BETWEEN_BATCHES
            self._monitor.start_loop(self._hooks.adapters[loop], self._dirpath)
            self._monitor.between_batches(self._hooks.adapters[loop])

    def _end(self, trainer: Any) -> None:
        """End the guard's loop before Lightning's teardown, and skip that after a CUDA error.

        Otherwise the teardown would be the first to see a late CUDA error.
        """
        try:
            self._monitor.end_loop()
        except RuntimeError as error:
            if not isinstance(error, SyncGuardError):
                _skip_teardown(trainer)
            raise

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin("train")

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin("validate")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin("test")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin("predict")

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            self._end(trainer)

    on_test_end = on_predict_end = on_train_end

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._hooks is not None:
            self._hooks.batch_index = batch_idx

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start


def _beside_logs(trainer: Any) -> Path | None:
    """Return `syncguard` in the logger's local folder, or None if it should not go there.

    In the working directory, a folder named like the package would shadow it. In MLflow's store,
    it would be taken for an experiment.
    """
    log_dir = trainer.log_dir  # every rank must ask
    if isinstance(trainer.logger, private.package_of(trainer).loggers.MLFlowLogger):
        return None
    if not log_dir or "://" in str(log_dir) or Path(log_dir).resolve() == Path.cwd().resolve():
        return None
    return Path(log_dir, "syncguard")


def _skip_teardown(trainer: Any) -> None:
    """Skip the trainer's next teardown, which would move the model off the failed GPU.

    That raises another CUDA error, which would replace the one that the user needs to see.
    """
    undo = ExitStack()

    def teardown() -> None:
        undo.close()
        private.restore_signal_handlers(trainer)

    undo.enter_context(patched(trainer, private.TEARDOWN, teardown))
