"""Wraps torch's private API for autograd's engine and for activation checkpointing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

import torch
import torch.utils.checkpoint

from syncguard.base.patching import patched
from syncguard.base.torch_private.compiler import never_compiled, passed_over
from syncguard.base.torch_private.tensors import tensors_in

ENTERS_BACKWARD = "_engine_run_backward"
"""This is the name of the Python function that hands a backward pass to autograd's engine."""
BACKWARD_CALLS = (ENTERS_BACKWARD, "_make_grads")
"""These are the names of the functions inside which `backward()` makes its own CUDA calls."""
_CHECKPOINT: Any = torch.utils.checkpoint
RECOMPUTING_CODE = (
    _CHECKPOINT.CheckpointFunction.backward.__code__,
    _CHECKPOINT._recomputation_hook.__init__.__code__,
)
"""These are code objects, one of which runs whenever `checkpoint` recomputes, reentrant or not."""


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


class AfterBackward:
    """This object calls its listeners as each outermost `backward()` returns, on that thread.

    A hook would run on autograd's thread, where Python finds every cache cold. The engine is
    wrapped only while there is a listener.
    """

    def __init__(self) -> None:
        self._listeners: list[Callable[[], object]] = []
        self._autograd: Any = torch.autograd

    def add(self, listener: Callable[[], object]) -> None:
        """Add a listener, which must be `never_compiled`."""
        if not self._listeners:
            self._original = self._autograd._engine_run_backward
            self._autograd._engine_run_backward = self._run
        self._listeners.append(listener)

    def remove(self, listener: Callable[[], object]) -> None:
        self._listeners.remove(listener)
        if not self._listeners:
            self._autograd._engine_run_backward = self._original

    @passed_over
    def _run(self, *args: Any, **kwargs: Any) -> Any:
        result = self._original(*args, **kwargs)
        # This does not call `in_backward`, since torch.compile would trace that function.
        if kwargs.get("accumulate_grad") and torch._C._current_graph_task_id() == -1:
            for listener in self._listeners[:]:
                listener()
        return result


after_backward = AfterBackward()


@contextmanager
def checkpoints_hooked(
    new_region: Callable[[], Callable[[], AbstractContextManager[None]]],
    keep: Callable[[torch.Tensor], Callable[[], object]],
) -> Iterator[None]:
    """Hook into the first pass and the recomputation of each call of `checkpoint`.

    Args:
        new_region: It is called once for each `checkpoint` call. It returns a function that makes
            the context manager to enter around each pass.
        keep: It gets each tensor that a pass saves for backward. The reentrant form saves none in
            its first pass, so there it gets the outputs. It returns a callback, which runs if the
            backward pass uses that tensor.
    """
    apply = _CHECKPOINT.CheckpointFunction.apply
    generator = _CHECKPOINT._checkpoint_without_reentrant_generator
    hooks = torch.autograd.graph.saved_tensors_hooks.__init__

    def reentrant(function: Any, *rest: Any) -> Any:
        passing = new_region()

        def hooked(*args: Any) -> Any:
            with passing():
                for output in tensors_in(outputs := function(*args)):
                    note_use = keep(output)
                    if output.requires_grad:
                        note_use()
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
            return keep(tensor), pack_hook(tensor)

        def unpack(packed: Any) -> Any:
            packed[0]()
            return unpack_hook(packed[1])

        if type(self).__module__ == _CHECKPOINT.__name__:
            hooks(self, never_compiled(pack), passed_over(unpack))
        else:
            hooks(self, pack_hook, unpack_hook)

    with (
        patched(_CHECKPOINT.CheckpointFunction, "apply", staticmethod(reentrant)),
        patched(_CHECKPOINT, "_checkpoint_without_reentrant_generator", non_reentrant),
        patched(torch.autograd.graph.saved_tensors_hooks, "__init__", keeping),
    ):
        yield
