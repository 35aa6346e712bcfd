"""Tells whether an event query (a poll) came from the program or from one of torch's allocators."""

from __future__ import annotations

import functools

from syncguard.base import shared_objects, torch_private


def is_asked_for(callers: bytes) -> bool:
    """Return whether an event query is the program's: no native caller of it is an allocator."""
    return not any(map(_is_allocating, memoryview(callers).cast("P")))


@functools.cache
def _is_allocating(address: int) -> bool:
    return bool(torch_private.ALLOCATING_SYMBOLS.search(shared_objects.symbol_at(address)))
