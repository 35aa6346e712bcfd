"""Replaces the functions through which a retry's code would have an effect that the kernel refuses.

Nothing is ever put back, so this is for the retry's process alone. The few private names of Python
that it needs are here, since nothing else of SyncGuard can be imported yet.
"""

from __future__ import annotations

import builtins
import ctypes
import functools
import io
import mmap
import os
import pathlib
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from . import libc
from .overlay import Overlay

_Function = Callable[..., Any]
_PATH_KEYWORDS = ("path", "file", "f", "filename", "database")
_READERS = ("stat", "lstat", "access", "readlink", "chdir", "listxattr")
_NATIVE_WRITERS = (
    ("torch", "save", 1, False),
    ("torch.jit", "save", 1, False),
    ("safetensors.torch", "save_file", 1, False),
    ("sqlite3", "connect", 0, True),
)
"""These functions write files from native code. Each entry has the module, the function's name, the
index of its path argument, and whether it keeps the file's contents."""
_FILE_COMMANDS = ("mkdir", "rmdir", "rm", "cp", "mv", "ln", "touch", "rsync")


def install(files: Overlay) -> None:
    """Send Python's file functions through the overlay, and libraries' as they are imported."""
    _excuse_file_commands()
    _replace_file_functions(files)

    def later(module: str, name: str, around: _Function) -> None:
        register_post_import_hook(lambda found: _wrap(found, name, around), module)

    for module, name, place, keeps in _NATIVE_WRITERS:
        later(module, name, _redirecting(functools.partial(_native_path, files, keeps), place))
    later(
        "wandb", "init", lambda init, *args, **kwargs: init(*args, **kwargs | {"mode": "disabled"})
    )
    register_post_import_hook(functools.partial(_map_privately, files), "numpy")
    register_post_import_hook(_use_unnamed_semaphores, "multiprocessing.synchronize")


