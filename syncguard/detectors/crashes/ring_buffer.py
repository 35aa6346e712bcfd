"""Lays out host memory that the GPU writes to, and that outlives a failed GPU or a killed process.

Layout, format 1: a header, a ring of steps, a ring of breadcrumbs, and a table of sites as JSON
lines. The host writes everything but the header's `finished` and each breadcrumb's extremes.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from syncguard.base import stacks
from syncguard.retry.saved_batch import StepRecord

FORMAT = 1
STEPS, CRUMBS = 2048, 2048  # more than CUDA's launch queue lets the host run ahead
LOOPS = ("train", "validate", "test", "predict")

_HEADER = struct.Struct("<8sqqqq")  # magic, format, finished, started, provoking
_MAGIC = b"syncgrd\0"
FINISHED_AT, _STARTED_AT, _PROVOKING_AT = 16, 24, 32
_STEP = struct.Struct("<qqqq")  # serial, loop, number, batch index
_CRUMB = struct.Struct("<qqqdd8s8s")  # order, serial, site, low, high, smallest, largest
_NUMBER = struct.Struct("<q")
_UNWRITTEN = b"\xa5" * 8
_STEPS_AT = 64
_CRUMBS_AT = _STEPS_AT + STEPS * _STEP.size
_SITES_AT = _CRUMBS_AT + CRUMBS * _CRUMB.size
SIZE = 1 << 20
CRUMB_BYTES = _CRUMB.size
EXTREMES_AT = (_CRUMBS_AT + CRUMB_BYTES - 16, _CRUMBS_AT + CRUMB_BYTES - 8)
"""These are the byte offsets in the ring of the first breadcrumb's minimum and maximum."""


@dataclass(frozen=True)
class Crumb:
    """A `Crumb` holds the smallest and the largest value in one argument of one call."""

    serial: int
    operator: str
    noun: str
    stack: stacks.Stack
    source: str
    low: float
    high: float
    smallest: float
    largest: float
    layer: str = ""
    exempt: int | None = None

    def could_be_of(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor has the same extremes as this breadcrumb."""
        values = tensor.double()
        if self.exempt is not None:
            values = values.masked_fill(values == self.exempt, self.low)
        return (values.min().item(), values.max().item()) == (self.smallest, self.largest)

    @property
    def bad_value(self) -> float | None:
        if not self.largest <= self.high:  # true of NaN too
            return self.largest
        return None if self.smallest >= self.low else self.smallest


class Ring:
    """A `Ring` reads and writes the steps and the breadcrumbs in a buffer of format 1."""

    def __init__(self, memory: Any, new: bool = False) -> None:
        self._memory = memory
        self._crumbs, self._sites_end = 0, _SITES_AT
        if new:
            _HEADER.pack_into(memory, 0, _MAGIC, FORMAT, 0, 0, 0)
        elif len(memory) != SIZE or _HEADER.unpack_from(memory)[:2] != (_MAGIC, FORMAT):
            raise ValueError("it is not a breadcrumb ring of a format that this version reads")

    def _number(self, offset: int) -> int:
        return int(_NUMBER.unpack_from(self._memory, offset)[0])

    @property
    def finished(self) -> int:
        """Return the serial of the last turn that the GPU has finished."""
        return _NUMBER.unpack_from(self._memory, FINISHED_AT)[0]

    @property
    def started(self) -> int:
        return self._number(_STARTED_AT)

    @property
    def provoking(self) -> bool:
        return bool(self._number(_PROVOKING_AT))

    @provoking.setter
    def provoking(self, value: bool) -> None:
        _NUMBER.pack_into(self._memory, _PROVOKING_AT, value)

    def start_step(self, serial: int, loop: str, number: int, batch_index: int) -> None:
        offset = _STEPS_AT + serial % STEPS * _STEP.size
        _STEP.pack_into(self._memory, offset, serial, LOOPS.index(loop), number, batch_index)
        _NUMBER.pack_into(self._memory, _STARTED_AT, serial)

    def step(self, serial: int) -> StepRecord | None:
        offset = _STEPS_AT + serial % STEPS * _STEP.size
        stored, loop, number, batch_index = _STEP.unpack_from(self._memory, offset)
        is_kept = 0 < serial == stored
        return StepRecord(serial, LOOPS[loop], number, batch_index) if is_kept else None

    def add_site(self, site: dict[str, Any]) -> int | None:
        """Store a call's site, and return its number, or None if the table is full."""
        line, start = json.dumps(site).encode() + b"\n", self._sites_end
        if start + len(line) > SIZE:
            return None
        self._sites_end += len(line)
        self._memory[start : self._sites_end] = line
        return start

    def add_crumb(self, serial: int, site: int, low: float, high: float) -> int:
        """Begin a breadcrumb, and return the slot whose extremes the GPU is to fill."""
        self._crumbs += 1
        offset = _CRUMBS_AT + self._crumbs % CRUMBS * _CRUMB.size
        values = (self._crumbs, serial, site, low, high, _UNWRITTEN, _UNWRITTEN)
        _CRUMB.pack_into(self._memory, offset, *values)
        return self._crumbs % CRUMBS

    def crumbs(self) -> Iterator[Crumb]:
        """Yield the breadcrumbs that the GPU has reached, the latest first."""
        data = bytes(self._memory)
        rows = _CRUMB.iter_unpack(data[_CRUMBS_AT:_SITES_AT])
        for order, serial, start, low, high, *extremes in sorted(rows, reverse=True):
            if order and extremes != [_UNWRITTEN, _UNWRITTEN]:
                site = json.loads(data[start : data.index(b"\n", start)])
                dtype = getattr(torch, site["dtype"])
                decoded = (_decode(cell, dtype) for cell in extremes)
                smallest, largest = (
                    int(low) if each == site["exempt"] else each for each in decoded
                )
                stack = stacks.from_rows(site["stack"])
                names = site["operator"], site["noun"], stack, site["source"]
                extras = site.get("layer", ""), site["exempt"]
                yield Crumb(serial, *names, low, high, smallest, largest, *extras)

    def culprit(self, marked_turn: int = 0) -> tuple[StepRecord | None, Crumb | None]:
        """Return the step that failed, and the bad breadcrumb if there is one.

        With no such breadcrumb, and no turn from the markers, it is the first unfinished step.
        The last finished step counts too: the fault may have been on a side stream.
        """
        for crumb in self.crumbs():
            if crumb.serial >= self.finished and crumb.bad_value is not None:
                return self.step(crumb.serial), crumb
        return self.step(marked_turn or min(self.finished + 1, self.started)), None


def _decode(cell: bytes, dtype: torch.dtype) -> float:
    return torch.frombuffer(bytearray(cell), dtype=dtype)[0].item()
