"""What an adapter tells the guard about a step, and about the loop that runs it."""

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
from syncguard.findings import Finding
from syncguard.state.frameworks import FrameworkProfile


def _gives_a_batch(code: CodeType) -> bool:
    return code.co_name in ("__next__", "get") or bool(code.co_flags & inspect.CO_GENERATOR)


def loss_in(output: object) -> torch.Tensor | float | None:
    """A step's only number, or the one that it calls "loss". Others may be NaN by design."""
    loss = output.get("loss") if isinstance(output, dict) else output
    if type(loss) is torch.Tensor:
        return loss.detach() if loss.ndim == 0 and loss.is_floating_point() else None
    return float(loss) if isinstance(loss, float) else None


class LoopAdapter:
    """One loop: a plain one here. Adapters add what their framework does."""

    profile = FrameworkProfile()
    is_sanity_checking = False
    """Steps are watched for crashes, but not checked."""
    has_real_steps = True
    """False where a step is only checked."""
    has_step_function = True
    """False where steps only mark the iterations of a loop, so that none can be run again."""
    moves_batches = False
    """The framework takes a fetched batch to the device, and its standalone step does so too."""
    drives_ddp = False
    """The framework turns DDP's `no_sync` on by itself, and starts each reduction by hand."""
    caller: CodeType | None = None
    """Of a plain loop: the code that calls the step."""
    plain_loops: PlainLoops | None = None
    """No event ends a plain loop, so these tell whether the program is still in it."""

    def __init__(
        self, name: str, function: object = None, loop: str = "", loggers: Sequence[object] = ()
    ) -> None:
        """Without `loop`, it is "train" once a step has built an autograd graph."""
        self.name, self.function, self._loggers = name, function, loggers
        self.loop, self.guesses_loop = loop or "validate", not loop

    @property
    def title(self) -> str:
        """For the summary. A loop that is named after a function ends in a number."""
        return self.name.rpartition(".")[2].replace("/", " #")

    def roots(self) -> Mapping[str, object]:
        """Where to start looking for the step's state, by the names that findings use."""
        return {"step": self.function}

    def model_roots(self) -> Mapping[str, object]:
        """Return where to start looking for the modules and the optimizers that the loop trains."""
        return self.roots()

    def skip_reason(self) -> str:
        """Why steps cannot be replayed, if the framework knows of a reason."""
        return ""

    def replay_context(self, batch: Any) -> AbstractContextManager[object]:
        """Keep the framework's handlers from noticing the replays of this copy of the batch."""
        return nullcontext()

    def labelling_collectives(self) -> AbstractContextManager[object]:
        """Have the framework's own reductions labelled with their keys."""
        return nullcontext()

    def logged_values(self) -> Mapping[str, object]:
        """What a replay has logged through the framework."""
        return {}

    def steps_so_far(self) -> int:
        return 0

    def loggers(self) -> Sequence[object]:
        return self._loggers

    def loader(self) -> object:
        """The iterator that the batches come from, if it is known."""
        return None

    def next_batch(self) -> object:
        """A batch that the framework has fetched ahead of its step, if there is one."""
        return None

    def fetch_in(self, stack: list[FrameType]) -> object:
        """Something that stays the same while the loop waits for one batch, or None if it does not.

        Asked from another thread, with the loop's stack, innermost first.
        """
        places = [index for index, frame in enumerate(stack) if frame.f_code is self.caller]
        inner = stack[: places[0]] if places else []
        if not inner or not _gives_a_batch(inner[-1].f_code):
            return None
        return next((each for each in inner[::-1] if each.f_code.co_name == "__next__"), inner[-1])

    def hands_over_device_memory(self) -> bool:
        """False if the framework itself makes the device tensors of a batch."""
        return True

    def stop(self) -> bool:
        """Ask the loop to end cleanly. False if it cannot be asked."""
        return False

    def on_check(self) -> None:
        pass

    def on_finding(self, finding: Finding) -> None:
        pass

    def standalone_step(self, step: Step) -> Callable[[Any], Any]:
        """A callable that runs the step on the loader's batch in another process."""
        return step.function


@dataclass(slots=True)
class Step:
    """One call of the user's step. It does not hold the batch, which is the loader's memory."""

    adapter: LoopAdapter
    function: Callable[[Any], Any]
    number: int
    """The framework's own."""
    batch_index: int
    logger_step: int
    """Where the framework's loggers would put it."""
    due: bool | None = None
    """Set where the adapter decides whether to check."""
    watched: bool = False
    """Set by the monitor as the step starts."""
    loss: torch.Tensor | float | None = None
    """What the real step returned as one, while the observers get `after_step`."""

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
