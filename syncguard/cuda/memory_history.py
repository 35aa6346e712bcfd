"""Records and reads the caching allocator's history, which locates each block of GPU memory."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.base.patching import patched
from syncguard.cuda.recording import MemoryEvent, MemoryHistory

_FEWEST_ENTRIES, _MOST_ENTRIES = 1 << 14, 1 << 18
_ACTIONS = ("alloc", "free_requested", "free_completed")
_GONE = ("segment_free", "segment_unmap")


class HistoryKeeper:
    """This object keeps the allocator's history on, unless the program wants it for itself.

    A process has only one history.
    """

    def __init__(self) -> None:
        self._capacity, self._is_ours = _FEWEST_ENTRIES, False
        self._started_at = 0
        self._patches = ExitStack()

    def _start_afresh(self) -> None:
        torch_private.keep_memory_history(self._capacity)
        self._started_at = time.time_ns()

    def start(self) -> None:
        if self._is_ours or torch.cuda.get_allocator_backend() != "native":
            return
        if not torch_private.has_memory_history():
            self._start_afresh()
            self._is_ours = True
            for name in torch_private.MEMORY_HISTORY_SWITCHES:
                giving_way = self._giving_way(getattr(torch.cuda.memory, name))
                self._patches.enter_context(patched(torch.cuda.memory, name, giving_way))

    def _giving_way(self, switch: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(switch)
        def giving_way(*args: Any, **kwargs: Any) -> Any:
            self.stop()
            return switch(*args, **kwargs)

        return giving_way

    def stop(self) -> None:
        self._patches.close()
        if self._is_ours:
            self._is_ours = False
            torch_private.keep_memory_history(0)

    def make_room(self, entries: int) -> None:
        """Make the allocator's history fit `entries` entries, up to a cap. Growing restarts it.

        The time to read the history rises with its length, so it grows only when it must.
        """
        if self._capacity < min(entries, _MOST_ENTRIES):
            self._capacity = min(2 * entries, _MOST_ENTRIES)
            if self._is_ours:
                self._start_afresh()

    def read(self, since: int) -> MemoryHistory | None:
        """Return the allocator's history from `since` (ns), or None unless the guard owns it."""
        if not self._is_ours:
            return None
        since = max(since, self._started_at)
        return history_from(torch_private.memory_snapshot(), since, self._capacity)


def history_from(snapshot: dict[str, Any], since: int, capacity: int) -> MemoryHistory:
    """Build a `MemoryHistory` from an allocator snapshot, working back from the blocks in use."""
    traces = snapshot["device_traces"]
    since = max(
        [since, *(1000 * trace[0]["time_us"] for trace in traces if len(trace) >= capacity)]
    )
    segments = {(segment["address"], segment["total_size"]) for segment in snapshot["segments"]}
    blocks = {
        block["address"]: block["requested_size"]
        for segment in snapshot["segments"]
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    }
    events = []
    for trace in traces:
        for change in reversed(trace):
            when, action = 1000 * change["time_us"], change["action"]
            if when < since:
                break
            if action in _ACTIONS:
                events.append(
                    MemoryEvent(when, action, change["addr"], change["size"], change["stream"])
                )
            if action == "alloc":
                blocks.pop(change["addr"], None)
            elif action == "free_requested":
                blocks[change["addr"]] = change["size"]
            elif action in _GONE:
                segments.add((change["addr"], change["size"]))
    events.reverse()
    events.sort(key=lambda event: event.time)
    return MemoryHistory(since, sorted(blocks.items()), _without_pools(segments, snapshot), events)


def _without_pools(
    segments: set[tuple[int, int]], snapshot: dict[str, Any]
) -> list[tuple[int, int]]:
    """Return the segments that lie outside the pools of CUDA graphs.

    A graph's outputs are rebuilt on its pool's memory, and the allocator is not told.
    """
    pools = [
        (segment["address"], segment["address"] + segment["total_size"])
        for segment in snapshot["segments"]
        if any(segment["segment_pool_id"])
    ]
    return sorted(
        (address, size)
        for address, size in segments
        if not any(address < stop and start < address + size for start, stop in pools)
    )
