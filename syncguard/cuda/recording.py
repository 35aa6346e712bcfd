"""What the recorder noted over some iterations, as plain values."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from syncguard.base.stacks import Stack
from syncguard.cuda.driver_calls import Flag, Kind

_ENTRY = struct.Struct("<IHHIIQQQQQQ")


class Entry(NamedTuple):
    """One driver call, or one mark. `Kind` says what `a`, `b` and `c` are."""

    kind: int
    flags: int = 0
    thread: int = 0
    stack: int = 0
    """A key of `Recording.stacks`. 0 where the thread runs no Python."""
    time: int = 0
    stream: int = 0
    a: int = 0
    b: int = 0
    c: int = 0
    context: int = 0
    """The CUDA context that was current, which tells GPUs apart."""
    arguments: bytes = b""
    """A kernel's, as the GPU gets them."""


class Kernel(NamedTuple):
    name: str
    """As the compiler mangled it."""
    parameters: tuple[tuple[int, int], ...]
    """The offset and the size of each."""


class MemoryEvent(NamedTuple):
    """An entry of the caching allocator's history. The actions are torch's own."""

    time: int
    action: str
    address: int
    size: int
    stream: int


class MemoryHistory(NamedTuple):
    """From some moment until now: the blocks that were in use then, and what happened since."""

    since: int
    blocks: Sequence[tuple[int, int]]
    """The address and the size of each."""
    segments: Sequence[tuple[int, int]]
    """All that the allocator has owned in that time, apart from the pools of CUDA graphs."""
    events: Sequence[MemoryEvent]


@dataclass(frozen=True)
class Recording:
    """Times are in nanoseconds, on one clock."""

    entries: Sequence[Entry]
    stacks: Mapping[int, Stack]
    kernels: Mapping[int, Kernel]
    asks_for_poll: Mapping[int, bool]
    """By stack: whether a poll there is the program's own, and not an allocator's."""
    memory: MemoryHistory | None = None
    misread_families: frozenset[str] = frozenset()
    """The families of torch's kernels whose arguments do not lie where they are expected."""

    def is_allocators(self, poll: Entry) -> bool:
        """Whether an allocator made this poll in passing, so that it succeeded only by luck.

        In doubt, the program's poll is its own, which counts as order. The guard's own polls give
        no order, so in doubt one in the guard's work is an allocator's.
        """
        if poll.kind != Kind.SYNC_EVENT or not poll.flags & Flag.POLL:
            return False
        if not poll.stack:
            return bool(poll.flags & (Flag.AUTOGRAD | Flag.BACKGROUND))
        if poll.flags & Flag.OWN:
            return not any(each.function == "query" for each in self.stacks[poll.stack][:1])
        return not self.asks_for_poll[poll.stack]


def entries_of(log: bytes) -> list[Entry]:
    entries, start, unpack, head = [], 0, _ENTRY.unpack_from, _ENTRY.size
    while start < len(log):
        size, *fields = unpack(log, start)
        fields.append(log[start + head : start + size])
        entries.append(Entry._make(fields))
        start += size
    return entries
