"""Estimates from a recording what removing each host sync would save.

That is seldom the wait itself, which is mostly the GPU's earlier work. Without the sync, the host
could do its next work during that wait. So the saving is the time for which the GPU then stands
idle, if the wait was that long. A line that syncs many times in a row also pays for the host's work
between its syncs, which one sync for all values would not need.

A recording has no times of the GPU's. So idle time counts only where it is certain, and a cost is
too low rather than too high.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

from syncguard.cuda.driver_calls import Flag, Kind
from syncguard.detectors.recordings.timeline import Timeline
from syncguard.replay.plan import Wait

_RECORDING_S = 2e-6
"""Recording a CUDA call takes about this many seconds. The larger figure in `stretches.py` has a
margin, which would lower the cost of a line that syncs hundreds of times.
"""
_LATENCY_S = 30e-6
"""A sync can take this many seconds on an idle GPU. A longer one has waited for work."""
_MOST_LAUNCHES_FOR_A_VALUE = 8
"""A line's repeated syncs count as mergeable only with at most this many launches between two. A
line that launches more does work that would stay if the syncs were removed.
"""


class _HostClock:
    """A `_HostClock` gives each entry the time that it would have had with no guard."""

    def __init__(self, timeline: Timeline) -> None:
        self.seconds: list[float] = []
        self.launches: list[int] = []
        """These are the indices of the entries that are the job's launches, and not the guard's."""
        start, taken = timeline.entries[0].time, 0.0
        for index, entry in enumerate(timeline.entries):
            if entry.kind == Kind.OWN_WORK and not entry.flags & Flag.BACKGROUND:
                taken += (entry.time - entry.a) / 1e9
            elif not entry.flags & Flag.OWN and entry.kind <= Kind.SYNC_ALL:
                taken += _RECORDING_S
                self.launches += [index] * (entry.kind <= Kind.MEMSET)
            self.seconds.append((entry.time - start) / 1e9 - taken)

    def between(self, first: int, last: int) -> float:
        return max(0.0, self.seconds[last] - self.seconds[first])

    def launches_between(self, first: int, last: int) -> list[int]:
        return self.launches[
            bisect.bisect(self.launches, first) : bisect.bisect(self.launches, last)
        ]

    def next_launch(self, index: int) -> int:
        """Return the index of the first launch after entry `index`, or `index` if there is none."""
        place = bisect.bisect(self.launches, index)
        return self.launches[place] if place < len(self.launches) else index


def add_costs(timeline: Timeline, waits: Sequence[Wait]) -> None:
    """Set each host sync's `cost` to the seconds that removing it would save.

    A wait's `position` is the index of its entry.
    """
    clock = _HostClock(timeline)
    idle_until = 0
    for wait, following in reversed(list(itertools.zip_longest(waits, waits[1:]))):
        # If the next wait is short too, the GPU has kept up with the host all the way there.
        if following is None or following.seconds > _LATENCY_S:
            idle_until = clock.next_launch(wait.position)
        idle = clock.between(wait.position, idle_until)
        wait.cost = min(wait.seconds, _LATENCY_S + idle)
        if following is not None and _repeats(timeline, clock, wait, following):
            between = clock.between(wait.position, following.position) - following.seconds
            wait.cost += max(0.0, between)


def _repeats(timeline: Timeline, clock: _HostClock, wait: Wait, following: Wait) -> bool:
    """Return whether two waits in one step, and the few launches between, come from one line."""
    ends = wait.position, following.position
    launches, line = clock.launches_between(*ends), wait.stack[:1]
    if line != following.stack[:1] or len(launches) > _MOST_LAUNCHES_FOR_A_VALUE:
        return False
    is_in_one_step = len(set(map(timeline.latest_step, ends))) == 1
    return is_in_one_step and all(set(line) <= set(timeline.stack(index)) for index in launches)
