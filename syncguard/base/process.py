"""The state that all guards in a process share, such as which thread is replaying a step."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch.distributed as dist

_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass
class ProcessState:
    step_thread: int | None = None
    """A replay never leaves the thread that started it."""
    one_check: Any = field(default_factory=threading.Lock)
    """Held for a whole check, which patches the process and rewinds its random generators."""
    crash_is_explained: bool = False
    """A process loses its GPU once, however many guards it has."""
    holds_up_a_rank: Callable[[], bool] = bool
    """Whether another rank waits in a collective that this one has not issued."""
    batches_loaded: int = 0
    """By any DataLoader, while a guard listens."""
    abandoned_rings: list[Any] = field(default_factory=list)
    """Of runs that ended in an error, when the GPU may still have been writing to them."""
    on_new_guard: Callable[[], object] = bool
    """Lets the watch of an unwrapped loop give way to any other guard."""
    has_guard: bool = False
    users_packages: set[str] = field(default_factory=set)
    loops_made: Counter[str] = field(default_factory=Counter)


process = ProcessState()
OWN_WORK: set[int] = set()
"""The code objects, by id, of the functions marked with `own_work`."""

OWN_THREAD = "syncguard"
"""The name of the guard's own threads. A check never holds a thread of this name."""


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_replaying() -> bool:
    """True while this thread runs a step that the guard will undo.

    Use it to skip what cannot be undone, such as sending a message or writing to a database.
    """
    return process.step_thread == threading.get_ident()


@contextmanager
def replaying(active: bool = True) -> Iterator[None]:
    """`active=False` is for the guard's own work in the middle of a replay."""
    before = process.step_thread
    process.step_thread = threading.get_ident() if active else None
    try:
        yield
    finally:
        process.step_thread = before


def own_work(function: _F) -> _F:
    """Mark a function that the guard runs during a replay. The fence lets all its calls pass."""
    OWN_WORK.add(id(function.__code__))
    return function
