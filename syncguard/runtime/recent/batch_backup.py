"""Keeps host copies of batches, readable after a GPU crash, while their steps may yet fail."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections import UserDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from syncguard.base import torch_private
from syncguard.cuda import kernel_overrides
from syncguard.runtime.recent import shared_tensors
from syncguard.runtime.recent.background_copy import BackgroundCopy
from syncguard.state import memory
from syncguard.state.batch import has_finalizer, same_bits
from syncguard.state.stop_types import namespace_of, slot_values

MAX_BATCH_BYTES = 1 << 30
_CLONED_BYTES = 1 << 16  # a loader may refill a host buffer, and labels and tokens are cheap
_CLONED_SHARED_BYTES = 1 << 20  # below this, starting a thread costs as much
_IN_STREAM_BYTES = 2 << 20
_SIDE_COPY_BYTES_PER_S = 4e9
"""Large tensors are copied at no more than this many bytes for each second of a step, which leaves
most of PCIe to the job's uploads."""
_DEEPEST = 8
_SHORT_STEP_S, _TRIALS = 0.01, 16
_SIMPLE = frozenset((int, float, bool, str, type(None)))


@dataclass(slots=True)
class TensorCopy:
    """A `TensorCopy` stands for a tensor of a batch that is on the GPU, or large and shared."""

    shape: torch.Size
    dtype: torch.dtype
    buffer: torch.Tensor | None = None
    """This holds the tensor's bytes, or is None if a copy would have cost too much."""
    is_cuda: bool = True
    strides: tuple[int, ...] = ()
    filling: BackgroundCopy | None = None

    def values(self) -> torch.Tensor | None:
        if self.buffer is None or (self.filling is not None and not self.filling.wait()):
            return None
        values = _typed(self.buffer, self.shape, self.dtype)
        return (values.as_strided(self.shape, self.strides) if self.strides else values).clone()


@dataclass(slots=True)
class BatchBackup:
    """A `BatchBackup` is a batch as the guard keeps it, which can be read with no GPU."""

    batch: Any = None
    size: int = 0
    """The backup keeps this many bytes of host memory alive."""
    copies: list[TensorCopy] = field(default_factory=list)
    had_shared_memory: bool = False
    trial: _Trial | None = None
    borrowed: tuple[tuple[torch.Tensor, int | None], ...] = ()
    """These are the host tensors that were too large to copy, each with its version counter at the
    time of the backup."""

    @property
    def was_overwritten(self) -> bool:
        """Return whether the step or the loader has since written to a tensor with no copy."""
        return any(torch_private.version(tensor) != version for tensor, version in self.borrowed)


@dataclass(slots=True)
class _Trial:
    """A trial holds an original batch, to compare with its copy once the step is over.

    A batch that has not changed did not need copying.
    """

    source: Hashable
    original: Any
    leaves: list[Any]

    def is_intact(self, copied: Any) -> bool:
        now, twins = torch_private.leaves_of(self.original), torch_private.leaves_of(copied)
        return len(self.leaves) == len(now) == len(twins) and all(
            old is new and (new is twin or (isinstance(new, torch.Tensor) and same_bits(new, twin)))
            for old, new, twin in zip(self.leaves, now, twins, strict=True)
        )