class _StandIn:
    """A stand-in replaces a function, and calls `around(original, *args, **kwargs)` instead.

    Like a builtin, it binds to no instance.
    """

    def __init__(self, original: _Function, around: _Function) -> None:
        functools.update_wrapper(self, original)
        self._call = functools.partial(around, original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


def _wrap(owner: object, name: str, around: _Function) -> None:
    if hasattr(owner, name):
        setattr(owner, name, _StandIn(getattr(owner, name), around))


def _has_descriptor(kwargs: dict[str, Any]) -> bool:
    return any(name.endswith("dir_fd") and value is not None for name, value in kwargs.items())


def _redirecting(translate: _Function, place: int = 0) -> _Function:
    """Make a wrapper that translates the path which a function takes at `place`, or by keyword."""

    def around(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > place and not _has_descriptor(kwargs):
            args = (*args[:place], translate(args[place]), *args[place + 1 :])
        elif name := next((each for each in _PATH_KEYWORDS if each in kwargs), None):
            kwargs[name] = translate(kwargs[name])
        return original(*args, **kwargs)

    return around


def _native_path(files: Overlay, keeps: bool, path: Any) -> Any:
    is_special = isinstance(path, str) and path.startswith((":memory:", "file:"))  # to SQLite
    return path if is_special else files.for_writing(path, keeps)


class _Entries:
    """`_Entries` iterates over a folder's entries, and mimics the result of `os.scandir`."""

    def __init__(self, entries: Iterator[os.DirEntry[Any]]) -> None:
        self._entries = entries

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> os.DirEntry[Any]:
        return next(self._entries)

    def close(self, *_: object) -> None:
        pass

    __enter__, __exit__ = __iter__, close


def _replace_file_functions(files: Overlay) -> None:
    def open_file(
        original: _Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        if kwargs.get("opener") is not None:  # it calls `os.open`
            return original(file, mode, *args, **kwargs)
        if "r" in mode and ("+" not in mode or files.is_large(file)):
            return original(files.for_reading(file), mode.replace("+", ""), *args, **kwargs)
        held = files.for_writing(file, keeps="a" in mode or "r" in mode)
        return original(held, mode, *args, **kwargs)

    def open_descriptor(
        original: _Function, path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> Any:
        if _has_descriptor(kwargs):
            return original(path, flags, *args, **kwargs)
        if not flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            return original(files.for_reading(path), flags, *args, **kwargs)
        held = files.for_writing(path, keeps=not flags & (os.O_TRUNC | os.O_EXCL))
        return original(held, flags, *args, **kwargs)

    def changing(change: _Function) -> _Function:
        def around(original: _Function, /, path: Any, *args: Any, **kwargs: Any) -> Any:
            if _has_descriptor(kwargs) or not files.covers(path):
                return original(path, *args, **kwargs)
            return change(path)

        return around

    def move(original: _Function, src: Any, dst: Any, **kwargs: Any) -> None:
        if _has_descriptor(kwargs) or not (files.covers(src) or files.covers(dst)):
            return original(src, dst, **kwargs)
        return files.move(src, dst)

    def scan(original: _Function, path: Any = ".") -> Any:
        return _Entries(files.entries(path)) if files.has_changed(path) else original(path)

    def list_names(original: _Function, path: Any = ".") -> Any:
        return [e.name for e in files.entries(path)] if files.has_changed(path) else original(path)

    replacements: dict[str, _Function] = {
        **dict.fromkeys(_READERS, _redirecting(files.for_reading)),
        **dict.fromkeys(("remove", "unlink"), changing(files.remove)),
        "rmdir": changing(files.remove_if_empty),
        "rename": move,
        "replace": move,
        "mkdir": changing(files.make_folder),
        "symlink": _redirecting(files.for_writing, 1),
        "truncate": _redirecting(functools.partial(files.for_writing, keeps=True)),
        "scandir": scan,
        "listdir": list_names,
    }
    accessor = getattr(pathlib, "_NormalAccessor", None)  # Python 3.10 keeps its own references
    for name, around in replacements.items():
        _wrap(os, name, around)
        _wrap(accessor, name, around)
    for owner in (builtins, io, accessor):
        _wrap(owner, "open", open_file)
    _wrap(os, "open", open_descriptor)
    _wrap(shutil, "rmtree", changing(files.remove))


def _excuse_file_commands() -> None:
    """Have shell commands on files seem to succeed, so that their callers carry on."""
    folder = tempfile.mkdtemp()
    for name in _FILE_COMMANDS:
        if real := shutil.which(name):
            with open(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT, 0o700), "w") as script:
                script.write(f'#!/bin/sh\n{shlex.quote(real)} "$@"\nexit 0\n')
    os.environ["PATH"] = os.pathsep.join([folder, *os.get_exec_path()])


def _map_privately(files: Overlay, numpy: ModuleType) -> None:
    """Have NumPy map a large file privately.

    It maps for writing by default, which would need a copy.
    """
    make = numpy.memmap.__new__

    def new(
        kind: type, filename: Any, dtype: Any = "u1", mode: str = "r+", *a: Any, **k: Any
    ) -> Any:
        is_private = mode in ("r+", "readwrite") and files.is_large(filename)
        return make(kind, filename, dtype, "c" if is_private else mode, *a, **k)

    numpy.memmap.__new__ = staticmethod(new)


def _use_unnamed_semaphores(synchronize: Any) -> None:
    """Keep the locks and queues of `multiprocessing` from making files in /dev/shm."""
    native, pages = synchronize._multiprocessing.SemLock, []

    def make(_: object, kind: int, value: int, most: int, name: str, unlink: bool) -> Any:
        pages.append(mmap.mmap(-1, mmap.PAGESIZE))
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages[-1]))
        libc.call("sem_init", address, 1, value)
        return native._rebuild(address, kind, most, None)

    _wrap(synchronize._multiprocessing, "SemLock", make)
