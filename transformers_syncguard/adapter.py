"""This module tells the guard how a Trainer runs a step, and what state the Trainer adds to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from syncguard.base import stacks
from syncguard.runtime.adapter import LoopAdapter, Step
from syncguard.state.frameworks import FrameworkProfile
from transformers_syncguard import private


class TrainerAdapter(LoopAdapter):
    """A `TrainerAdapter` describes the loop of `train`, `evaluate` or `predict` to the guard."""

    profile = FrameworkProfile(("transformers",))

    def __init__(self, trainer: Any, loop: str) -> None:
        super().__init__(loop, loop=loop)
        self._trainer = trainer

    def roots(self) -> Mapping[str, object]:
        trainer = self._trainer
        return {"model": trainer.model, "optimizer": trainer.optimizer, "trainer": trainer}

    def replay_context(self, batch: Any) -> AbstractContextManager[object]:
        return private.callbacks_muted(self._trainer)

    def steps_so_far(self) -> int:
        return int(self._trainer.state.global_step)

    def loggers(self) -> Sequence[object]:
        return private.callbacks_of(self._trainer)

    def fetch_in(self, stack: list[FrameType]) -> object:
        fetches = (frame for frame in stack if frame.f_code.co_name in private.FETCHING_FUNCTIONS)
        return next(fetches, None)

    def stop(self) -> bool:
        return private.stop_training(self._trainer)

    def standalone_step(self, step: Step) -> Callable[[Any], Any]:
        """Return the step for a retry, without the count of labels that `training_step` got.

        That count is on the failed GPU, and only scales the loss.
        """
        if not isinstance(whole := step.function, TrainingStep):
            return step.function
        rest = [None for _ in whole.call.rest]
        call = replace(whole.call, rest=rest, keywords={})
        return replace(whole, call=call, global_step=step.number)


@dataclass
class MethodCall:
    """A `MethodCall` is `training_step` or `prediction_step`, bound to all but the batch."""

    method: Callable[..., Any]
    model: Any
    rest: Sequence[Any]
    keywords: dict[str, Any]

    @stacks.boundary
    def __call__(self, batch: Any) -> Any:
        return self.method(self.model, batch, *self.rest, **self.keywords)


@dataclass
class TrainingStep:
    """A `TrainingStep` runs `training_step`, and then the update if the accumulation ends here.

    Only replays and retries run this. In a real step the loop itself runs the optimizer.
    """

    trainer: Any
    call: MethodCall
    updates: bool
    global_step: int | None = None
    """This is the `global_step` to which a retry resets the trainer, since the job has moved past
    it."""

    def __call__(self, batch: Any) -> Any:
        if self.global_step is not None:
            self.trainer.state.global_step = self.global_step
        trainer, loss = self.trainer, self.call(batch)
        if self.updates:
            if (trainer.args.max_grad_norm or 0) > 0:
                private.clip_gradients(trainer, self.call.model)
            trainer.optimizer.step()
        return loss
