"""Keeps each batch where it can be read after a crash, for as long as its step may yet fail."""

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
from syncguard.state import memory
from syncguard.state.batch import same_bits

MAX_BATCH_BYTES = 1 << 30
_CLONED_BYTES = 1 << 16  # a loader may refill a host buffer, and labels and tokens are cheap
_IN_STREAM_BYTES = 2 << 20
_SIDE_COPY_BYTES_PER_S = 4e9
_DEEPEST = 8
_SHORT_STEP_S, _TRIALS = 0.01, 16
_SIMPLE = frozenset((int, float, bool, str, type(None)))


@dataclass(slots=True)
class OnDevice:
    """The host copy of a GPU tensor of the batch."""

    shape: torch.Size
    dtype: torch.dtype
    buffer: torch.Tensor | None
    """None if a copy would have cost too much."""

    def values(self) -> torch.Tensor:
        if self.buffer is None:
            return torch.zeros(self.shape, dtype=self.dtype)
        return _typed(self.buffer, self.shape, self.dtype).clone()


@dataclass(slots=True)
class BatchBackup:
    batch: Any = None
    size: int = 0
    """Bytes of host memory that it keeps alive."""
    copies: list[OnDevice] = field(default_factory=list)
    trial: _Trial | None = None


@dataclass(slots=True)
class _Trial:
    """Shows, once the step is over, whether a batch needed copying."""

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
    """Copies batches to the host within a memory cap, and reuses its pinned buffers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spare: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._views: dict[Hashable, torch.Tensor] = {}
        self._side: torch.cuda.Stream | None = None
        self._sizes: dict[Hashable, int] = {}
        self.held = self._pinned = 0
        self._large_allowance = 0.0
        self._in_stream = False
        self._trials_left: dict[Hashable, float] = defaultdict(lambda: _TRIALS)
        """Copying is much of a short step, so it ends once this many batches did not need it."""

    def keep(
        self, batch: Any, source: Hashable, step_seconds: float, in_stream: bool
    ) -> BatchBackup | None:
        """`in_stream`: the step is about to be checked, which waits for the copy anyway."""
        if self.held > MAX_BATCH_BYTES:
            return None  # the GPU is far behind, and it fails at the oldest batch first
        trials = self._trials_left[source] if step_seconds < _SHORT_STEP_S else math.inf
        if trials <= 0:
            return BatchBackup(batch, self._sizes[source])
        self._large_allowance = _SIDE_COPY_BYTES_PER_S * step_seconds
        self._in_stream = in_stream
        backup = BatchBackup()
        backup.batch = self._copy(batch, backup, _DEEPEST)
        self._sizes[source] = backup.size
        if backup.copies:
            self._trials_left[source] = math.inf
        elif trials < math.inf:
            backup.trial = _Trial(source, batch, torch_private.leaves_of(batch))
        return backup

    def hold(self, backup: BatchBackup) -> None:
        self.held += backup.size

    def release(self, backup: BatchBackup) -> None:
        """The GPU has got through its step."""
        self.held -= backup.size
        for each in backup.copies:
            if each.buffer is not None:
                self._spare[len(each.buffer)].append(each.buffer)
        if (trial := backup.trial) is not None:
            self._trials_left[trial.source] += -1 if trial.is_intact(backup.batch) else math.inf

    def _copy(self, value: Any, backup: BatchBackup, depth: int) -> Any:
        """Containers are copied, because steps and frameworks replace their entries."""
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self._copy_tensor(value, backup)
        if kind in _SIMPLE or not depth:
            return value
        if kind is tuple or kind is list:
            if value and type(value[0]) in _SIMPLE and len(value) > 64:
                return value
            return kind([self._copy(each, backup, depth - 1) for each in value])
        if isinstance(value, tuple) and hasattr(kind, "_make"):
            return kind._make(self._copy(each, backup, depth - 1) for each in value)
        if isinstance(value, dict):
            twin = {} if kind is dict else copy.copy(value)
            for key, each in value.items():
                twin[key] = self._copy(each, backup, depth - 1)
            return twin
        if isinstance(value, np.ndarray):
            backup.size += value.nbytes
            return value
        return self._copy_object(value, backup, depth)

    def _copy_object(self, value: Any, backup: BatchBackup, depth: int) -> Any:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = [each.name for each in dataclasses.fields(value) if hasattr(value, each.name)]
        elif isinstance(value, torch.nn.Module | type) or not hasattr(value, "__dict__"):
            return value
        elif isinstance(value, UserDict) or hasattr(type(value), "to"):
            names = list(vars(value))
        else:
            return value
        twin = copy.copy(value)
        for name in names:
            object.__setattr__(twin, name, self._copy(getattr(value, name), backup, depth - 1))
        return twin

    def _copy_tensor(self, tensor: torch.Tensor, backup: BatchBackup) -> Any:
        if type(tensor) is torch.nn.Parameter or not memory.is_dense(tensor):
            return tensor
        size = tensor.nbytes
        tensor = tensor.detach() if tensor.requires_grad else tensor
        if not tensor.is_cuda:
            backup.size += size
            return tensor.clone() if size <= _CLONED_BYTES else tensor
        saved = OnDevice(tensor.shape, tensor.dtype, None)
        backup.copies.append(saved)
        small = size <= _IN_STREAM_BYTES
        self._large_allowance -= 0 if small else size
        if size and (small or self._large_allowance >= 0):
            saved.buffer = self._buffer(size)
        if saved.buffer is not None:
            with kernel_overrides.bypassed():
                self._download(tensor, self._view(saved), small or self._in_stream)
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

    def _buffer(self, size: int) -> torch.Tensor | None:
        size = max(512, 1 << (size - 1).bit_length())
        if self._spare[size]:
            return self._spare[size].pop()
        if self._pinned + size > MAX_BATCH_BYTES:
            return None
        self._pinned += size
        with memory.plain_torch():
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def _view(self, saved: OnDevice) -> torch.Tensor:
        assert saved.buffer is not None
        key = (id(saved.buffer), saved.shape, saved.dtype)
        if (view := self._views.get(key)) is None:
            if len(self._views) > 1024:
                self._views.clear()
            view = self._views[key] = _typed(saved.buffer, saved.shape, saved.dtype)
        return view


def _typed(buffer: torch.Tensor, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return buffer[: shape.numel() * dtype.itemsize].view(dtype).view(shape)
