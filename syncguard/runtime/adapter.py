"""Defines `LoopAdapter` and `Step`, by which a framework describes its loop to the guard."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from types import CodeType, FrameType
from typing import Any

import torch

from syncguard.base import stacks, torch_private
from syncguard.base.control_flow import PlainLoops
from syncguard.cuda.readings import Number
from syncguard.findings import Finding
from syncguard.state.frameworks import FrameworkProfile


def _gives_a_batch(code: CodeType) -> bool:
    return code.co_name in ("__next__", "get") or bool(code.co_flags & inspect.CO_GENERATOR)


def loss_in(output: object) -> torch.Tensor | float | None:
    """Return the loss in a step's output, or None: the output itself, or a dict's "loss" entry.

    It must be a float or a scalar tensor. A dict's other numbers may be NaN by design.
    """
    loss = output.get("loss") if isinstance(output, dict) else output
    if type(loss) is torch.Tensor:
        return loss.detach() if loss.ndim == 0 and loss.is_floating_point() else None
    return float(loss) if isinstance(loss, float) else None


class LoopAdapter:
    """A `LoopAdapter` describes a plain loop to the guard. Each framework subclasses it."""

    profile = FrameworkProfile()
    is_sanity_checking = False
    """This is true during the framework's sanity check, when steps are watched for crashes but not
    checked."""
    has_real_steps = True
    """This is false where a step is only checked, as under `syncguard.check`."""
    has_step_function = True
    """This is false where steps only mark a loop's iterations, so that none can be run again."""
    moves_batches = False
    """This is true if the framework moves each fetched batch to the device. The callable from
    `standalone_step` then does so too."""
    drives_ddp = False
    """This is true if the framework turns DDP's `no_sync` on, and starts each reduction itself."""
    caller: CodeType | None = None
    """In a plain loop, this is the code that calls the step."""
    plain_loops: PlainLoops | None = None
    """This object tracks the plain loops that have started steps. No event ends a plain loop, so
    the guard asks this object whether the program is still in one."""

    def __init__(
        self, name: str, function: object = None, loop: str = "", loggers: Sequence[object] = ()
    ) -> None:
        """Describe a loop. With no `loop`, it is "validate" until a step uses autograd."""
        self.name, self.function, self._loggers = name, function, loggers
        self.loop, self.guesses_loop = loop or "validate", not loop

    @property
    def title(self) -> str:
        """Return the loop's name for the summary, without the number that makes it unique."""
        return self.name.rpartition(".")[2].partition("/")[0]

    def roots(self) -> Mapping[str, object]:
        """Return the objects from which to search for the step's state, by their names."""
        return {"step": self.function}

    def model_roots(self) -> Mapping[str, object]:
        """Return the objects, by name, from which to search for the modules and the optimizers."""
        return self.roots()

    def skip_reason(self) -> str:
        """Return why the framework's steps cannot be replayed, or "" if they can."""
        return ""

    def replay_context(self, batch: Any) -> AbstractContextManager[object]:
        """Return a context that hides the replays of `batch` from the framework's handlers."""
        return nullcontext()

    def labelling_collectives(self) -> AbstractContextManager[object]:
        """Return a context that labels the framework's reductions with their metrics' names."""
        return nullcontext()

    def logged_values(self) -> Mapping[str, object]:
        """Return the values that the latest replay has logged through the framework."""
        return {}

    def steps_so_far(self) -> int:
        return 0

    def loggers(self) -> Sequence[object]:
        return self._loggers

    def loader(self) -> object:
        """Return the iterator that the batches come from, if it is known."""
        return None

    def next_batch(self) -> object:
        """Return the batch that the framework has fetched ahead of its step, if there is one."""
        return None

    def fetch_in(self, stack: list[FrameType]) -> object:
        """Return an object that identifies the batch fetch that the loop is waiting in, or None.

        The object stays the same throughout one fetch. Another thread calls this with the loop's
        stack, innermost frame first.
        """
        places = [index for index, frame in enumerate(stack) if frame.f_code is self.caller]
        inner = stack[: places[0]] if places else []
        if not inner or not _gives_a_batch(inner[-1].f_code):
            return None
        return next((each for each in inner[::-1] if each.f_code.co_name == "__next__"), inner[-1])

    def hands_over_device_memory(self) -> bool:
        """Return whether a batch's GPU tensors come from the loader, and not from the framework."""
        return True

    def stop(self) -> bool:
        """Ask the loop to end cleanly, and return whether it can be asked."""
        return False

    def on_check(self) -> None:
        pass

    def on_finding(self, finding: Finding) -> None:
        pass

    def standalone_step(self, step: Step) -> Callable[[Any], Any]:
        """Return a callable that runs the step on the loader's batch in another process."""
        return step.function


@dataclass(slots=True)
class Step:
    """A `Step` describes one call of the user's step.

    It keeps no reference to the batch, whose memory belongs to the loader.
    """

    adapter: LoopAdapter
    function: Callable[[Any], Any]
    number: int
    """This is the step's number as the framework counts it."""
    batch_index: int
    logger_step: int
    """The framework's loggers would log the step's metrics under this number."""
    due: bool | None = None
    """This says whether to check the step. If it is None, the schedule decides, not the adapter."""
    watched: bool = False
    """This is true once the monitor has begun to watch the real step."""
    loss: Number | float | None = None
    """Once the real step has ended, this is the loss that it returned, if that can be read."""

    @stacks.boundary
    def run(self, batch: Any) -> Any:
        adapter = self.adapter
        if not adapter.guesses_loop:
            return self.function(batch)
        before = torch_private.next_node_number()
        try:
            return self.function(batch)
        finally:
            if torch_private.next_node_number() > before:
                adapter.loop, adapter.guesses_loop = "train", False

    def logged_values(self) -> Mapping[str, object]:
        return self.adapter.logged_values()

    def stamp(self, finding: Finding, rank: int) -> Finding:
        loop = self.adapter.loop
        return replace(
            finding, rank=rank, loop=loop, step=self.number, batch_index=self.batch_index
        )
