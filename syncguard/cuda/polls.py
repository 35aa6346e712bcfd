"""Tells a program's own poll of an event from one that torch's allocators make in passing."""

from __future__ import annotations

import functools

from syncguard.base import shared_objects, torch_private


def is_asked_for(callers: bytes) -> bool:
    """Return whether a poll is the program's: none of its native callers allocates memory."""
    return not any(map(_is_allocating, memoryview(callers).cast("P")))


@functools.cache
def _is_allocating(address: int) -> bool:
    return bool(torch_private.ALLOCATING_SYMBOLS.search(shared_objects.symbol_at(address)))
