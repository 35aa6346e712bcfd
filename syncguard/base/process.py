"""Holds the state that all guards in a process share, such as which thread is replaying."""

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
    """This class holds the state that all guards share. Its only instance is `process`."""

    step_thread: int | None = None
    """This is the id of the thread that is running a replay, or None. A replay never leaves the
    thread that started it."""
    one_check: Any = field(default_factory=threading.Lock)
    """This lock lets only one check run at a time, since a check patches the process and rewinds
    its random number generators."""
    crash_is_explained: bool = False
    """This says whether a guard has reported the loss of the GPU, which is reported only once
    however many guards there are."""
    holds_up_a_rank: Callable[[], bool] = bool
    """This function returns whether another rank waits in a collective that this rank has not
    issued."""
    batches_loaded: int = 0
    """This counts the batches that any DataLoader has returned while a guard was running."""
    abandoned_rings: list[Any] = field(default_factory=list)
    """These are the breadcrumb rings of failed runs, kept since the GPU may still write to them."""
    on_new_guard: Callable[[], object] = bool
    """This callback runs whenever a guard starts, so that the automatic guard of a loop that the
    program did not wrap can stop."""
    has_guard: bool = False
    """This says whether the program has started a guard of its own. If so, loops that it did not
    wrap get no automatic guard."""
    users_packages: set[str] = field(default_factory=set)
    """These packages define a step, and so count as the user's code even if pip installed them."""
    loops_made: Counter[str] = field(default_factory=Counter)
    """This counts the loops created under each name, so that each loop can get a distinct name."""


process = ProcessState()
OWN_WORK: set[int] = set()
"""These are the ids of the code objects of the functions that are marked with `own_work`."""

OWN_THREAD = "syncguard"
"""This is the name of the guard's own threads. A check never pauses a thread of this name."""


def has_ranks() -> bool:
    """Return whether this process is one of several ranks."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_replaying() -> bool:
    """Return whether this thread is running a step that the guard will undo.

    Use it to skip what cannot be undone, such as sending a message or writing to a database.
    """
    return process.step_thread == threading.get_ident()


@contextmanager
def replaying(active: bool = True) -> Iterator[None]:
    """Mark this thread as replaying while a block runs.

    `active=False` lifts the mark, for the guard's own work in the middle of a replay.
    """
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
