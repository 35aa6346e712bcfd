"""What is known to be done before what: a vector clock for each stream, and two for the host.

All threads share the host's clocks, because they can tell one another things unseen. An
allocator's poll succeeds only by luck, so it must not hide a race. It does make the reuse of
memory safe, though, so it advances `polled` and not `waited`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from syncguard.cuda.driver_calls import Flag, Kind
from syncguard.cuda.recording import Entry

Lane = tuple[int, int]
"""A stream, and the number of the graph capture that it is in, or 0."""
Clock = dict[Lane, int]


def join(clock: Clock, other: Clock) -> None:
    for lane, tick in other.items():
        if tick > clock.get(lane, 0):
            clock[lane] = tick


class Clocks:
    """Takes the entries of a recording in their order. What came before it counts as done."""

    def __init__(self, asks_for_poll: Mapping[int, bool]) -> None:
        self.waited: Clock = {}
        self.polled: Clock = {}
        self.lanes: dict[Lane, Clock] = defaultdict(dict)
        self._asks_for_poll = asks_for_poll
        self._events: dict[int, tuple[Clock, int]] = {}
        self._capturing: dict[int, int] = {}
        self._captures = 0
        self._legacy: set[Lane] = set()
        self._blocking: set[Lane] = set()

    def launch(self, entry: Entry) -> tuple[Lane, int]:
        lane = self._lane(entry)
        clock = self.lanes[lane]
        clock[lane] = clock.get(lane, 0) + 1
        return lane, clock[lane]

    def _lane(self, entry: Entry) -> Lane:
        """Brings its clock up to date with all that it follows without being told to."""
        lane = (entry.stream, self._capturing.get(entry.stream, 0))
        clock = self.lanes[lane]
        if not lane[1]:
            join(clock, self.waited)
            if entry.flags & (Flag.LEGACY | Flag.BLOCKING):
                is_legacy = entry.flags & Flag.LEGACY
                (self._legacy if is_legacy else self._blocking).add(lane)
                for other in self._blocking if is_legacy else self._legacy:
                    join(clock, self.lanes[other])
        return lane

    def order(self, entry: Entry) -> None:
        """Take in any entry that is not a launch."""
        kind = entry.kind
        if kind == Kind.RECORD:
            lane = self._lane(entry)
            self._events[entry.a] = dict(self.lanes[lane]), lane[1]
        elif kind == Kind.WAIT:
            clock, capture = self._events.get(entry.a, ({}, 0))
            if capture and capture in self._capturing.values():
                self._capturing[entry.stream] = capture
            join(self.lanes[self._lane(entry)], clock)
        elif kind == Kind.WAIT_ALL:
            join(self.lanes[self._lane(entry)], self._everything())
        elif kind == Kind.SYNC_EVENT:
            self._tell_host(entry, self._events.get(entry.a, ({}, 0))[0])
        elif kind == Kind.SYNC_STREAM:
            self._tell_host(entry, self.lanes[self._lane(entry)])
        elif kind == Kind.SYNC_ALL:
            self._tell_host(entry, self._everything())
        elif kind == Kind.CAPTURE_BEGIN:
            self._capturing[entry.stream] = self._captures = self._captures + 1
        elif kind == Kind.CAPTURE_END:
            ended = self._capturing.get(entry.stream)
            self._capturing = {s: each for s, each in self._capturing.items() if each != ended}

    def _everything(self) -> Clock:
        return {lane: clock.get(lane, 0) for lane, clock in self.lanes.items()}

    def _tell_host(self, entry: Entry, clock: Clock) -> None:
        flags = entry.flags
        is_lucky = flags & Flag.POLL and not self._is_asked_for(entry)
        is_a_free = flags & Flag.IMPLIED and entry.kind == Kind.SYNC_ALL
        if flags & Flag.OWN and not (is_lucky or is_a_free):
            return
        join(self.polled, clock)
        if not (is_lucky or flags & Flag.OWN):
            join(self.waited, clock)

    def _is_asked_for(self, poll: Entry) -> bool:
        if poll.stack:
            return self._asks_for_poll[poll.stack]
        return not poll.flags & (Flag.AUTOGRAD | Flag.BACKGROUND)
