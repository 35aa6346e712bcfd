"""Provides the base dispatch mode of the experiments, which tracks where operators are called."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from syncguard.base import layers, stacks, torch_private
from syncguard.base.process import own_work
from syncguard.base.stacks import Stack
from syncguard.cuda import dispatch
from syncguard.findings import Site
from syncguard.replay.plan import Launch, Work
from syncguard.replay.recorder import TraceRecorder
from syncguard.state import memory

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_LISTS = (list, tuple)


class OperatorOrigin(NamedTuple):
    """An `OperatorOrigin` says where an operator was called from.

    An operator of the backward pass has the stack and the module of its forward pass.
    """

    stack: Stack
    module: int
    """This is the id of the module that was running, or 0."""
    node: str = ""
    """This is the name of the running autograd node, or "" outside the backward pass."""

    def site(self, role: str, operation: str, paths: Mapping[int, str]) -> Site:
        """Return the site for a finding, given the path of each module by its id."""
        operation = " in ".join(filter(None, (operation, self.node)))
        layer = layers.name_of(paths.get(self.module, ""))
        return stacks.site_of(role, self.stack, operation, layer=layer)


class ExperimentMode(torch_private.OperatorMode):
    """This dispatch mode labels each launch with its operator, and zeroes newly allocated memory.

    Leftover bytes in that memory could hide the cause that an experiment looks for.
    """

    def __init__(self) -> None:
        super().__init__()
        self.recorder = TraceRecorder()
        self._forward: dict[int, OperatorOrigin] = {}
        """This maps each autograd node's number to the origin of the forward call that made it."""
        self._stacks: dict[Hashable, Stack] = {}
        self._origin: OperatorOrigin | None = None
        """This is the running operator's origin, once it has been asked for."""

    def observing(self, recorder: TraceRecorder) -> ExperimentMode:
        """Return the mode, ready for one replay. This method is that replay's observer."""
        self.recorder = recorder
        return self

    @dispatch.past_the_fence
    def run(self, operator: Any, args: Arguments, kwargs: Keywords) -> Any:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return operator(*args, **kwargs)
        self._origin = None
        if (node := torch_private.next_node_number() - 1) not in self._forward:
            self._forward[node] = self.origin()  # autograd has made this operator's node already
        self.recorder.operation = name = dispatch.name_of(operator)
        try:
            if name not in dispatch.ALLOCATIONS:
                return self.call(operator, args, kwargs)
            tensor = operator(*args, **kwargs)
            if is_plain(tensor):
                self.allocated(name, tensor)
            return tensor
        finally:
            self.recorder.operation, self._origin = "", None

    def call(self, operator: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Run any operator but an allocation."""
        raise NotImplementedError

    def allocated(self, name: str, tensor: torch.Tensor) -> None:
        """Fill a tensor that an operator such as `empty` has just returned."""
        memory.Span(tensor.untyped_storage(), *memory.extent(tensor), []).bytes().zero_()

    def origin(self) -> OperatorOrigin:
        """Return the running operator's origin: its stack, its module and its autograd node."""
        self._origin = self._origin or self._find_origin()
        return self._origin

    @own_work
    def _find_origin(self) -> OperatorOrigin:
        if (key := stacks.fingerprint(sys._getframe())) not in self._stacks:
            self._stacks[key] = stacks.capture()
        stack, node = self._stacks[key], torch_private.running_node()
        hook = stacks.inside_backward(stack)
        if node is None or torch.is_grad_enabled() or any(stacks.is_users(f.file) for f in hook):
            return OperatorOrigin(stack, layers.running_module())
        name, number = node
        return self._forward.get(number, OperatorOrigin(stack, 0))._replace(node=name)


def flattened(values: Iterable[Any]) -> list[Any]:
    """Return an operator's arguments or results, with each list among them replaced by its items.

    Operators nest no deeper, and this takes a fraction of the time of a pytree.
    """
    return [item for value in values for item in (value if type(value) in _LISTS else (value,))]


def tensors_of(*values: Any) -> list[torch.Tensor]:
    """Return the tensors among an operator's arguments or results."""
    return [value for value in flattened(flattened(values)) if isinstance(value, torch.Tensor)]


def unnamed(launches: list[Launch]) -> list[Launch]:
    """Return the launches that no operator made, such as Triton's."""
    kinds = (Work.KERNEL, Work.GRAPH)
    return [launch for launch in launches if not launch.operation and launch.work in kinds]


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has values, in a storage of its own."""
    return memory.is_dense(tensor) and tensor.numel() > 0 and memory.storage_of(tensor) is not None
