"""Every use of CPython's internals. `tests/test_private_api.py` fails when one moves."""

from __future__ import annotations

import ctypes
import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_ssize_t, c_ulong, c_void_p, py_object
from types import FrameType
from typing import Any

Tracer = Callable[[FrameType, str, Any], Any]


def _api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_allocate = _api("PyMem_Malloc", c_void_p, c_size_t)
_add_reference = _api("Py_IncRef", None, py_object)
_set_async_error = _api("PyThreadState_SetAsyncExc", c_int, c_ulong, c_void_p)


def raise_in_thread(ident: int, kind: type[BaseException] | None) -> None:
    """The thread raises at its next bytecode. None takes back an error that is still pending."""
    _set_async_error(ident, kind and id(kind))


@ctypes.CFUNCTYPE(c_int, py_object, py_object, c_int, c_void_p)
def _call_tracer(tracer: Tracer, frame: FrameType, _event: int, _argument: int) -> int:
    tracer(frame, "", None)
    return 0


def trace_other_threads(tracer: Tracer | None) -> None:
    """Frames that are already running are traced only if their `f_trace` is set too."""
    own = sys.gettrace()
    if sys.version_info >= (3, 12):
        threading.settrace_all_threads(tracer)
    else:
        threading.settrace(tracer)  # type: ignore[arg-type]
        _trace_running_threads(tracer)
    sys.settrace(own)


def _trace_running_threads(tracer: Tracer | None) -> None:
    """One chain of C calls: with no bytecode between them, no thread can end half-way through."""
    first = _api("PyInterpreterState_ThreadHead", c_void_p, c_void_p)
    following = _api("PyThreadState_Next", c_void_p, c_void_p)
    install = _api("_PyEval_SetTrace", c_int, c_void_p, c_void_p, c_void_p)
    function, argument = (ctypes.cast(_call_tracer, c_void_p), id(tracer)) if tracer else (0, 0)
    states: list[int] = []
    calls = itertools.chain(
        map(states.append, map(first, [_api("PyInterpreterState_Get", c_void_p)()])),
        map(states.append, itertools.takewhile(bool, map(following, states))),
        map(install, states, itertools.repeat(function), itertools.repeat(argument)),
    )
    deque(calls, maxlen=0)


class _SetFields(ctypes.Structure):
    """PySetObject, after the object's header."""

    _fields_ = (
        ("fill", c_ssize_t),
        ("used", c_ssize_t),
        ("mask", c_ssize_t),
        ("table", c_void_p),
        ("hash", c_ssize_t),
        ("finger", c_ssize_t),
    )


_SET_ENTRY_BYTES, _SMALL_SET_MASK = 2 * ctypes.sizeof(c_void_p), 7
SetLayout = tuple[int, int, bytes]


def layout_of(target: set[Any]) -> SetLayout:
    """A set's hash table. It decides the order of iteration and of `pop`, and refilling the set
    with the same members gives another."""
    fields = _SetFields.from_address(id(target) + object.__basicsize__)
    table = ctypes.string_at(fields.table, (fields.mask + 1) * _SET_ENTRY_BYTES)
    return fields.fill, fields.finger, table


def restore_layout(target: set[Any], members: list[Any], layout: SetLayout) -> None:
    """`members` are those that the set had when `layout` was taken, and have been kept alive."""
    fill, finger, table = layout
    fields = _SetFields.from_address(id(target) + object.__basicsize__)
    mask = len(table) // _SET_ENTRY_BYTES - 1
    set.clear(target)  # which leaves it with the small table that is part of the object
    address = fields.table if mask == _SMALL_SET_MASK else _allocate(len(table))
    if not address:
        raise MemoryError
    for member in members:
        _add_reference(py_object(member))
    ctypes.memmove(address, table, len(table))
    fields.table, fields.mask = address, mask
    fields.fill, fields.used, fields.finger = fill, len(members), finger
