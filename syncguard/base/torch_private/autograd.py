"""Reaches into autograd's engine and into activation checkpointing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

import torch
import torch.utils.checkpoint

from syncguard.base.patching import patched
from syncguard.base.torch_private.compiler import never_compiled
from syncguard.base.torch_private.tensors import tensors_in

ENTERS_BACKWARD = "_engine_run_backward"
"""Python hands a backward pass to autograd's engine in the function of this name."""
BACKWARD_CALLS = (ENTERS_BACKWARD, "_make_grads")
"""`backward()` makes its own CUDA calls inside the functions of these names."""
_CHECKPOINT: Any = torch.utils.checkpoint
RECOMPUTING_CODE = (
    _CHECKPOINT.CheckpointFunction.backward.__code__,
    _CHECKPOINT._recomputation_hook.__init__.__code__,
)
"""One of these runs whenever `checkpoint` recomputes, in its reentrant or its other form."""


def in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def running_node() -> tuple[str, int] | None:
    """Return the name and number of the autograd node that this thread is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node.name(), node._sequence_nr())


def next_node_number() -> int:
    """Return the sequence number that this thread's next autograd node will get."""
    return int(torch._C._autograd._get_sequence_nr())


@contextmanager
def checkpoints_hooked(
    new_region: Callable[[], Callable[[], AbstractContextManager[None]]],
    keep: Callable[[torch.Tensor], None],
) -> Iterator[None]:
    """Hook into the first pass and the recomputation of each call of `checkpoint`.

    Args:
        new_region: It is called once for each call, and returns what to enter around each pass.
        keep: It gets each tensor that a pass saves for backward. The reentrant form saves none in
            its first pass, so there it gets the outputs.
    """
    apply = _CHECKPOINT.CheckpointFunction.apply
    generator = _CHECKPOINT._checkpoint_without_reentrant_generator
    hooks = torch.autograd.graph.saved_tensors_hooks.__init__

    def reentrant(function: Any, *rest: Any) -> Any:
        passing = new_region()

        def hooked(*args: Any) -> Any:
            with passing():
                for output in tensors_in(outputs := function(*args)):
                    keep(output)
            return outputs

        return apply(hooked, *rest)

    def non_reentrant(function: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        passing = new_region()

        def recompute(*args: Any, **kwargs: Any) -> Any:
            with passing():
                return function(*args, **kwargs)

        with closing(generator(recompute, *args, **kwargs)) as phases:
            next(phases)
            with passing():
                yield
            next(phases, None)

    def keeping(self: Any, pack_hook: Any, unpack_hook: Any) -> None:
        def pack(tensor: torch.Tensor) -> Any:
            keep(tensor)
            return pack_hook(tensor)

        is_checkpoints = type(self).__module__ == _CHECKPOINT.__name__
        hooks(self, never_compiled(pack) if is_checkpoints else pack_hook, unpack_hook)

    with (
        patched(_CHECKPOINT.CheckpointFunction, "apply", staticmethod(reentrant)),
        patched(_CHECKPOINT, "_checkpoint_without_reentrant_generator", non_reentrant),
        patched(torch.autograd.graph.saved_tensors_hooks, "__init__", keeping),
    ):
        yield
