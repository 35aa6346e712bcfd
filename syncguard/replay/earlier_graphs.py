"""Keeps a replay's backward pass from harming an autograd graph that was made before the step."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.base.errors import CannotReplay
from syncguard.base.process import is_replaying, own_work
from syncguard.replay.fence import Fence
from syncguard.state import memory
from syncguard.state.snapshot import Snapshot

_UNSAVED = (
    "the step's backward pass runs on through an earlier graph, to tensors that it never names",
    "Pass them or their module in watch=, so that their gradients are restored too.",
)
_CUSTOM_FUNCTION = (
    "the step's backward pass runs on through an earlier graph with compiled code or a custom "
    "autograd.Function",
    "Make that graph inside the step.",
)


def spared(fence: Fence, snapshot: Snapshot) -> tuple[Any, str, Any]:
    """Return a patch of `backward` that retains an earlier autograd graph for the real step."""
    original = getattr(torch.autograd, torch_private.ENTERS_BACKWARD)

    @torch_private.passed_over
    def run(roots: Any, gradients: Any, retains: bool, *args: Any, **kwargs: Any) -> Any:
        if snapshot.earlier_nodes:
            fills_all = kwargs.get("accumulate_grad", False) and not args[1]  # it has no `inputs`
            retains = _enters_earlier_graph(roots, fills_all, fence, snapshot) or retains
        return original(roots, gradients, retains, *args, **kwargs)

    return torch.autograd, torch_private.ENTERS_BACKWARD, run


@torch_private.never_compiled
def _enters_earlier_graph(
    roots: Iterable[Any], fills_all: bool, fence: Fence, snapshot: Snapshot
) -> bool:
    """Return whether a replay's backward pass runs into an autograd graph made before the step.

    The replay is given up if the pass could make a change there that no rollback would undo.
    `fills_all` says that the pass adds to the gradient of every leaf that it reaches.
    """
    if not is_replaying():
        return False
    starts = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    if not (earlier := _reached_from(_reached_from(starts) & snapshot.earlier_nodes)):
        return False
    if any(isinstance(node, torch.autograd.function.FunctionCtx) for node in earlier):
        fence.refuse(CannotReplay(*_CUSTOM_FUNCTION))
    leaves = [node.variable for node in earlier if fills_all and hasattr(node, "variable")]
    if not all(map(snapshot.graph.has_seen, (*leaves, *_retaining_gradients(earlier)))):
        fence.refuse(CannotReplay(*_UNSAVED))
    return True


@own_work
def _retaining_gradients(nodes: set[Any]) -> list[torch.Tensor]:
    """Return the tensors that have had `retain_grad()` and whose `grad_fn` is in `nodes`.

    A node does not refer to its outputs, so all live objects are searched.
    """
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
    return [each for each in tensors if each.retains_grad and memory.node_of(each) in nodes]


@own_work
def _reached_from(starts: Iterable[Any]) -> set[Any]:
    """Return the autograd nodes that a backward pass from some nodes would run."""
    pending, seen = list(starts), set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return seen
