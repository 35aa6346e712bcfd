"""Host copies of what a failed step needs, taken beforehand: afterwards the GPU cannot be read."""

from __future__ import annotations

import copy
import dataclasses
import random
from collections import UserDict, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from syncguard.device import overrides
from syncguard.state import memory
from syncguard.steps import Step

MOST_BATCH_BYTES = 1 << 30
_CLONED_BYTES = 1 << 16  # a loader may refill a host buffer, and labels and tokens are cheap
_IN_STREAM_BYTES = 2 << 20
_SIDE_COPY_BYTES_PER_S = 4e9
_DEEPEST = 8
_WATCHED_STEPS = 32
_SIMPLE = frozenset((int, float, bool, str, type(None)))


@dataclass(slots=True)
class OnDevice:
    """Stands for a GPU tensor of the batch."""

    shape: torch.Size
    dtype: torch.dtype
    buffer: torch.Tensor | None
    """None if a copy would have cost too much."""

    def values(self) -> torch.Tensor:
        if self.buffer is None:
            return torch.zeros(self.shape, dtype=self.dtype)
        return _typed(self.buffer, self.shape, self.dtype).clone()


@dataclass(slots=True)
class Kept:
    batch: Any = None
    size: int = 0
    """Bytes of host memory that it keeps alive."""
    copies: list[OnDevice] = field(default_factory=list)


@dataclass(slots=True)
class Record:
    serial: int
    step: Step
    kept: Kept | None
    generators: tuple[Any, ...]
    attributes: list[tuple[object, dict[str, Any]]]
    """The plain attributes of the user's modules, such as counters."""


class History:
    """The steps that the GPU may not have finished."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generator = torch.cuda.default_generators[device.index]
        self._records: deque[Record] = deque()
        self._spare: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._views: dict[Hashable, torch.Tensor] = {}
        self._side: torch.cuda.Stream | None = None
        self._names: list[tuple[Any, list[str]]] = []
        self._held = self._pinned = 0
        self._large_allowance = 0.0
        self._in_stream = self._draws_in_torch = self._draws_in_python = False

    def keep(self, batch: Any, step_seconds: float, in_stream: bool) -> Kept | None:
        """`in_stream`: a second stream would hide from a probe that memory is reused too soon."""
        if self._held > MOST_BATCH_BYTES:
            return None  # the GPU is far behind, and it fails at the oldest batch first
        self._large_allowance, self._in_stream = _SIDE_COPY_BYTES_PER_S * step_seconds, in_stream
        kept = Kept()
        kept.batch = self._copy(batch, kept, _DEEPEST)
        return kept

    def add(self, serial: int, step: Step, kept: Kept | None, modules: list[Any]) -> None:
        watching = serial <= _WATCHED_STEPS
        generators = (
            self._generator.initial_seed(),
            self._generator.get_offset(),
            torch.default_generator.get_state() if watching or self._draws_in_torch else None,
            random.getstate() if watching or self._draws_in_python else None,
        )
        if watching or serial % _WATCHED_STEPS == 0:
            self._names = [(each, names) for each in modules if (names := _plain_attributes(each))]
        attributes = [
            (module, {name: module.__dict__.get(name) for name in names})
            for module, names in self._names
        ]
        self._held += kept.size if kept else 0
        self._records.append(Record(serial, step, kept, generators, attributes))

    def finish_step(self) -> None:
        """The host's generators are slow to read, so they are kept only for steps that use them."""
        record = self._records[-1]
        if record.serial <= _WATCHED_STEPS:
            in_torch, in_python = record.generators[2:]
            self._draws_in_torch |= not torch.equal(in_torch, torch.default_generator.get_state())
            self._draws_in_python |= in_python != random.getstate()

    def forget(self, before: int) -> None:
        while self._records and self._records[0].serial < before:
            if kept := self._records.popleft().kept:
                self._held -= kept.size
                for each in kept.copies:
                    if each.buffer is not None:
                        self._spare[len(each.buffer)].append(each.buffer)

    def find(self, serial: int) -> Record | None:
        return next((record for record in self._records if record.serial == serial), None)

    def _copy(self, value: Any, kept: Kept, depth: int) -> Any:
        """Containers are copied, because steps and frameworks replace their entries."""
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self._copy_tensor(value, kept)
        if kind in _SIMPLE or not depth:
            return value
        if kind is tuple or kind is list:
            if value and type(value[0]) in _SIMPLE and len(value) > 64:
                return value
            return kind([self._copy(each, kept, depth - 1) for each in value])
        if isinstance(value, tuple) and hasattr(kind, "_make"):
            return kind._make(self._copy(each, kept, depth - 1) for each in value)
        if isinstance(value, dict):
            twin = {} if kind is dict else copy.copy(value)
            for key, each in value.items():
                twin[key] = self._copy(each, kept, depth - 1)
            return twin
        if isinstance(value, np.ndarray):
            kept.size += value.nbytes
            return value
        return self._copy_object(value, kept, depth)

    def _copy_object(self, value: Any, kept: Kept, depth: int) -> Any:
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
            object.__setattr__(twin, name, self._copy(getattr(value, name), kept, depth - 1))
        return twin

    def _copy_tensor(self, tensor: torch.Tensor, kept: Kept) -> Any:
        if type(tensor) is torch.nn.Parameter or not memory.is_dense(tensor):
            return tensor
        size, tensor = tensor.nbytes, tensor.detach() if tensor.requires_grad else tensor
        if not tensor.is_cuda:
            kept.size += size
            return tensor.clone() if size <= _CLONED_BYTES else tensor
        stand_in = OnDevice(tensor.shape, tensor.dtype, None)
        kept.copies.append(stand_in)
        small = size <= _IN_STREAM_BYTES
        self._large_allowance -= 0 if small else size
        if size and (small or self._large_allowance >= 0):
            stand_in.buffer = self._buffer(size)
        if stand_in.buffer is not None:
            with overrides.bypassed():
                self._download(tensor, self._view(stand_in), small or self._in_stream)
        return stand_in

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
        if self._pinned + size > MOST_BATCH_BYTES:
            return None
        self._pinned += size
        with memory.plain_torch():
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def _view(self, stand_in: OnDevice) -> torch.Tensor:
        assert stand_in.buffer is not None
        key = (id(stand_in.buffer), stand_in.shape, stand_in.dtype)
        if (view := self._views.get(key)) is None:
            if len(self._views) > 1024:
                self._views.clear()
            view = self._views[key] = _typed(stand_in.buffer, stand_in.shape, stand_in.dtype)
        return view


def _plain_attributes(module: object) -> list[str]:
    """Counters and flags. Whether it is training does not change within a loop."""
    numbers = (name for name, value in vars(module).items() if type(value) in (int, float, bool))
    return [name for name in numbers if name != "training"]


def _typed(buffer: torch.Tensor, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return buffer[: shape.numel() * dtype.itemsize].view(dtype).view(shape)
