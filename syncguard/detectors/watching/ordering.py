"""Finds pairs of accesses to one piece of memory that nothing orders.

A pair is *proven* if both accesses are known to be real, they overlap, and one is known to write.
Any other pair in one block, unless both only read, is unconfirmed. After a proven pair the missing
wait is taken as given, so that one bug does not come back as all that follows from it.
"""

from __future__ import annotations

import itertools
import threading
from typing import NamedTuple

from syncguard.cuda.driver_calls import Flag, Kind
from syncguard.cuda.kernel_arguments import Access, accesses_of
from syncguard.cuda.recording import Entry, Recording
from syncguard.detectors.watching.blocks import Block, Blocks, Touch
from syncguard.detectors.watching.clocks import Clocks, Lane, join
from syncguard.detectors.watching.signals import Signals

_DEEPEST = 64
"""How many unordered accesses to a block, by one stream, a new one is compared with."""
_MOST_STRAYS = 0.02


class Suspect(NamedTuple):
    """`late` and `early` are the indices of two entries, in the order of the program."""

    kind: str
    late: int
    early: int
    address: int
    is_proven: bool
    is_reuse: bool = False


def find_suspects(recording: Recording, reads_kernels: bool = True) -> list[Suspect]:
    """`reads_kernels` may be False where all work is on one stream, to save most of the time."""
    analysis = _Analysis(recording, reads_kernels)
    for index, entry in enumerate(recording.entries):
        analysis.take(index, entry)
    if analysis.strays <= _MOST_STRAYS * analysis.writes:
        signals = Signals(recording)
        return [_unless_signalled(each, signals) for each in analysis.suspects]
    # Kernels seem to write to freed memory, so the system's clock has been set meanwhile.
    return [each._replace(is_proven=each.kind != "stream-race") for each in analysis.suspects]


def _unless_signalled(suspect: Suspect, signals: Signals) -> Suspect:
    is_doubtful = (
        suspect.is_proven
        and suspect.kind == "stream-race"
        and signals.may_order(suspect.late, suspect.early, suspect.address)
    )
    return suspect._replace(is_proven=False) if is_doubtful else suspect


