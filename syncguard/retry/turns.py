"""Lets only one retry on a host fault a GPU at a time, since several faults can take a GPU down."""

from __future__ import annotations

import errno
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

NAME = "\0syncguard-retry"
"""This names the abstract socket that a retry binds as a host-wide lock. Unlike a lock file, it
needs no permissions that all users share, and the kernel frees it however its owner ends. Nothing
listens on it."""
_LOOKS_EVERY_S = 0.1


@contextmanager
def turn(has_time: Callable[[], bool]) -> Iterator[bool]:
    """Hold the host's retry lock, and yield whether it was acquired before the time ran out."""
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
