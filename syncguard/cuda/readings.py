"""Reads numbers from the GPU with no sync: a kernel writes them to pinned memory, read later."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from syncguard.base import torch_private
from syncguard.cuda import streams

Receiver = Callable[[list[float]], object]
_UNWRITTEN = -1.2345678901234567e-300  # no float32 and no digest has this value
_CELLS = 1 << 15
_NUMBERS = 1 << 11
"""A `NumberReader` cycles through this many cells of pinned memory.

Half of them may await the GPU, which is as far as CUDA lets the host run ahead. The other half
gives their readers time.
"""


class _Cells(NamedTuple):
    """`_Cells` are one piece of pinned memory, as the host and as a GPU see it."""

    host: np.ndarray
    device: torch.Tensor


_spare: list[_Cells] = []
_abandoned: list[_Cells] = []
"""These are pinned buffers that a kernel may still write to, so they are never freed or reused."""


class Number:
    """A `Number` is a tensor's one value, which a GPU is going to write to a cell on the host."""

    __slots__ = ("_cells", "_index")

    def __init__(self, cells: np.ndarray, index: int) -> None:
        self._cells, self._index = cells, index

    def tolist(self) -> list[float]:
        return [self._cells.item(self._index)]


class NumberReader:
    """This object copies one number per step from a GPU with no sync, for `Readings` to share."""

    def __init__(self) -> None:
        self._cells: _Cells | None = None
        self._views: tuple[torch.Tensor, ...] = ()
        self._count = 0

    def read(self, value: torch.Tensor) -> Number | float | None:
        """Return a tensor's value, or a `Number` for one on a GPU, or None if it cannot be read."""
        if value.is_cpu:
            return cast(float, value.tolist())  # a profile would show `item`
        if not value.is_cuda or torch_private.is_profiling():
            return None
        if self._cells is None:
            self._cells = _cells_for(value.device)
            self._views = self._cells.device[:_NUMBERS].unbind()
        host, index = self._cells.host, self._count % _NUMBERS
        is_in_use = self._count >= _NUMBERS // 2 and host[index ^ _NUMBERS // 2] == _UNWRITTEN
        if is_in_use or value.get_device() != self._cells.device.get_device():
            return None
        self._count, host[index] = self._count + 1, _UNWRITTEN
        self._views[index].copy_(value)
        return Number(host, index)

    def close(self) -> None:
        if self._cells is not None:
            is_awaited = _UNWRITTEN in self._cells.host[: min(self._count, _NUMBERS)]
            (_abandoned if is_awaited else _spare).append(self._cells)
        self._cells, self._views, self._count = None, (), 0


class Readings:
    """This object reads tensors with no sync, and gives callbacks the values in request order."""

    def __init__(self) -> None:
        self._cells: _Cells | None = None
        self._next = self._taken = 0
        self._waiting: deque[tuple[Receiver, Any, int]] = deque()

    def request(self, values: torch.Tensor, receiver: Receiver) -> bool:
        """Ask for some values to be handed to a receiver later, and return whether they will be.

        A request for a GPU's values is dropped if there is no room for it, or if a profiler is
        running.
        """
        if values.is_cpu:
            self._waiting.append((receiver, values.reshape(-1).tolist(), 0))
            return True
        if not values.is_cuda or torch_private.is_profiling():
            return False
        host, device = self._cells = self._cells or _cells_for(values.device)
        count = values.numel()
        if values.device != device.device or 2 * (self._taken + count) > len(host):
            return False
        start = self._next if self._next + count <= len(host) else 0
        self._next, self._taken = start + count, self._taken + count
        host[start : self._next] = _UNWRITTEN
        device[start : self._next].copy_(values)
        self._waiting.append((receiver, host[start : self._next], count))
        return True

    def await_number(self, number: Number | float, receiver: Receiver) -> None:
        """Queue a `NumberReader`'s number, to be passed to `receiver` after earlier requests."""
        self._waiting.append((receiver, number if type(number) is Number else [number], 0))

    def then(self, action: Callable[[], object]) -> None:
        """Call `action` once all that has been requested so far is delivered."""
        self._waiting.append((lambda _: action(), [], 0))

    def deliver(self) -> None:
        """Call the receivers whose values have arrived."""
        while self._waiting:
            receiver, values, count = self._waiting[0]
            if type(values) is not list and _UNWRITTEN in (values := values.tolist()):
                return
            self._waiting.popleft()
            self._taken -= count
            receiver(values)

    def close(self) -> None:
        if self._cells is not None:
            (_abandoned if self._taken else _spare).append(self._cells)
        self._cells, self._next, self._taken = None, 0, 0
        self._waiting.clear()


def _cells_for(device: torch.device) -> _Cells:
    for index, cells in enumerate(_spare):
        if cells.device.device == device:
            return _spare.pop(index)
    with torch.cuda.device(device), torch.inference_mode(False):
        pinned = torch.zeros(_CELLS, dtype=torch.float64, device="cpu", pin_memory=True)
        on_device = streams.bytes_at(pinned.data_ptr(), pinned.nbytes).view(torch.float64)
    return _Cells(pinned.numpy(), on_device)
