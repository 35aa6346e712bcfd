"""Goes through a recording once, and compares each access with the earlier ones to its block.

A pair that nothing orders is *proven* if one of them writes and some byte is known to be touched by
both. Any other such pair, unless both only read, is unconfirmed. After a proven pair the missing
wait is taken as given, so that one bug does not come back as all that follows from it.
"""

from __future__ import annotations

import bisect
import operator
import threading
from dataclasses import dataclass

from syncguard.cuda.driver_calls import Flag, Kind
from syncguard.cuda.kernel_arguments import Access, accesses_of, may_hold_stale_addresses
from syncguard.cuda.kernel_names import Maker, maker_of
from syncguard.cuda.recording import Entry, Recording
from syncguard.detectors.recordings import host_ordering
from syncguard.detectors.recordings.blocks import Block, Blocks
from syncguard.detectors.recordings.clocks import Clocks, StreamLane, join
from syncguard.detectors.recordings.touches import Suspect, Touch

_DEEPEST = 64
"""A new access is compared with at most this many unordered ones to its block on each stream.

That bounds the time spent on a block that many launches share, such as a flat buffer of gradients.
An older access can be missed, but no race is invented.
"""
_INDEX = operator.attrgetter("index")


@dataclass(slots=True)
class _LibraryCall:
    """A `_LibraryCall` is a thread's latest run of entries with one stack and no kernel of torch's.

    They may all belong to one call into a library, such as cuDNN, that shares a workspace among
    streams of its own.
    """

    stack: int
    first: int
    has_new_result: bool = False


