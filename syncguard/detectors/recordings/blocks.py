"""Tells which block of GPU memory an address lies in, at each moment of a recording."""

from __future__ import annotations

import bisect
import operator
from dataclasses import dataclass, field

from syncguard.cuda.driver_calls import Kind
from syncguard.cuda.kernel_arguments import Access
from syncguard.cuda.recording import MemoryEvent, Recording
from syncguard.detectors.recordings.clocks import StreamLane
from syncguard.detectors.recordings.touches import Touch

_MARGIN_NS = 50_000
"""Entries within this many nanoseconds of a free are searched for the allocator's event record and
its poll of that event.

The margin is far more than an aligned history is off by. A wider one would take more unrelated
polls for the free's own, which can hide a race but cannot invent one.
"""


@dataclass(slots=True)
class Block:
    """A `Block` is one allocation of GPU memory, with the launches that have touched it."""

    start: int
    stop: int
    is_foreign: bool = False
    """The block is not from torch's allocator, so it may have been freed and reused unseen."""
    touches: dict[StreamLane, list[Touch]] = field(default_factory=dict)
    inherited: list[tuple[Touch, bool]] = field(default_factory=list)
    """These are the last touches of the blocks that had this memory before. Each comes with whether
    the allocator polled an event before it reused the memory.
    """
    is_polled: bool = False
    """The block has been freed, and the allocator polls an event before it reuses the memory."""
    first_write: Touch | None = None
    """This write was the block's first use. It is None for a block older than the recording."""

    def is_covered_by(self, access: Access) -> bool:
        """Return whether an access is known to touch every byte of the block.

        It never is for a foreign block, since the end of its tensor is not known.
        """
        size = self.stop - self.start
        is_whole = access.stop >= self.stop or access.likely_bytes == size
        return access.is_exact and access.start == self.start and is_whole and not self.is_foreign


class _Sorted:
    """This container holds blocks that do not overlap, and finds them by address."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._blocks: dict[int, Block] = {}

    def add(self, block: Block) -> None:
        if block.start not in self._blocks:
            bisect.insort(self._starts, block.start)
        self._blocks[block.start] = block

    def at(self, address: int) -> Block | None:
        if (block := self._blocks.get(address)) is not None:
            return block
        place = bisect.bisect_right(self._starts, address)
        block = self._blocks[self._starts[place - 1]] if place else None
        return block if block is not None and address < block.stop else None

    def take(self, start: int, stop: int) -> list[Block]:
        """Remove and return the blocks that overlap a range."""
        first = self.at(start)
        low = bisect.bisect_left(self._starts, first.start if first else start)
        high = bisect.bisect_left(self._starts, stop)
        taken = [self._blocks.pop(address) for address in self._starts[low:high]]
        del self._starts[low:high]
        return taken


class Blocks:
    """`Blocks` follows the allocator's history, to find the block that holds an address.

    Without a history, all memory counts as foreign, that is, as not from torch's allocator.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording, self._entries, history = recording, recording.entries, recording.memory
        self._events = history.events if history else ()
        self._next, self._last = 0, MemoryEvent(0, "", 0, 0, 0)
        self._used, self._free, self._segments, self._foreign = (_Sorted() for _ in range(4))
        self._fresh: dict[int, list[tuple[int, Block]]] = {}
        for start, size in history.blocks if history else ():
            self._used.add(Block(start, start + size))
        for start, size in history.segments if history else ():
            self._segments.add(Block(start, start + size))

    def advance(self, time: int) -> None:
        """Apply the history's allocations and frees up to `time`, which is in nanoseconds."""
        while self._next < len(self._events) and self._events[self._next].time <= time:
            event = self._events[self._next]
            if event.action == "alloc":
                self._allocate(event)
            elif event.action == "free_requested":
                for block in self._used.take(event.address, event.address + 1):
                    block.is_polled = True
                    if block.touches:
                        self._free.add(block)
            elif (freed := self._free.at(event.address)) and self._follows_at_once(event):
                freed.is_polled = False
            self._next, self._last = self._next + 1, event

    def _follows_at_once(self, completed: MemoryEvent) -> bool:
        """Return whether a free was complete as soon as it was requested, with no poll.

        After `record_stream`, a free records an event, and is complete only once a poll has seen
        that.
        """
        if self._last.address != completed.address or completed.time - self._last.time > _MARGIN_NS:
            return False
        first, last = (
            bisect.bisect(self._entries, time, key=operator.attrgetter("time"))
            for time in (self._last.time - _MARGIN_NS, completed.time + _MARGIN_NS)
        )
        recorded = set()
        for entry in self._entries[first:last]:
            if entry.kind == Kind.RECORD:
                recorded.add(entry.a)
            elif entry.a in recorded and self._recording.is_allocators(entry):
                return False
        return True

    def _allocate(self, event: MemoryEvent) -> None:
        block = Block(event.address, event.address + event.size)
        for earlier in self._free.take(block.start, block.stop):
            for touches in earlier.touches.values():
                real = (touch for touch in reversed(touches) if touch.access.is_real)
                last = next(real, None)
                if last and last.access.overlaps(block.start, block.stop):
                    block.inherited.append((last, earlier.is_polled))
        self._used.take(block.start, block.stop)
        self._used.add(block)
        self._fresh.setdefault(event.stream, []).append((event.time, block))

    def take_fresh(self, stream: int) -> list[Block]:
        """Return the untouched blocks made for a stream since its last kernel, and forget them.

        The next kernel to use such a block writes it.
        """
        return [block for _, block in self._fresh.pop(stream, ()) if not block.touches]

    def forget_fresh(self, since: int) -> None:
        """Stop treating the blocks allocated since a time, in nanoseconds, as still unwritten.

        They belong to the guard's own work, whose writes are not recorded.
        """
        for fresh in self._fresh.values():
            fresh[:] = [pair for pair in fresh if pair[0] < since - 1000]

    def at(self, address: int) -> Block | None:
        return self._used.at(address) or self._foreign.at(address)

    def is_torchs(self, address: int) -> bool:
        """Return whether an address lies in a segment of torch's allocator, in use or not."""
        return self._segments.at(address) is not None

    def add_foreign(self, access: Access) -> Block:
        self._foreign.take(access.start, access.stop)
        self._foreign.add(block := Block(access.start, access.stop, is_foreign=True))
        return block

    def forget_foreign(self, start: int, stop: int) -> None:
        """Forget the foreign blocks in a range that the driver's pool has handed out again.

        The driver orders the reuse of its own pools in ways that are not recorded.
        """
        self._foreign.take(start, stop)
