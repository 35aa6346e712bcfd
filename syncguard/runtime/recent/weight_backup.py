"""Keeps one copy of the weights on the host, for a retry to start from."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Hashable, Iterable

import torch

from syncguard.cuda import kernel_overrides
from syncguard.state import host_memory, memory
from syncguard.state.object_graph import ObjectGraph
from syncguard.state.stop_types import is_users_class

MAX_WEIGHT_BYTES = 4 << 30
_MAX_MODULES = 4


class WeightBackup:
    """A `WeightBackup` holds host copies of a step's GPU tensors, smallest first, up to a cap.

    It leaves out gradients and optimizer state. For a job on the CPU it copies parameters and
    buffers.
    """

    def __init__(self) -> None:
        self._copies: dict[Hashable, torch.Tensor] = {}
        self.device: torch.device | None = None
        self.taken_at: int | None = None
        self.is_of_cpu_weights = False
        """This is true if no weight is on a GPU. `device` is no guide, since any use of CUDA sets
        it."""
        self.own_modules: list[torch.nn.Module] = []
        """These are the first few modules of the user's own classes. Their counters and flags are
        saved with each step's record."""

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._copies.values())

    def refresh(self, graph: ObjectGraph, step_number: int) -> None:
        own = (module for module in graph.modules if is_users_class(type(module)))
        self.own_modules = list(itertools.islice(own, _MAX_MODULES))
        weights = [t for path, t in graph.tensors if t.is_cuda and _is_weight(path)]
        self.is_of_cpu_weights = not weights
        if self.is_of_cpu_weights:  # a job on the CPU can have a NaN too
            tables = ((*each.parameters(False), *each.buffers(False)) for each in graph.modules)
            weights = _on_the_cpu(each for table in tables for each in table)
        self.copy(weights, step_number)

    def copy(
        self, tensors: list[torch.Tensor], step_number: int, only_finite: bool = False
    ) -> None:
        """Copy tensors to the host, reusing the buffers of their earlier copies.

        New buffers each time would fragment the heap.
        """
        wanted, room = {}, MAX_WEIGHT_BYTES
        for tensor in sorted(filter(memory.is_dense, tensors), key=torch.numel):
            storage = memory.storage_of(tensor)
            if storage is not None and storage.nbytes() and (room := room - tensor.nbytes) >= 0:
                wanted[_key(tensor)] = tensor
        self._copies = {key: each for key, each in self._copies.items() if key in wanted}
        new_bytes = sum(wanted[key].nbytes for key in wanted.keys() - self._copies)
        if not host_memory.has_room(new_bytes):
            self._copies = {}
            return
        with memory.plain_torch(), kernel_overrides.bypassed():
            for key, tensor in wanted.items():
                if only_finite and not _is_finite(tensor.detach()):
                    continue
                if key not in self._copies:
                    self._copies[key] = _room_for(tensor.detach())
                self._copies[key].copy_(tensor.detach())
        self.taken_at = step_number

    def refill_finite(self, tensors: Iterable[torch.Tensor], step_number: int) -> None:
        """Copy these tensors again, less any that has stopped being finite. This waits for the GPU.

        The forward pass that makes a NaN may already have spoilt buffers, such as BatchNorm's.
        On the CPU, weights with no copy yet get one too, since the retry would otherwise see what
        the update makes of them. A lazy layer has such weights.
        """
        if self.is_of_cpu_weights and self.taken_at is not None:
            self.copy(_on_the_cpu(tensors), step_number, only_finite=True)
        else:
            self.refill_from(((tensor, tensor) for tensor in tensors), step_number)

    def refill_from(
        self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], step_number: int
    ) -> None:
        """Overwrite each tensor's host copy with the values that are paired with the tensor.

        A pair is skipped if its tensor has no copy, or its values hold a NaN or an infinity. If any
        copy is written, `taken_at` becomes `step_number`.
        """
        with memory.plain_torch(), kernel_overrides.bypassed():
            for tensor, values in pairs:
                if (copy := self.values_of(tensor)) is not None and _is_finite(values.detach()):
                    copy.copy_(values.detach())
                    self.taken_at = step_number

    def values_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        return self._copies.get(_key(tensor)) if memory.storage_of(tensor) is not None else None


def _on_the_cpu(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [each for each in tensors if each.is_cpu and not torch.nn.parameter.is_lazy(each)]


def _is_finite(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has no NaN and no infinity.

    It uses a reduction, which needs no mask as large as the tensor.
    """
    if not tensor.is_floating_point() or tensor.element_size() < 2 or not tensor.numel():
        return True
    return all(map(math.isfinite, torch.aminmax(tensor)))


def _room_for(tensor: torch.Tensor) -> torch.Tensor:
    """Return a zeroed host tensor like `tensor`, to copy it into.

    Zeroing touches its pages on many threads, where a copy from the GPU would use one thread.
    """
    room = torch.empty_like(tensor, device="cpu")
    room.untyped_storage().fill_(0)  # type: ignore[attr-defined]
    return room


def _is_weight(path: str) -> bool:
    return not (path.endswith(".grad") or re.match(r"batch\b", path) or ".state[" in path)


def _key(tensor: torch.Tensor) -> Hashable:
    """Return the key of a tensor's host copy: the tensor's id, address, shape and dtype.

    A weak reference would stop `Module.to` from swapping the tensor. A parameter on the CPU has no
    address in its key, so the key survives an update that replaces its `data`.
    """
    may_move = tensor.is_cpu and isinstance(tensor, torch.nn.Parameter)
    return id(tensor), None if may_move else tensor.data_ptr(), tensor.shape, tensor.dtype