class _Analysis:
    def __init__(self, recording: Recording, reads_kernels: bool) -> None:
        self.suspects: list[Suspect] = []
        self.writes = self.strays = 0
        self._recording, self._entries = recording, recording.entries
        self._reads_kernels = reads_kernels
        self._since = recording.memory.since if recording.memory else 0
        self._clocks, self._blocks = Clocks(recording.asks_for_poll), Blocks(recording.memory)
        self._copies: list[Touch] = []
        """Between the GPU and pinned memory, with the access on the host's side."""
        self._downloads = [
            Access(each.a, each.a + each.c)
            for each in recording.entries
            if each.kind == Kind.COPY and each.flags & Flag.TO_PINNED
        ]
        self._steps = 0
        self._checking: set[int] = set()
        """The threads that are between the start of a check and their next step."""
        self._operators: dict[int, tuple[int, int]] = {}
        """By thread: its latest stack, and the index of the first entry in a row to have it."""

    def take(self, index: int, entry: Entry) -> None:
        kind = entry.kind
        self._blocks.advance(entry.time)
        if (
            not entry.flags & Flag.OWN
            and self._operators.get(entry.thread, (-1,))[0] != entry.stack
        ):
            self._operators[entry.thread] = entry.stack, index
        if kind <= Kind.MEMSET:
            self._launch(index, entry)
        elif kind in (Kind.HOST_READ, Kind.HOST_WRITE, Kind.SOURCE_CHANGED):
            self._host_access(index, entry)
        elif kind == Kind.OWN_WORK:
            self._blocks.forget_fresh(entry.a)
        elif kind == Kind.FREE_ASYNC:
            self._blocks.forget_foreign()
        elif kind == Kind.STEP_START:
            self._steps += 1
            self._checking.discard(entry.thread)
        elif kind == Kind.CHECK:
            self._checking.add(entry.thread)
        else:
            self._clocks.order(entry)

    def _launch(self, index: int, entry: Entry) -> None:
        lane, tick = self._clocks.launch(entry)
        if self._checking and self._may_serve_a_replay(entry):
            return
        if entry.kind == Kind.COPY and not lane[1]:
            if entry.flags & Flag.TO_PINNED:
                self._copies.append(
                    Touch(index, lane, tick, Access(entry.a, entry.a + entry.c, True))
                )
            if entry.flags & Flag.FROM_PINNED:
                self._copies.append(
                    Touch(index, lane, tick, Access(entry.b, entry.b + entry.c, False))
                )
        if not self._reads_kernels or entry.time < self._since:
            return
        fresh = []
        if entry.kind <= Kind.OPAQUE:
            fresh = self._blocks.take_fresh(0 if entry.flags & Flag.LEGACY else entry.stream)
        touched = []
        for access in accesses_of(entry, self._recording):
            if (block := self._block_for(access)) is None:
                continue
            access = _weighed(access, block, entry)
            if fresh and access.writes is None and any(block is each for each in fresh):
                access = access._replace(writes=True, is_real=True)
            touch = Touch(index, lane, tick, access)
            if block.inherited and access.is_real:
                self._compare_with_earlier_owners(block, touch)
            if len(block.touches) > (lane in block.touches):
                self._compare(block, touch)
            touched.append((block, touch))
        for block, touch in touched:
            block.touches.setdefault(lane, []).append(touch)

    def _may_serve_a_replay(self, entry: Entry) -> bool:
        """A library's own thread, such as gloo's, is ordered by the replay's unrecorded waits."""
        stack = self._recording.stacks[entry.stack]
        is_pythons = bool(stack) and stack[-1].file == threading.__file__
        return not is_pythons and entry.thread not in self._checking

    def _block_for(self, access: Access) -> Block | None:
        block = self._blocks.at(access.start)
        self.writes += bool(access.writes)
        if block is not None or access.writes is None or not access.start:
            return block
        if self._blocks.is_torchs(access.start):
            self.strays += access.writes
            return None
        return self._blocks.add_foreign(access)

    def _is_ordered(self, earlier: Touch, lane: Lane, counts_polls: bool) -> bool:
        if earlier.lane[1] != lane[1]:  # what is captured does not run until the graph does
            return True
        if counts_polls and earlier.tick <= self._clocks.polled.get(earlier.lane, 0):
            return True
        return earlier.tick <= self._clocks.lanes[lane].get(earlier.lane, 0)

    def _is_one_operator(self, earlier: Touch, touch: Touch) -> bool:
        """A library such as cuDNN shares a workspace among its streams, in ways of its own."""
        thread = self._entries[touch.index].thread
        is_same_thread = self._entries[earlier.index].thread == thread
        return is_same_thread and earlier.index >= self._operators[thread][1]

    def _compare(self, block: Block, touch: Touch) -> None:
        ours = touch.access
        for touches in block.touches.values():
            unconfirmed = None
            for earlier in itertools.islice(reversed(touches), _DEEPEST):
                theirs = earlier.access
                if self._is_ordered(earlier, touch.lane, block.is_foreign):
                    break
                if theirs.writes is ours.writes is False or self._is_one_operator(earlier, touch):
                    continue
                overlaps = theirs.overlaps(ours.start, ours.stop)
                if overlaps and theirs.is_real and ours.is_real and (theirs.writes or ours.writes):
                    self._prove(earlier, touch, is_reuse=False)
                    unconfirmed = None
                    break
                unconfirmed = unconfirmed or earlier
            if unconfirmed is not None:
                suspect = Suspect("stream-race", unconfirmed.index, touch.index, ours.start, False)
                self.suspects.append(suspect)

    def _compare_with_earlier_owners(self, block: Block, touch: Touch) -> None:
        """Nothing reads a new block before it is written, so its first use is a write."""
        inherited, block.inherited = block.inherited, []
        for earlier, is_polled in inherited:
            if not (
                self._is_ordered(earlier, touch.lane, is_polled or self._is_nccl(earlier))
                or self._is_one_operator(earlier, touch)
            ):
                self._prove(earlier, touch, is_reuse=True)

    def _is_nccl(self, touch: Touch) -> bool:
        """torch keeps a collective's tensors until its watchdog has polled it."""
        entry = self._entries[touch.index]
        if entry.kind == Kind.KERNEL:
            return "nccl" in self._recording.kernels[entry.a].name
        stack = self._recording.stacks[entry.stack]  # on one rank, a collective is a copy
        return not stack or "distributed" in stack[0].file

    def _prove(self, late: Touch, early: Touch, is_reuse: bool) -> None:
        address = max(late.access.start, early.access.start)
        self.suspects.append(
            Suspect("stream-race", late.index, early.index, address, True, is_reuse)
        )
        join(self._clocks.lanes[early.lane], self._clocks.lanes[late.lane])

    def _host_access(self, index: int, entry: Entry) -> None:
        """Pinned memory changes hands after an allocator's poll, so here every poll counts."""
        polled, ours = self._clocks.polled, Access(entry.a, entry.a + entry.c)
        self._copies = [each for each in self._copies if each.tick > polled.get(each.lane, 0)]
        reads = entry.kind == Kind.HOST_READ
        copies = self._copies
        if entry.kind == Kind.SOURCE_CHANGED:
            if self._may_be_downloaded_to(ours):
                return
            # The change may be older than a later upload from the same memory.
            copies = [each for each in copies if self._entries[each.index].time == entry.b]
        for copy in reversed(copies):
            if copy.access.writes == reads and copy.access.overlaps(ours.start, ours.stop):
                kind = "early-host-read" if reads else "early-host-write"
                self.suspects.append(Suspect(kind, copy.index, index, entry.a, True))
                join(polled, self._clocks.lanes[copy.lane])
                return

    def _may_be_downloaded_to(self, source: Access) -> bool:
        """At first, by a download from before the recording."""
        is_early = self._steps < 3 and bool(self._downloads)
        return is_early or any(each.overlaps(source.start, source.stop) for each in self._downloads)


def _weighed(access: Access, block: Block, entry: Entry) -> Access:
    """Libraries clear memory of their own ahead of time, and keep addresses that they never use."""
    if block.is_foreign:
        is_evidence = not (access.is_buried or entry.kind == Kind.MEMSET)
    else:
        is_evidence = not access.is_buried or access.start == block.start
    return access if is_evidence else access._replace(is_real=False)
