"""Tracks which launches are known to be done, in a vector clock per stream and two for the host.

All threads share the host's clocks, because they can tell one another things unseen. An
allocator's poll succeeds only by luck, so it must not hide a race. It does make the reuse of
memory safe, though, so it advances `polled` and not `waited`.

Some calls may or may not give an order: a host function can tell the host that its stream has got
there, a graph can wait for or record an external event, a wait for a value can be for any write,
and a sync of one context can cover another. *Generous* clocks take all such orders as given, and
*strict* ones take none.
"""

from __future__ import annotations

from collections import defaultdict

from syncguard.cuda.driver_calls import Flag, Kind
from syncguard.cuda.recording import Entry, Recording

StreamLane = tuple[int, int]
"""A lane is a stream, with the number of the graph capture that it is in, or else 0."""
Clock = dict[StreamLane, int]
"""A clock says how many of each lane's launches are known to be done."""


def join(clock: Clock, other: Clock) -> None:
    """Raise each lane's count in `clock`, in place, to at least its count in `other`."""
    for lane, tick in other.items():
        if tick > clock.get(lane, 0):
            clock[lane] = tick


class Clocks:
    """This object tracks which launches each stream and the host know to be done.

    It is given a recording's entries in order. All work from before the recording counts as done.
    """

    def __init__(self, recording: Recording, is_generous: bool = True) -> None:
        self.has_guessed = False
        """Some call so far may or may not order work, so the result depends on `is_generous`."""
        self.waited: Clock = {}
        """This clock counts the launches that the program has waited for on the host."""
        self.polled: Clock = {}
        """This clock counts the launches that the host has seen to be done, if only through an
        allocator's poll.
        """
        self.lanes: dict[StreamLane, Clock] = defaultdict(dict)
        self._recording, self._is_generous = recording, is_generous
        self._contexts: dict[StreamLane, int] = {}
        self._graphs: Clock = {}
        """This clock counts the launches that are done once the CUDA graphs so far have ended."""
        self._unused_events: set[int] = set()
        """Nothing has waited for these events since a stream recorded them, outside any capture."""
        self._events: dict[int, tuple[Clock, int]] = {}
        self._capturing: dict[int, int] = {}
        self._captures = 0
        self._legacy: set[StreamLane] = set()
        self._blocking: set[StreamLane] = set()

    def launch(self, entry: Entry) -> tuple[StreamLane, int]:
        """Count a launch on its lane, and return that lane and the launch's number in it."""
        lane = self._lane(entry)
        clock = self.lanes[lane]
        clock[lane] = clock.get(lane, 0) + 1
        self._contexts[lane] = entry.context
        if entry.flags & Flag.GRAPH and self._guesses():
            for recorded, _ in self._events.values():
                join(clock, recorded)
            join(clock, self._graphs)
            self._graphs = dict(clock)
        return lane, clock[lane]

    def _guesses(self) -> bool:
        """Set `has_guessed`, and return whether to assume that a doubtful call does order work."""
        self.has_guessed = True
        return self._is_generous

    def _lane(self, entry: Entry) -> StreamLane:
        """Return an entry's lane, after advancing that lane's clock for the implicit waits.

        Those are the host's earlier syncs, and the waits between the legacy and blocking streams.
        """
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
        """Update the clocks for an entry other than a launch, such as an event record or a sync."""
        kind = entry.kind
        if kind == Kind.RECORD:
            self._record(entry)
        elif kind == Kind.WAIT and entry.flags & Flag.IMPLIED:  # all of a context's streams wait
            join(self.waited, self._awaited(entry.a) if self._guesses() else {})
        elif kind == Kind.WAIT:
            capture = self._events.get(entry.a, ({}, 0))[1]
            if capture and capture in self._capturing.values():
                self._capturing[entry.stream] = capture
            join(self.lanes[self._lane(entry)], self._awaited(entry.a))
        elif kind == Kind.WAIT_ALL and self._guesses():
            join(self.lanes[self._lane(entry)], self._everything())
        elif kind == Kind.SYNC_EVENT:
            self._tell_host(entry, self._awaited(entry.a))
        elif kind == Kind.SYNC_STREAM and (not entry.flags & Flag.IMPLIED or self._guesses()):
            self._tell_host(entry, self.lanes[self._lane(entry)])
        elif kind == Kind.SYNC_ALL:
            self._tell_host(entry, self._everything(entry.context))
        elif kind == Kind.CAPTURE_BEGIN:
            self._capturing[entry.stream] = self._captures = self._captures + 1
        elif kind == Kind.CAPTURE_END:
            ended = self._capturing.get(entry.stream)
            self._capturing = {
                s: number for s, number in self._capturing.items() if number != ended
            }

    def _record(self, entry: Entry) -> None:
        lane = self._lane(entry)
        is_for_a_context = entry.flags & Flag.IMPLIED
        clock = self._everything() if is_for_a_context else dict(self.lanes[lane])
        self._events[entry.a] = clock, lane[1]
        if lane[1]:
            self._unused_events.discard(entry.a)
        else:
            self._unused_events.add(entry.a)

    def _awaited(self, event: int) -> Clock:
        """Return the clock of the launches that are known to be done after a wait for an event.

        If no unused record of the event goes with the wait, it may be for a record that a CUDA
        graph has made.
        """
        clock = self._events.get(event, ({}, 0))[0]
        if self._graphs and event not in self._unused_events:
            join(clock := dict(clock), self._graphs)
        self._unused_events.discard(event)
        return clock

    def _everything(self, context: int = 0) -> Clock:
        """Return the clock of all launches so far in one CUDA context, or with 0 in every one."""
        everything: Clock = {}
        for lane, its_context in self._contexts.items():
            if context in (0, its_context) or self._guesses():
                join(everything, self.lanes[lane])
        return everything

    def _tell_host(self, entry: Entry, clock: Clock) -> None:
        """Advance the host's clocks after a sync or a poll. The guard's own syncs give no order."""
        flags = entry.flags
        is_lucky = self._recording.is_allocators(entry)
        is_a_free = flags & Flag.IMPLIED and entry.kind == Kind.SYNC_ALL
        if flags & Flag.OWN and not (is_lucky or is_a_free):
            return
        join(self.polled, clock)
        if not (is_lucky or flags & Flag.OWN):
            join(self.waited, clock)
