"""Corrects the timestamps of the CUDA allocator's history to match the recorder's clock.

Torch stamps its history by the processor's counter, and maps that to the system's clock by one
straight line that ends at the present. Whenever NTP adjusts the clock, earlier stamps are off, by
more the older they are. A kernel writes only to memory that is allocated, so the right correction
is the one that puts the most writes between their block's allocation and its free.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from syncguard.cuda.recording import MemoryHistory

_STEPS_NS = (256_000, 32_000, 4_000, 500)
"""The search for the clocks' offset uses these step sizes, in nanoseconds, from coarse to fine. The
offsets tried at each size extend as far as one step of the size before.
"""
_TRIES_EACH_WAY = 8
_MOST_WRITES = 2000
"""At most this many writes are tested, evenly spread, which bounds the time of the search."""
_TIME_BITS = 44  # nearly five hours of nanoseconds


def aligned(history: MemoryHistory, writes: Sequence[tuple[int, int]]) -> MemoryHistory:
    """Return the history with corrected times, given the time and address of each known write."""
    changes = [event for event in history.events if event.action != "free_completed"]
    ranks = {address: rank for rank, address in enumerate({change.address for change in changes})}
    writes = [write for write in writes if write[1] in ranks]
    writes = writes[:: len(writes) // _MOST_WRITES + 1]
    if not writes:
        return history

    def keys(pairs: Sequence[tuple[int, int]]) -> NDArray[np.int64]:
        """Return one number for each time and address, which sorts by address and then by time."""
        since = history.since - (1 << _TIME_BITS - 1)
        return np.array([(ranks[address] << _TIME_BITS) + time - since for time, address in pairs])

    def ages(times: Sequence[int]) -> NDArray[np.float64]:
        """Return how old each time is, from 0 at the history's end to 1 at its start."""
        end = max(history.events[-1].time, writes[-1][0])
        return np.array([end - time for time in times]) / max(end - history.since, 1)

    change_keys = keys([(change.time, change.address) for change in changes])
    order = np.argsort(change_keys, kind="stable")
    change_keys = change_keys[order]
    is_alloc = np.array([changes[index].action == "alloc" for index in order])
    write_keys, write_ages = keys(writes), ages([time for time, _ in writes])

    def strays(offset: int, power: int) -> int:
        """Count the writes that would go to freed memory if shifted by `offset * age**power` ns."""
        shifted = write_keys - (offset * write_ages**power).astype(np.int64)
        latest = np.searchsorted(change_keys, shifted, side="right") - 1
        is_its_own = change_keys[latest] >> _TIME_BITS == shifted >> _TIME_BITS
        following = np.minimum(latest + 1, len(changes) - 1)
        return int(np.where(is_its_own, ~is_alloc[latest], is_alloc[following]).sum())

    def best(power: int) -> tuple[int, int, int]:
        """Search for the clock offset that leaves the fewest writes to freed memory.

        Returns:
            That count, the offset in nanoseconds, and `power`, which is 0 for a constant error and
            1 for an error that grows with age.
        """
        offset = fewest = 0
        for step in _STEPS_NS:
            tried = offset + step * np.arange(-_TRIES_EACH_WAY, _TRIES_EACH_WAY + 1)
            counts = np.array([strays(candidate, power) for candidate in tried.tolist()])
            fewest = int(counts.min())
            offset = int(np.median(tried[counts == fewest]))
        return fewest, offset, power

    _, offset, power = min(best(0), best(1))  # the clock was set, or it has drifted
    shifts = offset * ages([event.time for event in history.events]) ** power
    events = zip(history.events, shifts.tolist(), strict=True)
    return history._replace(
        events=[event._replace(time=event.time + int(by)) for event, by in events]
    )
