"""Gets numbers from the GPU with no sync: a kernel writes them to host memory, in its own time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from syncguard.base import torch_private
from syncguard.cuda import streams

Receiver = Callable[[list[float]], object]
_UNWRITTEN = -1.2345678901234567e-300  # no float32 and no digest has this value
_CELLS = 1 << 15


class _Cells(NamedTuple):
    """`_Cells` are one piece of pinned memory, as the host and as a GPU see it."""

    host: np.ndarray
    device: torch.Tensor


_spare: list[_Cells] = []
_abandoned: list[_Cells] = []
"""A kernel may still write to these, so they are never freed or used again."""


class Readings:
    """This object hands values to their receivers in the order of the requests, as they arrive."""

    def __init__(self) -> None:
        self._cells: _Cells | None = None
        self._next = self._taken = 0
        self._waiting: deque[tuple[Receiver, Any, int]] = deque()

    def request(self, values: torch.Tensor | float, receiver: Receiver) -> bool:
        """Ask for some values to be handed to a receiver later, and return whether they will be.

        A request for a GPU's values is dropped if there is no room for it, or if a profiler is
        running.
        """
        if not isinstance(values, torch.Tensor) or values.is_cpu:
            at_hand = values.tolist() if isinstance(values, torch.Tensor) else values
            self._waiting.append((receiver, at_hand if type(at_hand) is list else [at_hand], 0))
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

    def then(self, action: Callable[[], object]) -> None:
        """Call `action` once all that has been requested so far is delivered."""
        self._waiting.append((lambda _: action(), [], 0))

    def deliver(self) -> None:
        """Call the receivers whose values have arrived."""
        while self._waiting:
            receiver, values, count = self._waiting[0]
            if count and _UNWRITTEN in (values := values.tolist()):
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
