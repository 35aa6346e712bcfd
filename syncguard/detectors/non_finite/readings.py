"""Gets a few numbers from the GPU with no sync: it writes them to host memory, in its own time."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np
import torch

_T = TypeVar("_T")
_UNWRITTEN = -1.2345678901234567e-300  # no float32 has this value


class Readings(Generic[_T]):
    """Answers come in the order of the requests."""

    def __init__(self, cells: tuple[np.ndarray, torch.Tensor] | None) -> None:
        """`cells`: one piece of memory, as the host and as the GPU see it."""
        self._cells, self._next, self._taken = cells, 0, 0
        self._waiting: deque[tuple[_T, np.ndarray, int]] = deque()

    @property
    def has_cells(self) -> bool:
        return self._cells is not None

    def request(self, tag: _T, values: torch.Tensor | float) -> None:
        """A request that there is no room for is dropped."""
        if not isinstance(values, torch.Tensor) or values.is_cpu:
            at_hand = values if isinstance(values, float) else values.tolist()
            self._waiting.append((tag, np.array(at_hand, ndmin=1), 0))
        elif self._cells is not None and values.device == self._cells[1].device:
            (host, device), count = self._cells, values.numel()
            if 2 * (self._taken + count) <= len(host):
                start = self._next if self._next + count <= len(host) else 0
                self._next, self._taken = start + count, self._taken + count
                host[start : self._next] = _UNWRITTEN
                device[start : self._next].copy_(values)
                self._waiting.append((tag, host[start : self._next], count))

    def answers(self) -> Iterator[tuple[_T, list[float]]]:
        while self._waiting and _UNWRITTEN not in (values := self._waiting[0][1].tolist()):
            tag, _, count = self._waiting.popleft()
            self._taken -= count
            yield tag, values
