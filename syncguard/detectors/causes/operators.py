"""The dispatch mode that the experiments build on, which knows where each operator comes from."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Hashable, Mapping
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


class Place(NamedTuple):
    """An operator of the backward pass has the stack and the module of its forward pass."""

    stack: Stack
    module: int
    node: str = ""

    def site(self, role: str, operation: str, paths: Mapping[int, str]) -> Site:
        """`paths` has the path of each module, by its id."""
        operation = " in ".join(filter(None, (operation, self.node)))
        layer = layers.name_of(paths.get(self.module, ""))
        return stacks.site_of(role, self.stack, operation, layer=layer)


class Watching(torch_private.OperatorMode):
    """Names the launches of operators and zeroes new memory, so that neither hides a cause."""

    def __init__(self) -> None:
        super().__init__()
        self.recorder = TraceRecorder()
        self._forward: dict[int, Place] = {}
        self._stacks: dict[Hashable, Stack] = {}

    def observing(self, recorder: TraceRecorder) -> Watching:
        """Pass this method to a replay as its observer."""
        self.recorder = recorder
        return self

    def run(self, operator: Any, args: Arguments, kwargs: Keywords) -> Any:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return operator(*args, **kwargs)
        if (node := torch_private.next_node_number() - 1) not in self._forward:
            self._forward[node] = self.place()  # autograd has made this operator's node already
        self.recorder.operation = name = dispatch.name_of(operator)
        try:
            if name not in dispatch.ALLOCATIONS:
                return self.call(operator, args, kwargs)
            tensor = operator(*args, **kwargs)
            if is_plain(tensor):
                self.allocated(name, tensor)
            return tensor
        finally:
            self.recorder.operation = ""

    def call(self, operator: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Run any operator but an allocation."""
        raise NotImplementedError

    def allocated(self, name: str, tensor: torch.Tensor) -> None:
        memory.Span(tensor.untyped_storage(), *memory.extent(tensor), []).bytes().zero_()

    @own_work
    def place(self) -> Place:
        """Return where the running operator comes from."""
        if (key := stacks.fingerprint(sys._getframe())) not in self._stacks:
            self._stacks[key] = stacks.capture()
        stack, node = self._stacks[key], torch_private.running_node()
        hook = itertools.takewhile(lambda f: f.function != torch_private.ENTERS_BACKWARD, stack)
        if node is None or torch.is_grad_enabled() or any(stacks.is_users(f.file) for f in hook):
            return Place(stack, layers.running_module())
        return self._forward.get(node[1], Place(stack, 0))._replace(node=node[0])


def unnamed(launches: list[Launch]) -> list[Launch]:
    """Return the launches that no operator made, such as Triton's."""
    return [
        each for each in launches if not each.operation and each.work in (Work.KERNEL, Work.GRAPH)
    ]


def is_plain(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor has values, in a storage of its own."""
    return memory.is_dense(tensor) and tensor.numel() > 0 and memory.storage_of(tensor) is not None
