"""Finds accesses that a flag in GPU memory may order, which the CUDA driver knows nothing of.

A *waiter* is a custom kernel, or a stream's wait for a value. Its *signal* is a launch on another
stream, made earlier or later, that may set the flag. What comes before the signal is then done
before what follows the waiter. A recording cannot tell a flag from other data, so this never clears
a pair of accesses. It only keeps the pair from being called a race.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from syncguard.cuda.driver_calls import Kind
from syncguard.cuda.kernel_arguments import accesses_of
from syncguard.cuda.kernel_names import Maker, maker_of
from syncguard.cuda.recording import Entry, Recording
from syncguard.detectors.recordings.clocks import Clock, Clocks, StreamLane

_FLAG_BYTES = 4096
"""A kernel's flags are taken to lie within this many bytes of one of its pointers.

A larger span would leave more real races unconfirmed. A smaller one could miss a flag, and so call
a correct program racy.
"""


class _Launch(NamedTuple):
    """A `_Launch` is an entry with its lane, and with that lane's clock just after it."""

    entry: Entry
    lane: StreamLane
    clock: Clock

    def precedes(self, other: _Launch) -> bool:
        """Return whether this launch is `other`, or is known to be done before `other` starts."""
        return self.clock[self.lane] <= other.clock.get(self.lane, 0)


class Signals:
    """This object tells whether flags in GPU memory may order two entries of a recording.

    It analyses the recording only when it is first asked.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    @functools.cached_property
    def _launches(self) -> dict[int, _Launch]:
        clocks, launches = Clocks(self._recording), {}
        for index, entry in enumerate(self._recording.entries):
            if entry.kind <= Kind.MEMSET or entry.kind in (Kind.WAIT_ALL, Kind.SIGNAL):
                lane, _ = clocks.launch(entry)
                launches[index] = _Launch(entry, lane, dict(clocks.lanes[lane]))
            else:
                clocks.order(entry)
        return launches

    @functools.cached_property
    def _waiters(self) -> list[int]:
        return [
            index
            for index, entry in enumerate(self._recording.entries)
            if entry.kind == Kind.WAIT_ALL or self._is_custom(entry)
        ]

    def _is_custom(self, entry: Entry) -> bool:
        is_kernel = entry.kind == Kind.KERNEL
        return is_kernel and maker_of(self._recording.kernels[entry.a].name) is Maker.CUSTOM

    def may_order(self, one: int, other: int, address: int) -> bool:
        """Return whether a flag may order two entries that access `address`, either way round."""
        if not self._waiters:
            return False
        first, second = self._launches[one], self._launches[other]
        return self._may_follow(first, second, address) or self._may_follow(second, first, address)

    def _may_follow(self, before: _Launch, after: _Launch, address: int) -> bool:
        """Return whether a flag may make `after` wait for `before`.

        That needs a launch after `before` that may set the flag, and one before `after` that may
        wait for it.
        """
        for waiter in map(self._launches.__getitem__, self._waiters):
            if not waiter.precedes(after) or waiter.precedes(before):
                continue
            if waiter.entry.kind == Kind.WAIT_ALL:
                return True
            flags = [access.start for access in accesses_of(waiter.entry, self._recording)]
            for signal in self._launches.values():
                is_between = before.precedes(signal) and not waiter.precedes(signal)
                if is_between and self._may_set(signal.entry, flags, address):
                    return True
        return False

    def _may_set(self, signal: Entry, flags: list[int], contested: int) -> bool:
        """Return whether a launch may set a flag near one of some addresses.

        A write to the contested memory is no signal, unless it is small enough to be a flag.
        """
        return signal.kind in (Kind.SIGNAL, Kind.WAIT_ALL) or any(
            access.writes is not False
            and (
                access.stop - access.start <= _FLAG_BYTES
                or not access.start <= contested < access.stop
            )
            and any(access.overlaps(flag, flag + _FLAG_BYTES) for flag in flags)
            for access in accesses_of(signal, self._recording)
        )
