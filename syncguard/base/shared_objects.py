"""Finds the shared object that holds some machine code, and tells what it was built against."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from contextlib import suppress

from syncguard.base import torch_private

# A handle finds the symbols of its own object and of all that it links, and no others.
_TENSOR_SYMBOLS = (
    torch_private.ALLOCATOR_SYMBOL,
    "aoti_torch_get_data_ptr",
    "cuLaunchKernel",
    "cudaLaunchKernel",
    "cublasCreate_v2",
    "ncclAllReduce",
    "hipLaunchKernel",
)
_KERNELS_SECTION = b"\0.nv_fatbin\0"


class _Location(ctypes.Structure):
    """This is C's `Dl_info`, which `dladdr` fills with the file and the symbol at an address."""

    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("start", ctypes.c_void_p),
    )


_locate = ctypes.CDLL(None)["dladdr"]
_locate.argtypes = (ctypes.c_void_p, ctypes.POINTER(_Location))


@functools.lru_cache(maxsize=8192)
def file_at(address: int | None) -> str:
    """Return the file that is loaded at an address, or "" for the heap and for generated code."""
    found = _Location()
    return os.fsdecode(found.file or b"") if address and _locate(address, found) else ""


def symbol_at(address: int) -> bytes:
    """Return the mangled name of the exported function that holds an address, or b""."""
    found = _Location()
    return found.symbol or b"" if _locate(address, found) else b""


def is_pythons(file: str) -> bool:
    """Return whether a file is the interpreter, or an extension of the standard library."""
    return file == file_at(id(object)) or os.path.dirname(file).endswith("lib-dynload")


@functools.cache
def links_tensor_library(file: str) -> bool:
    """Return whether a loaded shared object is, or links, torch or one of the GPU's libraries."""
    with suppress(OSError):
        loaded = ctypes.CDLL(file, os.RTLD_NOLOAD | os.RTLD_LAZY)
        return any(hasattr(loaded, symbol) for symbol in _TENSOR_SYMBOLS)
    return False


@functools.cache
def holds_kernels(file: str) -> bool:
    """Return whether nvcc built a file.

    Its symbols would not show that, since nvcc links CUDA's runtime statically by default.
    """
    with (
        suppress(OSError, ValueError),
        open(file, "rb") as opened,
        mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as contents,
    ):
        return contents.rfind(_KERNELS_SECTION) >= 0
    return False
