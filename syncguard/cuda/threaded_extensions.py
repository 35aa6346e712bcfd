"""Finds the extensions that would deadlock on an operator which passes through Python.

Such an operator needs the GIL. An extension's function keeps the GIL unless it was told otherwise,
so if it waits for a thread of its own that calls the operator, neither can go on.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from typing import Any

import torch

from syncguard.base.patching import patched
from syncguard.base.torch_private import ALLOCATOR_SYMBOL

# These are the entry points of pthreads, C11, std::thread, Boost, OpenMP, TBB and torch's pools.
_STARTS_THREADS = re.compile(
    rb"pthread_create|thrd_create|start_thread|GOMP_parallel|__kmpc_fork_call|_ZN3tbb"
    rb"|invoke_parallel|intraop_launch|_ZN2at6launch|ThreadPool"
)
_TORCH_FOLDER = os.path.join(os.path.realpath(os.path.dirname(torch.__file__)), "")
_TORCH_LIBRARY = re.compile(r"lib(torch(_cpu|_cuda|_python)?|c10(_cuda)?)\.so")
"""This matches the file names of torch's own libraries, which conda installs outside its folder."""


def find() -> str:
    """Return the file name of a loaded extension that links torch and starts threads, or ""."""
    mapped = re.findall(rb" (/.*\.so[.\d]*)$", Path("/proc/self/maps").read_bytes(), re.MULTILINE)
    symbols = {
        os.path.basename(file): names
        for file in map(os.fsdecode, set(mapped))
        if (names := _symbols_if_it_links_torch(file))
    }
    threaded = [name for name, names in symbols.items() if _STARTS_THREADS.search(names)]
    for name, names in symbols.items():
        links_one = any(os.fsencode(library) in names for library in threaded)
        if b"PyInit_" in names and b"libtorch_python" in names and (name in threaded or links_one):
            return name
    return ""


@functools.cache
def _symbols_if_it_links_torch(file: str) -> bytes:
    """Return a shared object's dynamic string table if it links torch, or else b"".

    The table lists its exported and imported symbols and its libraries. Torch's own files give b"".
    """
    with suppress(OSError):
        loaded = ctypes.CDLL(file, os.RTLD_NOLOAD | os.RTLD_LAZY)
        is_torchs = file.startswith(_TORCH_FOLDER) or _TORCH_LIBRARY.match(os.path.basename(file))
        if not is_torchs and hasattr(loaded, ALLOCATOR_SYMBOL):
            from elftools.elf.elffile import ELFFile

            with open(file, "rb") as opened:
                section = ELFFile(opened).get_section_by_name(".dynstr")
                return bytes(section.data()) if section else b""
    return b""


def calling_on_import(listener: Callable[[], None]) -> AbstractContextManager[None]:
    """Return a context that calls `listener` whenever an extension that links torch is loaded.

    The call comes before any of the extension is used.
    """
    create = ExtensionFileLoader.create_module

    def create_module(loader: ExtensionFileLoader, spec: Any) -> Any:
        module = create(loader, spec)
        if _symbols_if_it_links_torch(os.path.realpath(spec.origin)):
            listener()
        return module

    return patched(ExtensionFileLoader, "create_module", create_module)
