"""How a Trainer runs a step, and what state it adds to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from syncguard.base import stacks
from syncguard.base.patching import patched
from syncguard.runtime.adapter import LoopAdapter, Step
from syncguard.state.frameworks import FrameworkProfile

_FETCHING = ("get_batch_samples", "__next__")


class TrainerAdapter(LoopAdapter):
    """One of a trainer's three loops."""

    profile = FrameworkProfile(("transformers",))

    def __init__(self, trainer: Any, loop: str) -> None:
        super().__init__(loop, loop=loop)
        self._trainer = trainer

    def roots(self) -> Mapping[str, object]:
        trainer = self._trainer
        return {"model": trainer.model, "optimizer": trainer.optimizer, "trainer": trainer}

    def replay_context(self, batch: Any) -> AbstractContextManager[object]:
        return patched(self._trainer.callback_handler, "callbacks", [])

    def steps_so_far(self) -> int:
        return int(self._trainer.state.global_step)

    def loggers(self) -> Sequence[object]:
        return list(self._trainer.callback_handler.callbacks)

    def fetch_in(self, stack: list[FrameType]) -> object:
        return next((each for each in stack if each.f_code.co_name in _FETCHING), None)

    def stop(self) -> bool:
        if self._trainer.is_in_train:
            self._trainer.control.should_training_stop = True
        return bool(self._trainer.is_in_train)

    def standalone_step(self, step: Step) -> Callable[[Any], Any]:
        """The count of the batches' labels is on the GPU, and only scales the loss."""
        if not isinstance(whole := step.function, TrainingStep):
            return step.function
        rest = [None for _ in whole.call.rest]
        return replace(whole, call=replace(whole.call, rest=rest, keywords={}))


@dataclass
class MethodCall:
    """`training_step` or `prediction_step`, with all of its arguments but the batch."""

    method: Callable[..., Any]
    model: Any
    rest: Sequence[Any]
    keywords: dict[str, Any]

    @stacks.boundary
    def __call__(self, batch: Any) -> Any:
        return self.method(self.model, batch, *self.rest, **self.keywords)


@dataclass
class TrainingStep:
    """`training_step`, then what the Trainer's loop does after the last batch that it accumulates.

    Only replays and retries run this. In a real step the loop itself runs the optimizer.
    """

    trainer: Any
    call: MethodCall
    updates: bool

    def __call__(self, batch: Any) -> Any:
        trainer, loss = self.trainer, self.call(batch)
        if self.updates:
            if (most := trainer.args.max_grad_norm) and most > 0:
                trainer.accelerator.clip_grad_norm_(self.call.model.parameters(), most)
            trainer.optimizer.step()
        return loss
