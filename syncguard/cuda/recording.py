"""What the recorder noted over some iterations, as plain values."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from syncguard.base.stacks import Stack

_ENTRY = struct.Struct("<IHHIIQQQQQ")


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
    """All that the allocator has owned in that time."""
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


def entries_of(log: bytes) -> list[Entry]:
    entries, start, unpack, head = [], 0, _ENTRY.unpack_from, _ENTRY.size
    while start < len(log):
        size, *fields = unpack(log, start)
        fields.append(log[start + head : start + size])
        entries.append(Entry._make(fields))
        start += size
    return entries
