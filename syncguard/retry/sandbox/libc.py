"""Calls functions of the C library, and raises `OSError` when one fails."""

from __future__ import annotations

import ctypes
import os

_library = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> int:
    """Call a function that returns -1 on failure. Integers are passed as whole words."""
    function = getattr(_library, name)
    function.restype = ctypes.c_long if name in ("syscall", "ptrace") else ctypes.c_int
    ctypes.set_errno(0)
    result = function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result == -1 and (number := ctypes.get_errno()):
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return int(result)


def prctl(option: int, *values: object) -> None:
    """Set an option of this process. The kernel wants the unused arguments to be zero."""
    call("prctl", option, *(*values, 0, 0, 0, 0)[:4])
