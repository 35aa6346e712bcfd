"""Defines a recording: the CUDA calls of some real iterations, as plain values."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from syncguard.base.stacks import Stack
from syncguard.cuda.driver_calls import Flag, Kind

_ENTRY = struct.Struct("<IHHIIQQQQQQ")


class Entry(NamedTuple):
    """An `Entry` is one driver call, host access or mark. Its `Kind` explains `a`, `b` and `c`."""

    kind: int
    flags: int = 0
    thread: int = 0
    stack: int = 0
    """This is a key of `Recording.stacks`. It is 0 if the thread was running no Python."""
    time: int = 0
    stream: int = 0
    a: int = 0
    b: int = 0
    c: int = 0
    context: int = 0
    """This is the CUDA context that was current at the call. It tells GPUs apart."""
    arguments: bytes = b""
    """These are a kernel's arguments, as the GPU gets them."""


class KernelInfo(NamedTuple):
    """A `KernelInfo` holds a GPU function's name and parameter layout, as the driver gives them."""

    name: str
    """This is the name as the compiler mangled it."""
    parameters: tuple[tuple[int, int], ...]
    """These are the offset and the size of each parameter, in bytes."""


class MemoryEvent(NamedTuple):
    """A `MemoryEvent` is one entry of the caching allocator's history, with torch's `action`."""

    time: int
    action: str
    address: int
    size: int
    stream: int


class MemoryHistory(NamedTuple):
    """A `MemoryHistory` holds the GPU blocks in use at `since`, and later allocator events."""

    since: int
    blocks: Sequence[tuple[int, int]]
    """These are the address and the size of each block that was in use at the time `since`."""
    segments: Sequence[tuple[int, int]]
    """These are the address and the size of each segment that the allocator has owned from `since`
    on, except those of CUDA graphs' pools."""
    events: Sequence[MemoryEvent]


@dataclass(frozen=True)
class Recording:
    """A `Recording` holds entries in the order of the calls. Times are in ns, on one clock."""

    entries: Sequence[Entry]
    stacks: Mapping[int, Stack]
    kernels: Mapping[int, KernelInfo]
    asks_for_poll: Mapping[int, bool]
    """This maps each stack's key to whether an event query there is the program's own, and not an
    allocator's."""
    memory: MemoryHistory | None = None
    misread_families: frozenset[str] = frozenset()
    """These are the families of torch's kernels whose arguments this build lays out
    unexpectedly."""

    def is_allocators(self, poll: Entry) -> bool:
        """Return whether an event query was an allocator's, so that it succeeded only by luck.

        If that is unclear, a poll in the program's code is taken as the program's, and so orders
        later calls. One in the guard's work is taken as an allocator's, since the guard's own polls
        order nothing.
        """
        if poll.kind != Kind.SYNC_EVENT or not poll.flags & Flag.POLL:
            return False
        if not poll.stack:
            return bool(poll.flags & (Flag.AUTOGRAD | Flag.BACKGROUND))
        if poll.flags & Flag.OWN:
            return not any(frame.function == "query" for frame in self.stacks[poll.stack][:1])
        return not self.asks_for_poll[poll.stack]


def entries_of(log: bytes) -> list[Entry]:
    """Decode the bytes that the compiled recorder has written into a list of entries."""
    entries, start, unpack, head = [], 0, _ENTRY.unpack_from, _ENTRY.size
    while start < len(log):
        size, *fields = unpack(log, start)
        fields.append(log[start + head : start + size])
        entries.append(Entry._make(fields))
        start += size
    return entries
