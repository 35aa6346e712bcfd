"""Suppresses the side effects of a replay, such as prints, log calls and file writes.

`fence.py` abandons the replay before any effect that cannot be suppressed here.
"""

from __future__ import annotations

import builtins
import concurrent.futures
import functools
import io
import multiprocessing.queues
import os
import queue
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import FunctionType
from typing import Any

import numpy as np
import torch

from syncguard.base import python_private, stacks, torch_private
from syncguard.base.patching import patched
from syncguard.base.process import is_replaying, own_work
from syncguard.replay import earlier_graphs
from syncguard.replay.fence import Fence
from syncguard.state import files, natives, policy, stop_types
from syncguard.state.snapshot import Snapshot

_KEEP_NO_FILES = ("pathlib", "os", "gzip", "bz2", "lzma", "zipfile", "codecs", "contextlib")
Logged = dict[str, list[Any]]
Patch = tuple[Any, str, Any]


@contextmanager
def isolated(snapshot: Snapshot, fence: Fence) -> Iterator[Logged]:
    """Suppress the side effects of one replay.

    It yields the arguments of the replay's direct calls to loggers, by method name. They are
    compared between replays, and not sent.
    """
    logged: Logged = {}
    patches = [
        *((sys, name, _MutedStream(getattr(sys, name))) for name in ("stdout", "stderr")),
        _muted(sys, "unraisablehook"),  # a finalizer that the fence has stopped
        _muted(torch.profiler.profile, "step"),
        *(_recorded(*method, logged) for method in _logger_methods(snapshot.graph.loggers)),
        *_file_writes_suppressed(fence),
        *_threads_kept_out(fence, snapshot),
        *_native_methods_fenced(fence, snapshot),
        *_scripts_interpreted(fence),
        earlier_graphs.spared(fence, snapshot),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patched(*patch))
        for stream in {sys.__stdout__, sys.__stderr__} - {None}:  # libraries keep these
            stack.enter_context(files.writes_dropped(stream, "the console"))
        if snapshot.shares_autocast_cache:
            stack.enter_context(_autocast_cache_untouched())
        yield logged


