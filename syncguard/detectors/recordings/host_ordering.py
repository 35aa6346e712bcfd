"""Compares the CPU's uses of pinned memory with the copies that may still be running."""

from __future__ import annotations

import functools

from syncguard.cuda.driver_calls import Flag, Kind
from syncguard.cuda.kernel_arguments import Access, accesses_of
from syncguard.cuda.recording import Entry, Recording
from syncguard.detectors.recordings.clocks import Clocks, StreamLane, join
from syncguard.detectors.recordings.touches import Suspect, Touch

KINDS = (Kind.HOST_READ, Kind.HOST_WRITE, Kind.SOURCE_CHANGED, Kind.HOST_VIEW, Kind.VIEW_DROPPED)
"""The entries of these kinds are the CPU's uses of pinned memory."""
_EARLY_STEPS = 3
"""A download from before the recording may still arrive in this many of its first steps.

It would look like a write by the CPU. The value trades the steps that go unjudged against how far
the host may be ahead of the GPU.
"""


class HostOrdering:
    """This object finds the CPU's uses of pinned memory that race with a copy to or from the GPU.

    It is given a recording's copies and host accesses in order. The allocator reuses pinned memory
    after a poll, so here every successful poll counts as a wait.
    """

    def __init__(self, recording: Recording, clocks: Clocks) -> None:
        self.steps = 0
        self._recording, self._entries, self._clocks = recording, recording.entries, clocks
        self._copies: list[Touch] = []
        """These copies to or from pinned memory may be running. Each has its host-side access."""
        self._views: dict[tuple[int, int], list[tuple[Touch, int, int]]] = {}
        """This holds the NumPy views that were made while a download to their memory could be
        running, by address and size. Each has that download, its own entry's index and its step.
        """

    def take_copy(self, index: int, entry: Entry, lane: StreamLane, tick: int) -> None:
        """Remember a copy as possibly still running, if it is to or from pinned memory."""
        if entry.flags & Flag.TO_PINNED:
            self._copies.append(Touch(index, lane, tick, Access(entry.a, entry.a + entry.c, True)))
        if entry.flags & Flag.FROM_PINNED:
            self._copies.append(Touch(index, lane, tick, Access(entry.b, entry.b + entry.c, False)))

    def take(self, index: int, entry: Entry) -> Suspect | None:
        """Return the suspect if a CPU use of pinned memory may race with a copy, or else None.

        The entry's kind must be one of `KINDS`.
        """
        polled = self._clocks.polled
        self._copies = [copy for copy in self._copies if copy.tick > polled.get(copy.lane, 0)]
        if entry.kind == Kind.SOURCE_CHANGED:
            return self._changed_source(index, entry)
        if entry.kind == Kind.VIEW_DROPPED:
            return self._dropped_view(entry)
        if (copy := _latest(self._copies, entry, entry.kind != Kind.HOST_WRITE)) is None:
            return None
        if entry.kind == Kind.HOST_VIEW:
            self._views.setdefault((entry.a, entry.c), []).append((copy, index, self.steps))
            return None
        return self._suspect(copy, index, is_proven=True)

    def _dropped_view(self, entry: Entry) -> Suspect | None:
        """Return the suspect for a NumPy view that is dropped before its download was waited for.

        A view keeps its memory from changing hands, so an allocator's poll does not cover it. Two
        cases stay unconfirmed. A view that outlives a step may be a latest value, which is waited
        for only when it is read. One that is larger than the download may be of a ring, of which
        another slot is read.
        """
        if not (views := self._views.get((entry.a, entry.c))):
            return None
        copy, index, steps = views.pop(0)
        if copy.tick <= self._clocks.waited.get(copy.lane, 0):
            return None
        is_inside = copy.access.start <= entry.a and entry.a + entry.c <= copy.access.stop
        is_read = is_inside and self._entries[index].b and (steps == self.steps or entry.b)
        return self._suspect(copy, index, bool(is_read))

    def _suspect(self, copy: Touch, index: int, is_proven: bool) -> Suspect:
        """Return the suspect that pairs a copy with the CPU's access at entry `index`.

        If it is proven, the clocks advance as if the host had waited for the copy.
        """
        if is_proven:
            join(self._clocks.polled, self._clocks.lanes[copy.lane])
        kind = "early-host-read" if copy.access.writes else "early-host-write"
        return Suspect(kind, copy.index, index, self._entries[index].a, is_proven)

    def _changed_source(self, index: int, entry: Entry) -> Suspect | None:
        """Return the suspect for an upload whose source was seen to change.

        The upload is matched by its time, since the change may be older than a later upload from
        the same memory.
        """
        uploads = [copy for copy in self._copies if self._entries[copy.index].time == entry.b]
        if (upload := _latest(uploads, entry, is_download=False)) is None:
            return None
        is_early = self.steps < _EARLY_STEPS and bool(self._downloads)
        if is_early or any(
            download.overlaps(entry.a, entry.a + entry.c) for download in self._downloads
        ):
            return None
        return self._suspect(upload, index, not self._gpu_may_write(entry.a, entry.a + entry.c))

    @functools.cached_property
    def _downloads(self) -> list[Access]:
        return [
            Access(entry.a, entry.a + entry.c)
            for entry in self._entries
            if entry.kind == Kind.COPY and entry.flags & Flag.TO_PINNED
        ]

    @functools.cached_property
    def _kernel_targets(self) -> set[int]:
        kernels = (entry for entry in self._entries if entry.kind in (Kind.KERNEL, Kind.MEMSET))
        accesses = (access for kernel in kernels for access in accesses_of(kernel, self._recording))
        return {
            access.start for access in accesses if access.is_real and access.writes is not False
        }

    def _gpu_may_write(self, start: int, stop: int) -> bool:
        """Return whether a kernel, a graph, or a 2D or batched copy may write to a host range."""
        if any(entry.kind == Kind.OPAQUE for entry in self._entries):
            return True
        return any(start <= target < stop for target in self._kernel_targets)


def _latest(copies: list[Touch], entry: Entry, is_download: bool) -> Touch | None:
    """Return the last of the copies in one direction that uses an entry's memory."""
    overlapping = (
        copy for copy in reversed(copies) if copy.access.overlaps(entry.a, entry.a + entry.c)
    )
    return next((copy for copy in overlapping if copy.access.writes == is_download), None)
