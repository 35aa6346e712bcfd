"""Lets a forked saver tell the training process that a checkpoint changed while being saved.

Such a process inherits the guard's hook in `torch.save`, but only a copy of the version counters.
So it compares the bytes of the tensors in shared memory, which are all that training can change
for it. The two processes talk through one shared mapping: a pipe's descriptor could be closed by
the child, and its number then be that of one of the user's files.
"""

from __future__ import annotations

import ctypes
import gc
import json
import mmap
import os
from contextlib import suppress
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.state import memory

_BOUNDARIES, _LENGTH = 0, 1
_MESSAGE_AT, _MAPPING_BYTES = 16, 1 << 16
_COMPARED_BYTES = 4096
"""Only this many bytes at the start of each tensor are compared. That can miss a sparse update, but
invents none.
"""


class ForkChannel:
    """A `ForkChannel` carries the loop's progress to forked children, and one message back."""

    def __init__(self) -> None:
        self._mapping = mmap.mmap(-1, _MAPPING_BYTES)
        self._numbers = memoryview(self._mapping).cast("Q")
        self._pid = os.getpid()

    @property
    def is_in_child(self) -> bool:
        return os.getpid() != self._pid

    @property
    def boundaries(self) -> int:
        """Return how many times the training process has started or ended a step."""
        return self._numbers[_BOUNDARIES]

    def count_boundary(self) -> None:
        self._numbers[_BOUNDARIES] += 1

    def send(self, message: dict[str, Any]) -> None:
        """Leave a message for the training process, in place of any that is unread.

        Its length is written last, which makes it visible to the reader.
        """
        text = json.dumps(message).encode()
        self._mapping[_MESSAGE_AT : _MESSAGE_AT + len(text)] = text
        self._numbers[_LENGTH] = len(text)

    def receive(self) -> dict[str, Any] | None:
        """Remove and return a forked child's message, or return None if there is none.

        A message that two children garbled by writing at once is lost.
        """
        if length := self._numbers[_LENGTH]:
            text = self._mapping[_MESSAGE_AT : _MESSAGE_AT + length]
            self._numbers[_LENGTH] = 0
            with suppress(ValueError):
                return dict(json.loads(text))
        return None


def _is_shared(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and memory.is_dense(tensor) and tensor.untyped_storage().is_shared()


def hash_of_shared(tensor: torch.Tensor) -> int:
    """Return a hash of a tensor's first bytes, or 0 if no other process can change them.

    It runs no operator, since torch's thread pool does not survive a fork.
    """
    if not (_is_shared(tensor) and memory.fills_extent(tensor)):
        return 0
    return hash(ctypes.string_at(tensor.data_ptr(), min(tensor.nbytes, _COMPARED_BYTES)))


def shared_tensors_at(address: int) -> list[torch.Tensor]:
    """Return this process's tensors that start at an address in shared memory. This is slow."""
    found = []
    with torch_private.no_torch_function():
        for value in gc.get_objects():
            if type(value) in (torch.Tensor, torch.nn.Parameter):
                with suppress(RuntimeError):  # some tensors have no memory to ask about
                    found += [value] if _is_shared(value) and value.data_ptr() == address else []
    return found
