"""Holds every use of CPython's internals. `tests/base/test_private_api.py` fails if one moves."""

from __future__ import annotations

import ctypes
import functools
import importlib
import itertools
import pathlib
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection
from contextlib import ContextDecorator, ExitStack
from ctypes import c_int, c_ulong, c_void_p, py_object
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from syncguard.base.torch_private import never_compiled

ThreadHook = Callable[..., None]
"""A `ThreadHook` is a function that each hooked thread calls as it runs. Its first argument is the
running frame, or from Python 3.12 that frame's code object."""
_SPARE_TOOL_IDS = (4, 3, 2)
_TP_CALL, _TP_DEALLOC, _TP_INIT, _TP_NEW, _TP_TRAVERSE = 50, 52, 60, 65, 71
IMPORTS_A_MODULE = vars(importlib._bootstrap)["_load_unlocked"].__code__  # type: ignore[attr-defined]
"""This is the code object of importlib's function that runs a module's code, given its `spec`. A
repeated import skips that function."""
ENTROPY: tuple[Any, str] = (random, "_urandom")
"""This is the owner and name of the function that supplies random bytes to `secrets` and to
unseeded NumPy generators."""
PATH_ACCESSOR = getattr(pathlib, "_normal_accessor", None)
"""This is the object whose `open` and `mkdir` Python 3.10's `Path` calls, or None from 3.11 on."""

_DECORATED = ContextDecorator()(print).__code__
"""Every function that a context manager has decorated runs this code."""

THREAD_HANDLES = ("_tstate_lock", "_handle", "_os_thread_handle", "_stderr", "_invoke_excepthook")
"""These are the attributes in which a `Thread` keeps interpreter internals, such as its OS handle.
Which ones exist depends on the Python version."""

WEAK_CALLBACKS = ("remove", "_remove")
"""These are the names of the callbacks with which weak containers drop dead references."""


def _api(name: str, result: Any, *arguments: Any) -> Any:
    """Return a function of Python's C API, which is called with the GIL held."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


function_address = _api("PyCFunction_GetFunction", c_void_p, py_object)
"""This returns the address of the machine code behind a built-in function."""
_slot = _api("PyType_GetSlot", c_void_p, py_object, c_int)
_set_async_error = _api("PyThreadState_SetAsyncExc", c_int, c_ulong, c_void_p)
_thread_state = _api("PyThreadState_Get", c_void_p)
if sys.version_info >= (3, 11):
    _pause_tracing = _api("PyThreadState_EnterTracing", None, c_void_p)
    _resume_tracing = _api("PyThreadState_LeaveTracing", None, c_void_p)
else:
    _pause_tracing = _resume_tracing = bool


def call_untraced(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function unseen by this thread's profile and trace functions, from Python 3.11 on."""
    state = _thread_state()
    try:
        _pause_tracing(state)
        return function(*args)
    finally:
        _resume_tracing(state)


def spare_generator(function: FunctionType) -> object:
    """Return the unused generator of the `contextmanager` that decorates a function, or None.

    That generator never runs, since each call of the decorated function gets a new one.
    """
    if function.__code__ is not _DECORATED or function.__closure__ is None:
        return None
    manager = function.__closure__[_DECORATED.co_freevars.index("self")].cell_contents
    return getattr(manager, "gen", None) if type(manager).__module__ == "contextlib" else None


def is_native_class(kind: type) -> bool:
    """Return whether a class was defined in native code, and not in Python.

    All classes defined in Python share one `tp_traverse`.
    """
    return bool(_slot(kind, _TP_TRAVERSE) != _slot(InstructionHook, _TP_TRAVERSE))


def addresses_in(kind: type) -> list[int]:
    """Return the addresses of a native class and of its dealloc, new, init and call functions."""
    slots = (_slot(kind, slot) for slot in (_TP_DEALLOC, _TP_NEW, _TP_INIT, _TP_CALL))
    return [id(kind), *filter(None, slots)]


def has_lost_members(target: set[Any]) -> bool:
    """Return whether a set's hash table still has slots that mark removed members.

    The set's first field counts those slots together with the live ones.
    """
    taken = ctypes.c_ssize_t.from_address(id(target) + object.__basicsize__)
    return taken.value != set.__len__(target)


def leak(value: object) -> None:
    """Keep an object alive for good, even while the interpreter shuts down.

    Once CUDA has failed, freeing pinned memory that a copy has used aborts the process.
    """
    ctypes.pythonapi.Py_IncRef(py_object(value))


def raise_in_thread(ident: int, kind: type[BaseException]) -> None:
    """Make a thread raise at its next bytecode. Several calls before then raise only once."""
    _set_async_error(ident, id(kind))


def hooking_threads(on_event: ThreadHook, frames: list[FrameType]) -> ExitStack:
    """Have every thread call `on_event` as it runs, until the returned stack is closed.

    A thread calls it as it starts a Python function, and before each bytecode of `frames`, which
    are running already. This thread may call it too.
    """
    with ExitStack() as stack:
        if sys.version_info >= (3, 12):
            _monitor(stack, on_event, {frame.f_code for frame in frames})
        else:
            _trace(stack, on_event, frames)
        return stack.pop_all()