class BatchBackups:
    """`BatchBackups` copies batches to the host within a cap on memory, and reuses its buffers.

    A loader's workers hand over tensors in shared memory, each with a file descriptor. A job may
    have little of either to spare, so no such tensor is kept beyond its own step.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spare: dict[tuple[int, bool], list[torch.Tensor]] = defaultdict(list)
        """These free buffers are listed by their size, and by whether they are pinned."""
        self._filling: list[BackgroundCopy] = []
        self._finder = shared_tensors.Finder()
        self._views: dict[Hashable, torch.Tensor] = {}
        self._side: torch.cuda.Stream | None = None
        self._sizes: dict[Hashable, int] = {}
        self.held = self._buffered = 0
        self._large_allowance = 0.0
        self._in_stream = self._is_timed = False
        self._trials_left: dict[Hashable, float] = defaultdict(lambda: _TRIALS)
        """This counts, for each source, how many more batches must prove unchanged by their steps
        before copying stops. Copying takes much of a short step's time."""

    def keep(
        self, batch: Any, source: Hashable, step_seconds: float, in_stream: bool
    ) -> BatchBackup | None:
        """Return a backup of a batch, or None if it cannot be kept.

        With `in_stream`, large tensors are copied on the step's own stream, since a check is about
        to wait for them anyway.
        """
        while self._filling:  # the job is done with its last batch, and so the guard must be
            self._filling.pop().give_up()
        if self.held > MAX_BATCH_BYTES:
            return None  # the GPU is far behind, and it fails at the oldest batch first
        trials = self._trials_left[source] if step_seconds < _SHORT_STEP_S else math.inf
        if trials <= 0:
            return BatchBackup(batch, self._sizes[source])
        self._large_allowance = _SIDE_COPY_BYTES_PER_S * step_seconds
        self._in_stream, self._is_timed = in_stream, step_seconds > 0
        backup = BatchBackup()
        try:
            backup.batch = self._copy(batch, backup, _DEEPEST)
        except Exception:  # a batch's own class may refuse any part of a copy
            self._recycle(backup)
            return None
        self._sizes[source] = backup.size
        if backup.copies or backup.had_shared_memory:
            self._trials_left[source] = math.inf
        elif trials < math.inf:
            backup.trial = _Trial(source, batch, torch_private.leaves_of(batch))
        return backup

    def hold(self, backup: BatchBackup) -> None:
        self.held += backup.size

    def release(self, backup: BatchBackup) -> None:
        """Stop counting a backup's memory and reuse its buffers, once the GPU has run its step."""
        self.held -= backup.size
        self._recycle(backup)
        if (trial := backup.trial) is not None:
            is_intact = trial.is_intact(backup.batch) and not backup.was_overwritten
            self._trials_left[trial.source] += -1 if is_intact else math.inf

    def _recycle(self, backup: BatchBackup) -> None:
        for each in backup.copies:
            if each.filling is not None:
                each.filling.give_up()
                each.filling.wait()
            if each.buffer is not None:
                self._spare[len(each.buffer), each.is_cuda].append(each.buffer)

    def _copy(self, value: Any, backup: BatchBackup, depth: int) -> Any:
        """Return a copy of a part of a batch.

        Containers are copied too, because steps and frameworks replace their entries.
        """
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self._copy_tensor(value, backup)
        if kind in _SIMPLE or not depth:
            return value
        if kind is tuple or kind is list:
            if value and type(value[0]) in _SIMPLE and value[0] is not None and len(value) > 64:
                return value
            return kind([self._copy(each, backup, depth - 1) for each in value])
        if has_finalizer(value):
            if self._finder.holds_one(value):
                raise TypeError("the object can be neither copied nor kept")
            return value
        if isinstance(value, tuple) and hasattr(kind, "_make"):
            return kind._make(self._copy(each, backup, depth - 1) for each in value)
        if isinstance(value, dict):
            twin = {} if kind is dict else copy.copy(value)
            if kind is not dict and namespace_of(value) is value:
                twin.__dict__ = twin  # its items are its attributes too
            for key, each in value.items():
                twin[key] = self._copy(each, backup, depth - 1)
            return twin
        if isinstance(value, np.ndarray):
            backup.size += 0 if isinstance(value, np.memmap) else value.nbytes
            is_shared = shared_tensors.is_shared(value)
            backup.had_shared_memory |= is_shared
            return value.copy() if is_shared else value
        return self._copy_object(value, backup, depth)

    def _copy_object(self, value: Any, backup: BatchBackup, depth: int) -> Any:
        """Copy a dataclass, a `UserDict`, an object with `to`, or one that holds shared memory.

        Any other object, and any module or class, is returned as it is.
        """
        kind, has_attributes = type(value), bool(namespace_of(value))
        if isinstance(value, torch.nn.Module | type):
            return value
        is_known = dataclasses.is_dataclass(value) or isinstance(value, UserDict)
        if is_known or (has_attributes and hasattr(kind, "to")):
            return self._copy_attributes(value, backup, depth)
        if not self._finder.holds_one(value):
            return value
        backup.had_shared_memory = True
        if has_attributes and not isinstance(value, list | tuple):
            return self._copy_attributes(value, backup, depth)
        return copy.deepcopy(value)

    def _copy_attributes(self, value: Any, backup: BatchBackup, depth: int) -> Any:
        """Copy an object and its attributes, bypassing its class's properties and `__setattr__`."""
        twin = _shallow_copy(value)
        if twin is value or (attributes := namespace_of(twin)) is namespace_of(value):
            return value
        attributes |= {key: self._copy(each, backup, depth - 1) for key, each in attributes.items()}
        for name, each in slot_values(value).items():
            object.__setattr__(twin, name, self._copy(each, backup, depth - 1))
        return twin

    def _copy_tensor(self, tensor: torch.Tensor, backup: BatchBackup) -> Any:
        if type(tensor) is torch.nn.Parameter:
            return tensor
        if not memory.is_dense(tensor):
            is_shared = shared_tensors.is_shared(tensor)
            backup.had_shared_memory |= is_shared
            return tensor.detach().clone() if is_shared else tensor
        size = tensor.nbytes
        tensor = tensor.detach() if tensor.requires_grad else tensor
        if not tensor.is_cuda:
            backup.size += size
            if tensor.is_cpu and shared_tensors.is_in_shared_storage(tensor):
                return self._copy_shared(tensor, backup)
            if size <= _CLONED_BYTES:
                return tensor.clone()
            backup.borrowed += ((tensor, torch_private.version(tensor)),)
            return tensor
        saved = TensorCopy(tensor.shape, tensor.dtype)
        backup.copies.append(saved)
        small = size <= _IN_STREAM_BYTES
        self._large_allowance -= 0 if small else size
        if size and (small or self._large_allowance >= 0):
            saved.buffer = self._buffer(size, pinned=True)
        if saved.buffer is not None:
            with kernel_overrides.bypassed():
                self._download(tensor, self._view(saved), small or self._in_stream)
        return saved

    def _copy_shared(self, tensor: torch.Tensor, backup: BatchBackup) -> Any:
        backup.had_shared_memory, size = True, tensor.nbytes
        if size <= _CLONED_SHARED_BYTES:
            return tensor.clone()
        saved = TensorCopy(tensor.shape, tensor.dtype, is_cuda=False)
        backup.copies.append(saved)
        self._large_allowance -= size
        if memory.fills_extent(tensor) and (self._large_allowance >= 0 or not self._is_timed):
            saved.buffer, saved.strides = self._buffer(size, pinned=False), tensor.stride()
        if saved.buffer is not None:
            saved.filling = BackgroundCopy(tensor, saved.buffer)
            self._filling.append(saved.filling)
        return saved

    def _download(self, tensor: torch.Tensor, target: torch.Tensor, in_stream: bool) -> None:
        if in_stream:
            target.copy_(tensor, non_blocking=True)
            return
        self._side = self._side or torch.cuda.Stream(self._device, priority=-1)
        self._side.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._side):
            target.copy_(tensor, non_blocking=True)
        tensor.record_stream(self._side)

    def _buffer(self, size: int, pinned: bool) -> torch.Tensor | None:
        size = max(512, 1 << (size - 1).bit_length())
        if spare := self._spare[size, pinned]:
            return spare.pop()
        if self._buffered + size > MAX_BATCH_BYTES:
            return None
        self._buffered += size
        with memory.plain_torch():
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def _view(self, saved: TensorCopy) -> torch.Tensor:
        assert saved.buffer is not None
        key = (id(saved.buffer), saved.shape, saved.dtype)
        if (view := self._views.get(key)) is None:
            if len(self._views) > 1024:
                self._views.clear()
            view = self._views[key] = _typed(saved.buffer, saved.shape, saved.dtype)
        return view


def _shallow_copy(value: Any) -> Any:
    """Return a shallow copy. `copy.copy` would call a class's `__getattr__` on an empty object."""
    kind = type(value)
    if hasattr(kind, "__copy__") or not hasattr(kind, "__getattr__"):
        return copy.copy(value)
    twin = object.__new__(kind)
    namespace_of(twin).update(namespace_of(value))
    return twin


def _typed(buffer: torch.Tensor, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return buffer[: shape.numel() * dtype.itemsize].view(dtype).view(shape)
