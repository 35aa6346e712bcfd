"""Finds a batch whose memory another process refills too soon, by writes that no recording shows.

The batch's memory comes back with other values, no work of ours has touched it in between, and
since the step's last read this process has done nothing that could tell the other one to go on.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import torch

from syncguard.cuda.driver_calls import Flag, Kind
from syncguard.cuda.kernel_arguments import accesses_of
from syncguard.detectors.recordings.stretches import WINDOW
from syncguard.detectors.recordings.timeline import Timeline
from syncguard.state.batch import addresses_of, same_bits, sample_of

_ORDERING = (Kind.RECORD, Kind.SYNC_EVENT, Kind.SYNC_STREAM, Kind.SYNC_ALL, Kind.WAIT_ALL)


class Refill(NamedTuple):
    """A `Refill` says that a batch's memory came back in a later step with other values."""

    field: str
    span: range
    earlier: int
    """This is the serial of the step that had the memory first."""
    later: int
    """This is the serial of the step whose batch had the same memory with other values."""


class ForeignBatches:
    """This object keeps a few values of each batch whose memory is not this process's own."""

    def __init__(self) -> None:
        self._samples: deque[tuple[int, range, torch.Tensor]] = deque(maxlen=4 * WINDOW)

    def refills(self, serial: int, tensors: dict[str, torch.Tensor]) -> list[Refill]:
        """Sample a step's batch, and return a `Refill` for each field that another process rewrote.

        Such a field has the memory of an earlier batch, with other values.
        """
        found = []
        for field, tensor in tensors.items():
            if tensor.untyped_storage().resizable():
                continue
            span, sample = addresses_of(tensor), sample_of(tensor)
            same = [kept for kept in self._samples if kept[1] == span and kept[0] < serial]
            if same and not same_bits(same[-1][2], sample):
                found.append(Refill(field, span, same[-1][0], serial))
            self._samples.append((serial, span, sample))
        return found


def unreleased_read(refill: Refill, timeline: Timeline) -> int | None:
    """Return the entry index of a refilled batch's last read, if nothing has waited for it."""
    entries = timeline.entries
    starts = {
        entry.a: index for index, entry in enumerate(entries) if entry.kind == Kind.STEP_START
    }
    if refill.earlier not in starts:
        return None
    last = None
    for index in range(starts[refill.earlier], starts.get(refill.later, len(entries))):
        entry = entries[index]
        ours = [
            access
            for access in accesses_of(entry, timeline.recording)
            if access.start in refill.span
        ]
        writes, reads = (
            any(access.writes for access in ours),
            any(access.is_real for access in ours),
        )
        is_outside = (reads or entry.kind == Kind.OPAQUE) and not timeline.is_in_step(index)
        if writes or is_outside:
            return None
        if reads:
            last = index
        elif entry.kind in _ORDERING and not entry.flags & Flag.OWN:
            last = None
    return last
