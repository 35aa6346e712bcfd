"""Lets only one retry on a host fault a GPU at a time. Several faults at once can take it down."""

from __future__ import annotations

import errno
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

NAME = "\0syncguard-retry"
"""Whoever binds this abstract socket has the turn. Unlike a lock file, it needs no permissions
that all users share, and the kernel frees it however its owner ends. Nothing listens on it."""
_LOOKS_EVERY_S = 0.1


@contextmanager
def turn(has_time: Callable[[], bool]) -> Iterator[bool]:
    """Wait until no other retry has the turn, and yield whether that came while there was time."""
    with socket.socket(socket.AF_UNIX) as claim:
        while not (is_ours := _binds(claim)) and has_time():
            time.sleep(_LOOKS_EVERY_S)
        yield is_ours


def _binds(claim: socket.socket) -> bool:
    try:
        claim.bind(NAME)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True