@contextmanager
def _autocast_cache_untouched() -> Iterator[None]:
    """Keep a replay from reading, filling or clearing autocast's cache of casts."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with (
            patched(*_muted(torch, "set_autocast_cache_enabled")),
            patched(*_muted(torch, "clear_autocast_cache")),
        ):
            yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


class _MutedStream:
    """A `_MutedStream` wraps stdout or stderr, and drops only the replaying thread's output."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return len(text) if is_replaying() else int(self._stream.write(text) or 0)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        if not is_replaying():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _in_replays(owner: Any, name: str, substitute: Callable[..., Any]) -> Patch:
    """Return a patch of `owner.name` that calls `substitute(original, ...)` in a replay.

    Other threads still call the original.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def switch(*args: Any, **kwargs: Any) -> Any:
        if is_replaying():
            return substitute(original, *args, **kwargs)
        return original(*args, **kwargs)

    return owner, name, switch


def _muted(owner: Any, name: str) -> Patch:
    return _in_replays(owner, name, lambda *_, **__: None)


def _recorded(owner: Any, name: str, logged: Logged) -> Patch:
    def record(_: object, /, *args: Any, **kwargs: Any) -> None:
        logged.setdefault(name, []).append((args, kwargs))

    return _in_replays(owner, name, record)


def _logger_methods(loggers: list[object]) -> list[tuple[Any, str]]:
    """Return the owner and the name of each function that writes to a logger.

    Classes are patched, not instances, to reach the writers that libraries have cached.
    """
    kinds: set[Any] = set()
    pending = list(filter(None, map(stop_types.imported_class, stop_types.logger_types())))
    while pending:
        kinds.add(kind := pending.pop())
        pending += type.__subclasses__(kind)
    for logger in loggers:
        for name in ("_experiment", "experiment"):
            writer = stop_types.namespace_of(logger).get(name)
            if hasattr(writer, "__dict__"):
                kinds.add(type(writer))
    methods = [(kind, name) for kind in kinds for name in _writing_methods(kind)]
    for module in filter(None, map(sys.modules.get, ("wandb", "mlflow"))):
        functions = (name for name, each in vars(module).items() if callable(each))
        methods += [(module, name) for name in functions if _is_logging_function(name)]
    return methods


def _is_logging_function(name: str) -> bool:
    return name in ("log", "alert", "save") or name.startswith(("log_", "set_tag"))


@functools.lru_cache(maxsize=256)
def _writing_methods(kind: type) -> list[str]:
    """Return the names of a logger class's writing methods.

    Those that it inherits from another logger are left out, since they are patched there.
    """
    own = [base for base in kind.__mro__ if base is kind or not stop_types.is_logger(base)]
    names = {name for base in own for name in vars(base) if name.startswith(policy.WRITING)}
    found = {name: next(vars(b)[name] for b in kind.__mro__ if name in vars(b)) for name in names}
    return [name for name, member in found.items() if isinstance(member, FunctionType)]


def _file_writes_suppressed(fence: Fence) -> list[Patch]:
    """Return patches that open the null device for any write, and make no folder."""

    def suppress(effect: str) -> bool:
        if fence.is_in_own_work:
            return False
        if _may_be_remembered():
            fence.give_up(effect, None, None)
        fence.may_wait_in_vain = True
        return True

    def opening(original: Any, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if {"r", "+"} <= set(mode) or isinstance(file, int):
            if not fence.is_in_own_work:
                fence.give_up(policy.FILE.detail, None, None)
        elif "r" not in mode and suppress(policy.FILE.detail):
            file, mode = os.devnull, mode.replace("x", "w")
            kwargs.pop("opener", None)
        opened = original(file, mode, *args, **kwargs)
        return opened if fence.is_in_own_work else fence.adopt(opened)

    def making(original: Any, /, *args: Any, **kwargs: Any) -> None:
        if not suppress("makes a folder"):
            original(*args, **kwargs)

    def saving(original: Any, /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not (isinstance(f, str | os.PathLike) and suppress(policy.FILE.detail)):
            original(obj, f, *args, **kwargs)

    def saving_text(original: Any, /, fname: Any, *args: Any, **kwargs: Any) -> None:
        """Skip `np.savetxt` to a path, since NumPy would look for the file that was never made."""
        if not (isinstance(fname, str | os.PathLike) and suppress(policy.FILE.detail)):
            original(fname, *args, **kwargs)

    accessor = python_private.PATH_ACCESSOR
    of_paths = {"open": opening, "mkdir": making} if accessor else {}
    return [
        *(_in_replays(accessor, name, substitute) for name, substitute in of_paths.items()),
        _in_replays(builtins, "open", opening),
        _in_replays(io, "open", opening),
        _in_replays(os, "mkdir", making),
        _in_replays(torch, "save", saving),
        _in_replays(np, "savetxt", saving_text),
    ]


def _may_be_remembered() -> bool:
    """Return whether the call comes through a library that might keep the null file that it gets.

    That is a service or most of Python's own modules, whose state is not rolled back.
    """
    for frame in stacks.frames():
        module = frame.f_globals.get("__name__")
        if stacks.runs_users_code(frame):
            break
        is_standard = stop_types.is_standard(module) and not stop_types.in_packages(
            module, _KEEP_NO_FILES
        )
        if is_standard or policy.is_service(module):
            return True
    return False


def _threads_kept_out(fence: Fence, snapshot: Snapshot) -> list[Patch]:
    """Return patches that drop a replay's queue puts, and run its pool tasks on its own thread."""

    def put(original: Any, items: Any, /, *args: Any, **kwargs: Any) -> None:
        if fence.is_in_own_work or id(items) in snapshot.graph.excluded:
            original(items, *args, **kwargs)
        else:
            fence.may_wait_in_vain = True

    def submit(original: Any, pool: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
        if fence.is_in_own_work:
            return original(pool, task, *args, **kwargs)
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        on_gpu = torch.cuda.is_initialized()
        with torch.cuda.stream(torch.cuda.default_stream()) if on_gpu else nullcontext():
            try:
                _resolve(future.set_result, task(*args, **kwargs))
            except Exception as error:
                _resolve(future.set_exception, error)
        return future

    def shutdown(original: Any, pool: Any, /, *args: Any, **kwargs: Any) -> None:
        if fence.is_in_own_work:
            original(pool, *args, **kwargs)

    return [
        _in_replays(queue.Queue, "put", put),
        _in_replays(multiprocessing.queues.Queue, "put", put),
        _in_replays(concurrent.futures.ThreadPoolExecutor, "submit", submit),
        _in_replays(concurrent.futures.ThreadPoolExecutor, "shutdown", shutdown),
    ]


@own_work
def _resolve(setter: Callable[[Any], None], outcome: object) -> None:
    setter(outcome)


def _native_methods_fenced(fence: Fence, snapshot: Snapshot) -> list[Patch]:
    """Return patches that give a replay up when it calls a refused native method of torch's.

    Those methods write outside the snapshot, and some Python versions hide them from the fence.
    """

    def refuse(effect: str, original: Any, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (fence.is_in_own_work or id(subject) in snapshot.graph.excluded):
            fence.give_up(effect, None, None)
        return original(subject, *args, **kwargs)

    methods = _refused_methods()
    return [
        _in_replays(kind, name, functools.partial(refuse, what)) for kind, name, what in methods
    ]


@functools.cache
def _refused_methods() -> list[tuple[type, str, str]]:
    return [
        (kind, name, found.rule.detail)
        for kind in torch_private.WRITING_CLASSES
        for name, member in vars(kind).items()
        if (found := natives.refused_code(member))
    ]


def _scripts_interpreted(fence: Fence) -> list[Patch]:
    """Return patches that run TorchScript without its executor.

    The executor fuses a function after a number of calls, which changes its rounding.
    """

    def interpret(original: Any, scripted: Any, /, *args: Any, **kwargs: Any) -> Any:
        if fence.is_in_own_work or not torch_private.is_scripted(scripted):
            return original(scripted, *args, **kwargs)
        return torch_private.interpret(scripted, args, kwargs)

    return [_in_replays(kind, "__call__", interpret) for kind in torch_private.SCRIPT_CALLABLES]
