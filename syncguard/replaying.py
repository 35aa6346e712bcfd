"""Whether a replay is running, and which threads are part of it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from syncguard import torch_private

_step_thread: int | None = None
_bystanders: frozenset[int | None] = frozenset()


def is_replaying() -> bool:
    """True while the guard runs a step that it will undo.

    Use it to skip what cannot be undone, such as writing a file or sending a message.
    """
    return _step_thread is not None


def on_step_thread() -> bool:
    """Whether this is the thread that replays, or autograd's thread working for it."""
    if _step_thread is None:
        return False
    return threading.get_ident() == _step_thread or torch_private.in_backward()


def caused_by_replay() -> bool:
    """Like `on_step_thread`, but threads that the replay has started count too."""
    return on_step_thread() or (is_replaying() and threading.get_ident() not in _bystanders)


@contextmanager
def replaying() -> Iterator[None]:
    global _step_thread, _bystanders
    _bystanders = frozenset(thread.ident for thread in threading.enumerate())
    _step_thread = threading.get_ident()
    try:
        yield
    finally:
        _step_thread = None
