"""Whether this process can still use the GPU."""

from __future__ import annotations

import ctypes
import functools
import gc
import os

import torch


def known_crash(stream: torch.cuda.Stream | None) -> bool:
    """Does not wait: the GPU may be in a collective that a failing rank will never join."""
    try:
        if stream is not None and not torch.cuda.is_current_stream_capturing():
            stream.query()
    except RuntimeError:
        return True
    return False


def crash(device: torch.device | None = None) -> Exception | None:
    """Wait for the GPU. After an assert or an illegal access, every CUDA call raises for good."""
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            return error
    return None


def leak(value: object) -> None:
    """Once CUDA has failed, freeing pinned memory that a copy has used aborts the process."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@functools.cache
def protect_forks() -> None:
    """A forked loader worker aborts if it collects an inherited CUDA event or pinned tensor.

    The guard puts collections off and keeps batches alive, so it can leave more of those about.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)