def can_hook_threads() -> bool:
    """Return whether `hooking_threads` would leave debuggers and coverage tools in place.

    Before Python 3.12 it replaces their trace function.
    """
    return sys.version_info >= (3, 12) or threading.gettrace() is None


def _take_tool(stack: ExitStack, on_event: ThreadHook, *events: int) -> int:
    """Register a callback under a free `sys.monitoring` tool id, and return that id."""
    monitoring = vars(sys)["monitoring"]
    tool = next(spare for spare in _SPARE_TOOL_IDS if monitoring.get_tool(spare) is None)
    monitoring.use_tool_id(tool, "syncguard")
    stack.callback(monitoring.free_tool_id, tool)
    for event in events:
        monitoring.register_callback(tool, event, on_event)
        stack.callback(monitoring.register_callback, tool, event, None)
    return tool


def _monitor(stack: ExitStack, on_event: ThreadHook, codes: set[CodeType]) -> None:
    """Make all threads call `on_event` through `sys.monitoring`, which Python has from 3.12."""
    monitoring = vars(sys)["monitoring"]
    events = monitoring.events
    tool = _take_tool(stack, on_event, events.PY_START, events.PY_RESUME, events.INSTRUCTION)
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


def _trace(stack: ExitStack, on_event: ThreadHook, frames: list[FrameType]) -> None:
    """Make all other threads call `on_event` as their trace function, for Python before 3.12."""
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
def _call_tracer(on_event: ThreadHook, frame: FrameType, _event: int, _argument: int) -> int:
    on_event(frame)
    return 0


def _trace_running_threads(tracer: ThreadHook | None) -> None:
    """Set the trace function of every running thread, or with None clear it.

    This is one chain of C calls. With no bytecode between them, no thread can end half-way through.
    """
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


class InstructionHook:
    """This object calls a function, which may raise, just before chosen bytecode instructions."""

    def __init__(self, on_instruction: Callable[[CodeType, int], None]) -> None:
        self._on_instruction = on_instruction
        self._undo = ExitStack()
        self._tool: int | None = None
        self._codes: set[int] = set()
        self._tracer: Any = None

    def cover(self, frame: FrameType, lines: Collection[int | None]) -> None:
        """Call `on_instruction` before a frame's instructions, at least those on `lines`."""
        if sys.version_info >= (3, 12):
            self._monitor(frame.f_code)
            return
        if self._tracer is None:
            outer = sys.gettrace()  # one that is written in C would not call a frame's `f_trace`
            self._tracer = outer if isinstance(outer, FunctionType | MethodType) else _no_tracing
            self._undo.callback(sys.settrace, outer)
            sys.settrace(self._tracer)
        self._attach(frame, lines, frame.f_trace)

    def close(self) -> None:
        self._undo.close()
        self._codes.clear()
        self._tool = self._tracer = None

    def _monitor(self, code: CodeType) -> None:
        monitoring = vars(sys)["monitoring"]
        if self._tool is None:
            self._tool = _take_tool(self._undo, self._on_instruction, monitoring.events.INSTRUCTION)
        if id(code) not in self._codes:
            self._codes.add(id(code))
            monitoring.set_local_events(self._tool, code, monitoring.events.INSTRUCTION)
            self._undo.callback(monitoring.set_local_events, self._tool, code, 0)

    def _attach(self, frame: FrameType, lines: Collection[int | None], inner: Any) -> None:
        frame.f_trace = _FrameTracer(self._trace, lines, inner)
        frame.f_trace_opcodes = frame.f_lineno in lines

    @never_compiled
    def _trace(self, lines: Any, inner: Any, frame: Any, event: str, argument: object) -> None:
        if event == "line":
            frame.f_trace_opcodes = frame.f_lineno in lines
        if event == "opcode":
            try:
                self._on_instruction(frame.f_code, frame.f_lasti)
            except BaseException:
                frame.f_trace.when_dropped = functools.partial(self._resume, frame, lines, inner)
                raise
        elif inner is not None:
            inner(frame, event, argument)

    @never_compiled
    def _resume(self, frame: FrameType, lines: Collection[int | None], inner: Any) -> None:
        sys.settrace(self._tracer)
        self._attach(frame, lines, inner)


class _FrameTracer(functools.partial[None]):
    """This is a frame's trace function, which calls `when_dropped` once Python discards it.

    Python stops tracing when a trace function raises, and drops it. The frame's `finally` blocks
    are yet to run at that point, so `when_dropped` resumes the tracing.
    """

    when_dropped: Callable[[], object] = bool

    @never_compiled
    def __del__(self) -> None:
        self.when_dropped()


@never_compiled
def _no_tracing(*_: object) -> None:
    pass
