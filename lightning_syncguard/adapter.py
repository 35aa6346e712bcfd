"""This module tells the guard how a trainer's loops run a step, and what state they add to it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from lightning_syncguard import private
from lightning_syncguard.retry_step import StandaloneStep
from syncguard.base.patching import patched
from syncguard.distributed import wrappers
from syncguard.runtime.adapter import LoopAdapter, Step
from syncguard.state.frameworks import LIGHTNING

STEP_HOOKS = {
    "train": "training_step",
    "validate": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}
# These callback hooks fire inside a step. Lightning passes over one that is not callable.
_INNER_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_TRANSFER_HOOKS = ("transfer_batch_to_device", "on_after_batch_transfer")
_UNSAFE_STRATEGIES = {"FSDPStrategy": "FSDP1", "DeepSpeedStrategy": "DeepSpeed"}


class TrainerAdapter(LoopAdapter):
    """A `TrainerAdapter` describes one of a trainer's four loops to the guard.

    The loops are those of training, validation, testing and prediction.
    """

    profile = LIGHTNING
    moves_batches = True

    def __init__(self, trainer: Any, loop: str) -> None:
        super().__init__(loop, loop=loop)
        self._trainer = trainer
        self._stopping = ExitStack()
        hook = getattr(trainer.lightning_module, STEP_HOOKS[loop])
        self.has_batches = "dataloader_iter" not in inspect.signature(hook).parameters
        self.drives_ddp = not trainer.lightning_module.automatic_optimization
        self.loader_gives_device_memory = not self.has_batches
        self.step_arguments: tuple[Any, ...] = ()
        """These are the arguments that followed the batch in the latest call of the step."""

    @property
    def is_sanity_checking(self) -> bool:  # type: ignore[override]
        return bool(self._trainer.sanity_checking)

    def roots(self) -> Mapping[str, object]:
        trainer = self._trainer
        return {"self": trainer.lightning_module, **private.state_of(trainer), "trainer": trainer}

    def skip_reason(self) -> str:
        for kind in type(self._trainer.strategy).__mro__:
            if kind.__name__ in _UNSAFE_STRATEGIES:
                return wrappers.unsafe(_UNSAFE_STRATEGIES[kind.__name__])
        return "" if self.has_batches else "a step that takes dataloader_iter would consume batches"

    @contextmanager
    def replay_context(self, batch: Any) -> Iterator[None]:
        trainer = self._trainer
        profiler = private.package_of(trainer).profilers.PassThroughProfiler()
        with ExitStack() as stack:
            for callback in trainer.callbacks:
                for hook in _INNER_HOOKS:
                    stack.enter_context(patched(callback, hook, None))
            stack.enter_context(patched(trainer, "profiler", profiler))
            stack.enter_context(patched(trainer, "save_checkpoint", lambda *_, **__: None))
            stack.enter_context(private.batch_replaced(trainer, batch))
            yield

    def labelling_collectives(self) -> AbstractContextManager[object]:
        return private.labelling_logged_keys(self._trainer)

    def logged_values(self) -> Mapping[str, object]:
        return private.logged(self._trainer)

    def steps_so_far(self) -> int:
        return int(self._trainer.global_step)

    def loggers(self) -> Sequence[object]:
        return list(self._trainer.loggers)

    def loader(self) -> object:
        return private.loader_iterator(self._trainer)

    def next_batch(self) -> object:
        return private.prefetched_batch(self._trainer)

    def fetch_in(self, stack: list[FrameType]) -> object:
        return any(Path(frame.f_code.co_filename).match(private.FETCHING_FILE) for frame in stack)

    def hands_over_device_memory(self) -> bool:
        defaults = private.package_of(self._trainer).core.hooks.DataHooks
        owners = filter(None, (self._trainer.lightning_module, self._trainer.datamodule))
        return self.loader_gives_device_memory or any(
            getattr(type(owner), hook, None) is not getattr(defaults, hook)
            for owner in owners
            for hook in _TRANSFER_HOOKS
        )

    def stop(self) -> bool:
        if self._trainer.state.fn != "fit":
            return False
        self._trainer.should_stop = True
        self._stopping.enter_context(private.minimums_lifted(self._trainer))
        return True

    def undo_stop(self) -> None:
        """Give the trainer back the `min_epochs` and `min_steps` that `stop` took away."""
        self._stopping.close()

    def standalone_step(self, step: Step) -> Callable[[Any], Any]:
        rest = self.step_arguments and (step.batch_index, *self.step_arguments[1:])
        return StandaloneStep.of(
            self._trainer, self.loop, STEP_HOOKS[self.loop], step.number, rest, not self.has_batches
        )
