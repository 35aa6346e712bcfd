"""Whether this thread is replaying a step. A replay never leaves the thread that started it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])

_step_thread: int | None = None
OWN_WORK: set[int] = set()
"""The code objects, by id, of the functions marked with `own_work`."""
one_check = threading.Lock()
"""Held for a whole check, which patches the process and rewinds its random generators."""


def is_replaying() -> bool:
    """True while this thread runs a step that the guard will undo.

    Use it to skip what cannot be undone, such as sending a message or writing to a database.
    """
    return _step_thread is not None and _step_thread == threading.get_ident()


@contextmanager
def replaying(active: bool = True) -> Iterator[None]:
    """`active=False` is for the guard's own work in the middle of a replay."""
    global _step_thread
    before, _step_thread = _step_thread, threading.get_ident() if active else None
    try:
        yield
    finally:
        _step_thread = before


def own_work(function: _F) -> _F:
    """Mark a function that the guard runs during a replay. The fence lets all its calls pass."""
    OWN_WORK.add(id(function.__code__))
    return function
