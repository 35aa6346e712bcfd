"""gloo aborts a process whose collective meets one of another size, before anything can be said."""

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