class Ordering:
    """An `Ordering` finds a recording's suspects in one pass over its entries.

    `is_generous` says whether calls that may or may not order work are assumed to order it.
    """

    def __init__(self, recording: Recording, reads_kernels: bool, is_generous: bool = True) -> None:
        self.suspects: list[Suspect] = []
        self.writes: list[tuple[int, int]] = []
        """These are the time and address of each known write to the memory of torch's allocator."""
        self.strays = 0
        """This counts the writes to memory that the allocator's history shows as free."""
        self.clocks = Clocks(recording, is_generous)
        self._recording, self._entries = recording, recording.entries
        self._reads_kernels = reads_kernels
        self._since = recording.memory.since if recording.memory else 0
        self._blocks = Blocks(recording)
        self._host = host_ordering.HostOrdering(recording, self.clocks)
        self._checking: set[int] = set()
        """These threads are between the start of a check and their next step."""
        self._calls: dict[int, _LibraryCall] = {}
        for index, entry in enumerate(recording.entries):
            self._take(index, entry)

    def _take(self, index: int, entry: Entry) -> None:
        kind, call = entry.kind, self._calls.get(entry.thread)
        self._blocks.advance(entry.time)
        if self._maker(entry) in (Maker.TORCH, Maker.INDUCTOR):
            self._calls[entry.thread] = _LibraryCall(entry.stack, index + 1)
        elif not entry.flags & Flag.OWN and (call is None or call.stack != entry.stack):
            self._calls[entry.thread] = _LibraryCall(entry.stack, index)
        if kind <= Kind.MEMSET:
            self._launch(index, entry)
        elif kind in host_ordering.KINDS:
            self.suspects += filter(None, [self._host.take(index, entry)])
        elif kind == Kind.OWN_WORK:
            self._blocks.forget_fresh(entry.a)
        elif kind == Kind.ALLOC_ASYNC:
            self._blocks.forget_foreign(entry.a, entry.a + entry.c)
        elif kind == Kind.STEP_START:
            self._host.steps += 1
            self._checking.discard(entry.thread)
        elif kind == Kind.CHECK:
            self._checking.add(entry.thread)
        else:
            if kind in (Kind.WAIT, Kind.WAIT_ALL):  # another stream may have filled them, unseen
                self._take_fresh(entry)
            self.clocks.order(entry)

    def _take_fresh(self, entry: Entry) -> list[Block]:
        return self._blocks.take_fresh(0 if entry.flags & Flag.LEGACY else entry.stream)

    def _maker(self, entry: Entry) -> Maker | None:
        is_kernel = entry.kind == Kind.KERNEL
        return maker_of(self._recording.kernels[entry.a].name) if is_kernel else None

    def _launch(self, index: int, entry: Entry) -> None:
        lane, tick = self.clocks.launch(entry)
        if self._checking and self._may_serve_a_replay(entry):
            return
        if entry.kind == Kind.COPY and not lane[1]:
            self._host.take_copy(index, entry, lane, tick)
        if not self._reads_kernels or entry.time < self._since:
            return
        touched = [
            (block, Touch(index, lane, tick, access), is_first)
            for block, access, is_first in self._accesses(entry)
        ]
        for block, touch, _ in touched:
            if block.inherited and touch.access.is_real:
                self._compare_with_earlier_owners(block, touch)
            if len(block.touches) > (lane in block.touches):
                self._compare(block, touch)
        for block, touch, is_first in touched:
            block.touches.setdefault(lane, []).append(touch)
            if is_first and touch.access.writes:
                block.first_write = touch

    def _may_serve_a_replay(self, entry: Entry) -> bool:
        """Return whether a launch is from a library's thread, such as gloo's, during a check.

        Such a thread is ordered by the replay's waits, which are not recorded.
        """
        stack = self._recording.stacks[entry.stack]
        is_pythons = bool(stack) and stack[-1].file == threading.__file__
        return not is_pythons and entry.thread not in self._checking

    def _accesses(self, entry: Entry) -> list[tuple[Block, Access, bool]]:
        """Return each access of a launch with its block, and with whether that block is new.

        Nothing reads a block before it is written, so a new one is the launch's result. Where a
        call into cuBLAS or cuDNN has such a result, its other operands are taken to be inputs.
        """
        fresh = self._take_fresh(entry) if entry.kind <= Kind.OPAQUE else []
        found, call = [], self._calls[entry.thread]
        for access in accesses_of(entry, self._recording):
            if (block := self._block_for(access, entry)) is None:
                continue
            access = _weighed(access, block, entry)
            is_new = bool(fresh) and any(block is new for new in fresh)
            if is_new and access.writes is None and self._is_current(access, entry):
                access = access._replace(writes=True, is_real=True)
            found.append((block, access, is_new))
        if self._maker(entry) is Maker.MATH_LIBRARY:
            call.has_new_result |= any(is_new for _, _, is_new in found)
            if call.has_new_result:
                return [(b, a._replace(writes=bool(a.writes)), new) for b, a, new in found]
        return found

    def _is_current(self, access: Access, entry: Entry) -> bool:
        """Return whether a kernel's argument is meant for this launch, and is no stale pointer."""
        return access.is_real or not may_hold_stale_addresses(self._recording.kernels[entry.a])

    def _block_for(self, access: Access, entry: Entry) -> Block | None:
        """Return the memory block of an access, and add a write to torch's memory to `writes`."""
        block = self._blocks.at(access.start)
        if access.writes is None or not access.start:
            return block
        if not self._blocks.is_torchs(access.start):
            return block or self._blocks.add_foreign(access)
        if access.writes:
            self.writes.append((entry.time, access.start))
            self.strays += block is None
        return block

    def _is_ordered(self, earlier: Touch, lane: StreamLane, counts_polls: bool) -> bool:
        """Return whether an earlier touch is known to be done before a lane's next launch."""
        if earlier.lane[1] != lane[1]:  # what is captured does not run until the graph does
            return True
        if counts_polls and earlier.tick <= self.clocks.polled.get(earlier.lane, 0):
            return True
        return earlier.tick <= self.clocks.lanes[lane].get(earlier.lane, 0)

    def _is_one_library_call(self, earlier: Touch, touch: Touch) -> bool:
        first, second = self._entries[earlier.index], self._entries[touch.index]
        has_kernel = Kind.KERNEL in (first.kind, second.kind)
        is_in_a_row = earlier.index >= self._calls[second.thread].first
        return has_kernel and first.thread == second.thread and is_in_a_row

    def _latest_outside_call(self, touches: list[Touch], touch: Touch) -> list[Touch]:
        """Return the earlier accesses of one lane to compare `touch` with, the latest first.

        Those from the same library call as `touch` are left out, since cuDNN's RNNs access one
        workspace thousands of times in a call.
        """
        end, entry = len(touches), self._entries[touch.index]
        if entry.kind == Kind.KERNEL and self._is_one_library_call(touches[-1], touch):
            end = bisect.bisect_left(touches, self._calls[entry.thread].first, key=_INDEX)
        return touches[max(0, end - _DEEPEST) : end][::-1]

    def _compare(self, block: Block, touch: Touch) -> None:
        """Compare an access with its block's earlier ones, and add unordered pairs as suspects."""
        ours, entry = touch.access, self._entries[touch.index]
        call = self._calls[entry.thread].first if entry.kind == Kind.KERNEL else touch.index
        for lane, touches in block.touches.items():
            if touches[0].index >= call and self._entries[touches[-1].index].thread == entry.thread:
                continue  # all are of this very call into a library
            if lane == touch.lane or self._is_ordered(touches[-1], touch.lane, block.is_foreign):
                continue
            unconfirmed = None
            for earlier in self._latest_outside_call(touches, touch):
                theirs = earlier.access
                if self._is_ordered(earlier, touch.lane, block.is_foreign):
                    break
                both_read = theirs.writes is False and ours.writes is False
                if both_read or self._is_one_library_call(earlier, touch):
                    continue
                collides = _must_collide(theirs, ours, block)
                if collides or self._reads_unwritten(block, earlier, touch):
                    self._prove(earlier, touch, is_reuse=False)
                    unconfirmed = None
                    break
                if not _are_apart(self._entries[earlier.index], self._entries[touch.index]):
                    unconfirmed = unconfirmed or earlier
            if unconfirmed is not None:
                suspect = Suspect("stream-race", unconfirmed.index, touch.index, ours.start, False)
                self.suspects.append(suspect)

    def _reads_unwritten(self, block: Block, earlier: Touch, touch: Touch) -> bool:
        """Return whether a touch reads a new block of which no write is known to be done.

        It then does not matter which of the block's bytes it reads.
        """
        return (
            earlier is block.first_write
            and touch.access.is_real
            and touch.access.writes is False
            and not any(
                self._is_ordered(touches[0], touch.lane, False)
                for touches in block.touches.values()
            )
        )

    def _compare_with_earlier_owners(self, block: Block, touch: Touch) -> None:
        """Compare a block's first use with the last uses of the tensors that had its memory.

        Nothing reads a new block before it is written, so its first use is a write.
        """
        inherited, block.inherited = block.inherited, []
        for earlier, is_polled in inherited:
            if not (
                self._is_ordered(earlier, touch.lane, is_polled or self._is_nccl(earlier))
                or self._is_one_library_call(earlier, touch)
            ):
                self._prove(earlier, touch, is_reuse=True)

    def _is_nccl(self, touch: Touch) -> bool:
        """Return whether an access is by an NCCL collective.

        Torch keeps a collective's tensors allocated until a poll shows that it is done.
        """
        entry = self._entries[touch.index]
        if entry.kind == Kind.KERNEL:
            return self._maker(entry) is Maker.NCCL
        stack = self._recording.stacks[entry.stack]  # on one rank, a collective is a copy
        return not stack or "distributed" in stack[0].file

    def _prove(self, late: Touch, early: Touch, is_reuse: bool) -> None:
        """Add a proven race to `suspects`, and advance the clocks as if its wait were there."""
        address = max(late.access.start, early.access.start)
        self.suspects.append(
            Suspect("stream-race", late.index, early.index, address, True, is_reuse)
        )
        join(self.clocks.lanes[early.lane], self.clocks.lanes[late.lane])


def _must_collide(one: Access, other: Access, block: Block) -> bool:
    """Return whether two accesses are sure to share a byte, and one of them writes.

    Either both extents are known, or one access is the whole block, wherever the other lies in it.
    """
    if not (one.is_real and other.is_real and (one.writes or other.writes)):
        return False
    if one.is_exact and other.is_exact and one.overlaps(other.start, other.stop):
        return True
    return block.is_covered_by(one) or block.is_covered_by(other)


def _are_apart(one: Entry, other: Entry) -> bool:
    """Return whether two launches that did not collide are known to touch different bytes.

    That holds if neither is a kernel, since the driver is told the whole extent of a copy.
    """
    return Kind.KERNEL not in (one.kind, other.kind)


def _weighed(access: Access, block: Block, entry: Entry) -> Access:
    """Return an access, marked as not real if it is too weak to prove a race.

    Libraries clear memory of their own ahead of time, and keep addresses that they never use.
    """
    if block.is_foreign:
        is_evidence = not (access.is_buried or entry.kind == Kind.MEMSET)
    else:
        is_evidence = not access.is_buried or access.start == block.start
    return access if is_evidence else access._replace(is_real=False)
