"""Protects the open files and mapped arrays that a step reaches.

A replay's writes are dropped, and its reads are rewound.
"""

from __future__ import annotations

import ctypes
import io
import mmap
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from syncguard.base.errors import GUARD_IT, CannotReplay
from syncguard.base.patching import patched
from syncguard.base.process import is_replaying
from syncguard.state import policy
from syncguard.state.containers import Opaque
from syncguard.state.graph_contents import GraphContents
from syncguard.state.natives import Native
from syncguard.state.shared_memory import SharedMappings

_FLAGS_OFFSET = object.__basicsize__ + 6 * ctypes.sizeof(ctypes.c_void_p)
"""An array's flags lie at this offset in its C struct. `PyArray_FLAGS` reads them there, so the
offset is part of NumPy's stable ABI."""
IN_MEMORY = (io.BytesIO, io.StringIO)
ON_DISK = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)


def visit(graph: GraphContents, path: str, file: Any) -> None:
    graph.outside.append(file)
    if graph.data_only or _is_closed(file):
        return
    graph.paths[id(file)] = path
    if isinstance(file, IN_MEMORY):
        graph.holders.append(Opaque(lambda: (file.getvalue(), file.tell()), partial(_refill, file)))
        return
    if file.writable():
        graph.shields.append(lambda: writes_dropped(file, path))
    if not file.readable():
        return
    if (position := _position(file)) is not None:
        graph.rewound_files.add(id(file))
        holder = Opaque(lambda: position, lambda at: _position(file) == at or file.seek(at))
        graph.holders.append(holder)
    else:
        graph.refuse(path, file, "a file that cannot be rewound")


def written_by(file: object, method: Any) -> Native | None:
    """Return a `Native` for a method that writes to or truncates a disk file, or else None.

    The step may have taken the bound method before a replay could replace it.
    """
    if isinstance(raw_file(file), io.FileIO) and method.__name__.startswith(("write", "truncate")):
        return Native(f"io.{method.__name__}", policy.FILE)
    return None


def raw_file(file: object) -> object:
    """Return the file that lies under a file's decoder and its buffer."""
    if isinstance(file, io.TextIOWrapper):
        file = file.buffer
    return getattr(file, "raw", file) if isinstance(file, ON_DISK) else file


def _is_closed(file: Any) -> bool:
    try:
        return bool(file.closed)
    except (ValueError, AttributeError):  # detached, or half made
        return True


def _position(file: Any) -> int | None:
    """Return a file's position, or None for a pipe or a text file that is being iterated over."""
    try:
        return int(file.tell()) if type(file) in ON_DISK and file.seekable() else None
    except OSError:
        return None


def _refill(file: Any, saved: tuple[Any, int]) -> None:
    if file.getvalue() != saved[0]:
        file.seek(0)
        file.truncate()
        file.write(saved[0])
    file.seek(saved[1])


@contextmanager
def writes_dropped(file: Any, path: str) -> Iterator[None]:
    """Drop a replay's writes to a file.

    The methods are set on the file itself, so that C code such as `print` and `pickle.dump` finds
    them too.
    """
    write, writelines, fileno = file.write, file.writelines, file.fileno

    def descriptor() -> int:
        """Return the file's descriptor, or give the replay up if one is running.

        NumPy and Pillow write straight to a descriptor. Standard output and standard error are
        exempt, since theirs is only used to ask for the console's width.
        """
        if is_replaying() and file not in (sys.__stdout__, sys.__stderr__):
            raise CannotReplay(f"the step writes through a file's descriptor ({path})", GUARD_IT)
        return int(fileno())

    with ExitStack() as stack:
        if hasattr(file, "__dict__"):
            for name, replacement in (
                ("write", lambda data: len(data) if is_replaying() else write(data)),
                ("writelines", lambda lines: None if is_replaying() else writelines(lines)),
                ("fileno", descriptor),
            ):
                stack.enter_context(patched(file, name, replacement))
        yield


def _owner_of(values: Any) -> Any:
    while isinstance(values, np.ndarray):
        values = values.base
    return values


def is_mapped(values: np.ndarray, mappings: SharedMappings) -> bool:
    """Return whether an array lies in a file, or in memory that another process may write to."""
    owner = _owner_of(values)
    if isinstance(owner, torch.Tensor):
        return mappings.holds_storage(owner.untyped_storage())
    if isinstance(owner.obj if isinstance(owner, memoryview) else owner, mmap.mmap):
        return True
    return owner is not None and mappings.holds(values.ctypes.data)


def visit_mapped(graph: GraphContents, values: np.ndarray) -> None:
    """Make a memory-mapped array read-only in replays: it is a file, and may not fit in memory."""
    if values.flags.writeable:
        graph.maps_files |= not isinstance(_owner_of(values), torch.Tensor)
        graph.shields.append(lambda: _read_only(values))


@contextmanager
def _read_only(values: np.ndarray) -> Iterator[None]:
    """Make an array read-only until the context ends.

    NumPy's Python API would not make the array of a tensor writable again. Its C API does.
    """
    flags, before = ctypes.c_int.from_address(id(values) + _FLAGS_OFFSET), values.flags.num
    if flags.value != before:
        raise CannotReplay("the step reaches a mapped array that cannot be protected")
    values.flags.writeable = False
    try:
        yield
    finally:
        flags.value = before
