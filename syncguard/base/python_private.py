"""Every use of CPython's internals. `tests/base/test_private_api.py` fails when one moves."""

from __future__ import annotations

import ctypes
import itertools
import pathlib
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import c_int, c_size_t, c_ssize_t, c_ulong, c_void_p, py_object
from types import CodeType, FrameType
from typing import Any

Watcher = Callable[..., None]
"""Its first argument is the frame, or else its caller is."""
_SPARE_TOOL_IDS = (4, 3)
PROFILES_PYBIND_METHODS = sys.version_info >= (3, 11)
PATH_ACCESSOR = getattr(pathlib, "_normal_accessor", None)
"""Python 3.10's `Path` calls this object's own `open` and `mkdir`."""


def _api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_allocate = _api("PyMem_Malloc", c_void_p, c_size_t)
_add_reference = _api("Py_IncRef", None, py_object)
_set_async_error = _api("PyThreadState_SetAsyncExc", c_int, c_ulong, c_void_p)


def raise_in_thread(ident: int, kind: type[BaseException]) -> None:
    """The thread raises at its next bytecode, once however often this is called before that."""
    _set_async_error(ident, id(kind))


def watching_threads(on_event: Watcher, frames: list[FrameType]) -> ExitStack:
    """Until the stack is closed, any thread calls `on_event` as it starts a Python function, and
    before each bytecode of `frames`, which are running already. This thread may call it too."""
    with ExitStack() as stack:
        if sys.version_info >= (3, 12):
            _monitor(stack, on_event, {frame.f_code for frame in frames})
        else:
            _trace(stack, on_event, frames)
        return stack.pop_all()


def can_watch_threads() -> bool:
    """Before Python 3.12 it takes the place of a debugger's or a coverage tool's trace function."""
    return sys.version_info >= (3, 12) or threading.gettrace() is None


def _monitor(stack: ExitStack, on_event: Watcher, codes: set[CodeType]) -> None:
    monitoring = vars(sys)["monitoring"]
    events = monitoring.events
    tool = next(each for each in _SPARE_TOOL_IDS if monitoring.get_tool(each) is None)
    monitoring.use_tool_id(tool, "syncguard")
    stack.callback(monitoring.free_tool_id, tool)
    for event in (events.PY_START, events.PY_RESUME, events.INSTRUCTION):
        monitoring.register_callback(tool, event, on_event)
        stack.callback(monitoring.register_callback, tool, event, None)
    monitoring.set_events(tool, events.PY_START | events.PY_RESUME)
    stack.callback(monitoring.set_events, tool, 0)
    # Python 3.12 forgets instruction events that were set while there was one tool, as soon as
    # there are two. So the tool that the fence will use is there already.
    sys.setprofile(lambda *_: None)
    try:
        for code in codes:
            monitoring.set_local_events(tool, code, events.INSTRUCTION)
            stack.callback(monitoring.set_local_events, tool, code, 0)
    finally:
        sys.setprofile(None)


def _trace(stack: ExitStack, on_event: Watcher, frames: list[FrameType]) -> None:
    for frame in frames:
        frame.f_trace_opcodes = True
        stack.callback(setattr, frame, "f_trace_opcodes", False)
    own = sys.gettrace()
    stack.callback(sys.settrace, own)
    stack.callback(_trace_running_threads, None)
    stack.callback(threading.settrace, None)
    threading.settrace(on_event)
    _trace_running_threads(on_event)
    sys.settrace(own)


@ctypes.CFUNCTYPE(c_int, py_object, py_object, c_int, c_void_p)
def _call_tracer(on_event: Watcher, frame: FrameType, _event: int, _argument: int) -> int:
    on_event(frame)
    return 0


def _trace_running_threads(tracer: Watcher | None) -> None:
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
