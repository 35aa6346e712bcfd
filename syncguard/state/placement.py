"""Decides which of a snapshot's copies lie on the GPU, and which on the host.

The snapshot keeps alive the tensors that a replay replaces, and the replays' batch is a copy
already. Either would be on the GPU twice if its saved values were there too, so those go to the
host unless they are a small part of the snapshot.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch

from syncguard.base import torch_private
from syncguard.state import host_memory, memory
from syncguard.state.memory import Span
from syncguard.state.object_graph import ObjectGraph

_MIN_MOVED_BYTES = 1 << 20  # a transfer for each scalar costs more than it saves
_KEPT_SHARE = 0.25  # a trip to the host can take longer than a replay, so it must save much
_MAX_MOVED_BYTES = 4 << 30  # more would stall a check for many seconds
_HEADROOM = 8  # sparing the GPU is optional, so it gets only a part of the host's room


@dataclass
class Places:
    """`Places` says where the copies of one layer of a snapshot go."""

    on_host: set[int] = field(default_factory=set)
    """These are the ids of the GPU storages whose copies go to the host."""
    undecided: set[int] = field(default_factory=set)
    """These are the ids of the storages whose copies start on the host, and move to the GPU unless
    a replay replaces the storage."""
    device_bytes: int = 0
    """This is the size in bytes of the copies on the GPU, plus the originals that may take their
    place."""


class Placer:
    """A `Placer` decides whether the copies in one loop's snapshots go to the GPU or the host.

    If it sees a storage at two checks, it assumes that steps do not replace that storage.
    """

    def __init__(self) -> None:
        self.gpu_is_full = False
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def place(
        self, graph: ObjectGraph, spans: dict[int, Span], batch: Collection[int], host_bytes: int
    ) -> Places | None:
        """Return where the copies of some spans go, or None if there is room nowhere.

        Args:
            graph: The graph that the spans come from.
            spans: The spans, by the id of their storage.
            batch: The ids of the storages of the replays' batch.
            host_bytes: The bytes of host memory that are needed besides the spans' copies.
        """
        on_gpu = {key: span for key, span in spans.items() if span.storage.device.type == "cuda"}
        size = sum(span.size for span in on_gpu.values())
        host_bytes += sum(span.size for span in spans.values()) - size
        device = next((span.storage.device for span in on_gpu.values()), None)
        if device is None or self.gpu_is_full or not memory.device_has_room(device, size):
            return Places(set(on_gpu)) if host_memory.has_room(host_bytes + size) else None
        sizes = self._perhaps_doubled(graph, on_gpu)
        moved = worth_moving(sizes, size)
        if host_memory.has_room(host_bytes + _HEADROOM * sum(sizes[key] for key in moved)):
            return Places(moved, moved - set(batch), size)
        return Places(device_bytes=size) if host_memory.has_room(host_bytes) else None

    def _perhaps_doubled(self, graph: ObjectGraph, spans: dict[int, Span]) -> dict[int, int]:
        """Return the bytes of each storage that is new since the last check, by its id.

        Parameters, gradients and optimizer state are left out.
        """
        trained = {id(part) for each in _trained(graph) for part in torch_private.parts_of(each)}
        rest = {
            key: span for key, span in spans.items() if trained.isdisjoint(map(id, span.tensors))
        }
        new = {key: span.size for key, span in rest.items() if span.storage not in self._seen}
        self._seen.update(span.storage for span in rest.values())
        return new


def _trained(graph: ObjectGraph) -> Iterator[torch.Tensor]:
    """Yield the parameters, gradients and optimizer state: too much to move at every replay."""
    for _, tensor in graph.tensors:
        if memory.is_leaf(tensor) and (
            tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
        ):
            yield tensor
            if tensor.grad is not None:
                yield tensor.grad
    for optimizer in graph.optimizers:
        yield from torch_private.tensors_in(vars(optimizer).get("state"))


def worth_moving(sizes: dict[int, int], snapshot_bytes: int) -> set[int]:
    """Return the ids of the storages whose copies are worth keeping on the host.

    There are none if the storages are a small part of the snapshot. Otherwise they are those whose
    running total, from the smallest up, lies between `_MIN_MOVED_BYTES` and `_MAX_MOVED_BYTES`.
    """
    if sum(sizes.values()) <= _KEPT_SHARE * snapshot_bytes:
        return set()
    keys = sorted(sizes, key=sizes.__getitem__)
    totals = zip(keys, itertools.accumulate(sizes[key] for key in keys), strict=True)
    return {key for key, total in totals if _MIN_MOVED_BYTES < total <= _MAX_MOVED_BYTES}
