"""Keeps a replay's backward pass from harming an autograd graph that was made before the step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.base.errors import CannotReplay
from syncguard.base.process import is_replaying, own_work
from syncguard.replay.fence import Fence
from syncguard.state.snapshot import Snapshot

_UNSAVED_WEIGHTS = (
    "the step's backward pass runs on through an earlier graph, to weights that it never names",
    "Pass their module in watch=, so that their gradients are restored too.",
)


def spared(fence: Fence, snapshot: Snapshot) -> tuple[Any, str, Any]:
    """Return a patch of autograd's engine that retains a graph which the real step will need."""
    original = getattr(torch.autograd, torch_private.ENTERS_BACKWARD)

    @torch_private.passed_over
    def run(roots: Any, gradients: Any, retains: bool, *args: Any, **kwargs: Any) -> Any:
        retains = _enters_earlier_graph(roots, fence, snapshot) or retains
        return original(roots, gradients, retains, *args, **kwargs)

    return torch.autograd, torch_private.ENTERS_BACKWARD, run


@torch_private.never_compiled
def _enters_earlier_graph(roots: Iterable[Any], fence: Fence, snapshot: Snapshot) -> bool:
    """Return whether a replay's backward pass gets to an earlier graph.

    The replay is given up if that graph leads to a tensor whose gradient no rollback would restore.
    """
    if not (snapshot.earlier_nodes and is_replaying()):
        return False
    starts = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    earlier = _reached_from(_reached_from(starts) & snapshot.earlier_nodes)
    leaves = (node.variable for node in earlier if hasattr(node, "variable"))
    if not all(map(snapshot.graph.has_seen, leaves)):
        fence.refuse(CannotReplay(*_UNSAVED_WEIGHTS))
    return bool(earlier)


@own_work
def _reached_from(starts: Iterable[Any]) -> set[Any]:
    """Return the autograd nodes that a backward pass from some nodes would run."""
    pending, seen = list(starts), set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return seen
