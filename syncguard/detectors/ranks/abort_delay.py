"""This module delays the process's death by SIGABRT, so that the rank can post its position.

gloo aborts a process at once when its collective meets one of another size. That rank has not
stalled, so it has written no position file, and `syncguard report` would have nothing to compare.
The delay lets its tracker post the position, as in examples/one_rank_logs.py.
"""

from __future__ import annotations

import ctypes
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def aborts_delayed() -> Iterator[None]:
    """Let other threads run for 6 s after an abort, unless the program handles SIGABRT itself.

    The handler is libc's `sleep`, which takes the signal's number for its seconds. Unlike one in
    Python it needs no lock, so the process is sure to end.
    """
    if sys.platform != "linux":
        yield
        return
    libc, action = ctypes.CDLL(None), (ctypes.c_void_p * 32)()  # a sigaction, the handler first
    sleep = ctypes.cast(libc.sleep, ctypes.c_void_p)

    def replace(old: int | None, new: ctypes.c_void_p | None) -> None:
        if not libc.sigaction(int(signal.SIGABRT), None, action) and action[0] == old:
            libc.signal(int(signal.SIGABRT), new)

    replace(None, sleep)
    try:
        yield
    finally:
        replace(sleep.value, None)
