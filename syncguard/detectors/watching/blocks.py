"""Which block of GPU memory an address lies in, at each moment of a recording."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field
from typing import NamedTuple

from syncguard.cuda.kernel_arguments import Access
from syncguard.cuda.recording import MemoryEvent, MemoryHistory
from syncguard.detectors.watching.clocks import Lane

_AT_ONCE_NS = 3000  # a free that has to record events for other streams takes longer


class Touch(NamedTuple):
    """One access by one launch."""

    index: int  # type: ignore[assignment]
    """Of the launch's entry."""
    lane: Lane
    tick: int
    access: Access


@dataclass(slots=True)
class Block:
    start: int
    stop: int
    is_foreign: bool = False
    """Not of torch's allocator, so it may have changed hands unseen."""
    touches: dict[Lane, list[Touch]] = field(default_factory=dict)
    inherited: list[tuple[Touch, bool]] = field(default_factory=list)
    """What its memory's earlier owners did, each with whether the allocator polled before reuse."""
    is_polled: bool = False


class _Sorted:
    """Blocks that do not overlap."""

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
        """Remove those that overlap a range."""
        first = self.at(start)
        low = bisect.bisect_left(self._starts, first.start if first else start)
        high = bisect.bisect_left(self._starts, stop)
        taken = [self._blocks.pop(each) for each in self._starts[low:high]]
        del self._starts[low:high]
        return taken


class Blocks:
    """Follows the allocator's history. Without one, all memory is foreign."""

    def __init__(self, history: MemoryHistory | None) -> None:
        self._events = history.events if history else ()
        self._next, self._last = 0, MemoryEvent(0, "", 0, 0, 0)
        self._used, self._free, self._segments, self._foreign = (_Sorted() for _ in range(4))
        self._fresh: dict[int, list[tuple[int, Block]]] = {}
        for start, size in history.blocks if history else ():
            self._used.add(Block(start, start + size))
        for start, size in history.segments if history else ():
            self._segments.add(Block(start, start + size))

    def advance(self, time: int) -> None:
        while self._next < len(self._events) and self._events[self._next].time <= time:
            event = self._events[self._next]
            if event.action == "alloc":
                self._allocate(event)
            elif event.action == "free_requested":
                for block in self._used.take(event.address, event.address + 1):
                    block.is_polled = True
                    if block.touches:
                        self._free.add(block)
            elif self._follows_at_once(event) and (freed := self._free.at(event.address)):
                freed.is_polled = False
            self._next, self._last = self._next + 1, event

    def _follows_at_once(self, event: MemoryEvent) -> bool:
        return self._last.address == event.address and event.time - self._last.time < _AT_ONCE_NS

    def _allocate(self, event: MemoryEvent) -> None:
        block = Block(event.address, event.address + event.size)
        for earlier in self._free.take(block.start, block.stop):
            for touches in earlier.touches.values():
                real = (each for each in reversed(touches) if each.access.is_real)
                last = next(real, None)
                if last and last.access.overlaps(block.start, block.stop):
                    block.inherited.append((last, earlier.is_polled))
        self._used.take(block.start, block.stop)
        self._used.add(block)
        self._fresh.setdefault(event.stream, []).append((event.time, block))

    def take_fresh(self, stream: int) -> list[Block]:
        """Those made for this stream since its last kernel. The next one to use them writes."""
        return [block for _, block in self._fresh.pop(stream, ()) if not block.touches]

    def forget_fresh(self, since: int) -> None:
        """The guard's own work made these, and has written them unseen."""
        for fresh in self._fresh.values():
            fresh[:] = [each for each in fresh if each[0] < since - 1000]

    def at(self, address: int) -> Block | None:
        return self._used.at(address) or self._foreign.at(address)

    def is_torchs(self, address: int) -> bool:
        return self._segments.at(address) is not None

    def add_foreign(self, access: Access) -> Block:
        self._foreign.take(access.start, access.stop)
        self._foreign.add(block := Block(access.start, access.stop, is_foreign=True))
        return block

    def forget_foreign(self) -> None:
        """The driver orders the reuse of its own pools in ways that are not recorded."""
        self._foreign = _Sorted()
