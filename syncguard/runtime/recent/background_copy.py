"""Copies large host tensors on another thread, while the step that uses them runs."""

from __future__ import annotations

import _thread
import ctypes
import threading

import torch

_CHUNK_BYTES = 16 << 20


class BackgroundCopy:
    """A `BackgroundCopy` copies a shared tensor with no gaps into a buffer, on another thread.

    `memmove` lets go of the GIL and, unlike `Tensor.copy_`, uses one core and no dispatcher.
    """

    def __init__(self, source: torch.Tensor, buffer: torch.Tensor) -> None:
        # The step may resize or rebind the tensor, but shared storage stays where it is.
        self._storage: torch.UntypedStorage | None = source.untyped_storage()
        self._is_whole = False
        self._ended = threading.Event()
        # `Thread.start` would wait until the new thread has been given a core.
        _thread.start_new_thread(self._run, (source.data_ptr(), source.nbytes, buffer))

    def _run(self, start: int, size: int, buffer: torch.Tensor) -> None:
        try:
            for done in range(0, size, _CHUNK_BYTES):
                if (_kept_alive := self._storage) is None:
                    return
                ctypes.memmove(
                    buffer.data_ptr() + done, start + done, min(_CHUNK_BYTES, size - done)
                )
            self._is_whole = True
        finally:
            self._storage = _kept_alive = None
            self._ended.set()

    def give_up(self) -> None:
        """Stop the copy and release its source after the current chunk, without waiting."""
        self._storage = None

    def wait(self) -> bool:
        """Wait until the buffer is no longer written to, and return whether the copy is whole."""
        self._ended.wait()
        return self._is_whole
