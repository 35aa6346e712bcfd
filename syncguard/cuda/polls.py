"""Tells a program's own poll of an event from one that torch's allocators make in passing."""

from __future__ import annotations

import ctypes
import functools
import re

_ALLOCATING = re.compile(rb"^_ZN(2at|3c10).*(Allocator|empty_|_pin_memory)")


class _SymbolInfo(ctypes.Structure):
    """The `Dl_info` of dladdr(3)."""

    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def is_asked_for(callers: bytes) -> bool:
    """Given a poll's native return addresses, says no only if one of them lies in an allocation."""
    return not any(map(_is_allocating, memoryview(callers).cast("P")))


@functools.cache
def _is_allocating(address: int) -> bool:
    info = _SymbolInfo()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(info))
    return bool(_ALLOCATING.search(info.name or b""))
