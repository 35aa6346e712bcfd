"""Finds where in memory torch keeps autograd's running node, for native code that has no GIL.

Torch exports no plain way to ask, and the layout differs between its releases. So this runs a tiny
backward pass, and searches for values that it knows.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from syncguard.base.torch_private.names import THREAD_NAMES

_LIBRARY = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
_NEXT_NUMBER = "_ZN2at15sequence_number4peekEv"
_TLS_MODULE, _TLS_BLOCK = 9, 10  # these are requests of `dlinfo`
_WORD = struct.Struct("P")
_TELLING_NUMBER = 0x5EED_C0DE_5EED
_START_OF_A_NODE = 64


class AutogradLayout(NamedTuple):
    """An `AutogradLayout` tells native code where to read autograd nodes' sequence numbers."""

    next_number: int
    """This is the address of the C++ function that returns the thread's next sequence number."""
    module: int
    offset: int
    """This is the byte offset of the running node's address in libtorch_cpu's thread-local data."""
    number_offset: int
    """This is the byte offset of the sequence number within an autograd node."""


def has_autograd_threads() -> bool:
    """Return whether a backward pass has started autograd's threads for the GPUs."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # a thread may end at any time
            if name.read_bytes().startswith(THREAD_NAMES[0].encode()):
                return True
    return False


@functools.cache
def autograd_layout() -> AutogradLayout | None:
    """Return where this torch keeps autograd's sequence numbers in memory, or None if not found.

    This starts autograd's threads, after which a forked process can run no backward pass. A new
    thread does the work, so that the caller's modes, hooks and node numbers play no part.
    """
    with ThreadPoolExecutor(1) as thread:
        search = thread.submit(_search)
    return None if search.exception() else search.result()


def _search() -> AutogradLayout:
    from elftools.elf.elffile import ELFFile  # a job with no GPU is spared this slow import

    library, storage = ctypes.CDLL(str(_LIBRARY)), []
    with _LIBRARY.open("rb") as file:
        (segment,) = ELFFile(file).iter_segments("PT_TLS")

    def copy_storage(_: object) -> None:
        storage.append(ctypes.string_at(_ask(library, _TLS_BLOCK), segment["p_memsz"]))

    result = torch.ones((), device="cpu", requires_grad=True).neg()
    node: Any = result.grad_fn
    node._set_sequence_nr(_TELLING_NUMBER)
    node.register_prehook(copy_storage)
    result.backward()
    (address,) = _WORD.unpack(ctypes.string_at(id(node) + object.__basicsize__, _WORD.size))
    offset = _only_place(address, storage[0])  # that shows that the address is a node's
    number_offset = _only_place(_TELLING_NUMBER, ctypes.string_at(address, _START_OF_A_NODE))
    next_number = ctypes.cast(library[_NEXT_NUMBER], ctypes.c_void_p).value or 0
    return AutogradLayout(next_number, _ask(library, _TLS_MODULE), offset, number_offset)


def _ask(library: ctypes.CDLL, request: int) -> int:
    answer = ctypes.c_size_t()
    ctypes.CDLL(None).dlinfo(ctypes.c_void_p(library._handle), request, ctypes.byref(answer))
    if not answer.value:
        raise LookupError("the library has no thread-local storage on this thread")
    return answer.value


def _only_place(value: int, memory: bytes) -> int:
    if not value or memory.count(word := _WORD.pack(value)) != 1:
        raise LookupError("the value is not in exactly one place")
    return memory.index(word)
