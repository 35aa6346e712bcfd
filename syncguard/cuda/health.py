"""Tells whether this process can still use the GPU, and waits for it without hanging the job."""

from __future__ import annotations

import functools
import gc
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import nullcontext
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.base.process import OWN_THREAD, has_ranks
from syncguard.cuda import driver
from syncguard.cuda.native import set_own_work

PATIENCE_S = 20.0
"""This is the longest time, in seconds, that the guard waits for GPU work that depends on another
rank."""
NOT_IDLE = "the GPU is in a collective that cannot finish yet"
NOT_IDLE_WAY_OUT = "A step is checked if every rank starts that collective in the same step."


def start_own_thread() -> None:
    """Hide this thread's CUDA calls from the recorder, and from other threads' graph captures."""
    set_own_work(True)
    if driver.available():
        driver.allow_calls_during_captures()


def on_helper_thread(action: Callable[[], Any], device: torch.device | None) -> Future[Any]:
    """Run a function on a new thread with some device current, and return its future.

    The thread is a daemon, unlike a pool's worker, since the function may never return.
    """
    future: Future[Any] = Future()
    index = (
        torch.cuda.current_device() if device is None and torch.cuda.is_initialized() else device
    )

    def run() -> None:
        start_own_thread()
        try:
            with nullcontext() if index is None else torch.cuda.device(index):
                future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=OWN_THREAD, daemon=True).start()
    return future


def becomes_idle(device: torch.device | None = None) -> bool:
    """Wait for the GPU, and return whether it has become idle.

    NCCL's kernels wait for other ranks, so in a job that uses NCCL the wait ends after
    `PATIENCE_S`.
    """
    if not torch.cuda.is_initialized():
        return True
    if not (has_ranks() and torch_private.uses_nccl()):
        torch.cuda.synchronize(device)
        return True
    done, _ = wait([on_helper_thread(torch.cuda.synchronize, device)], PATIENCE_S)
    for future in done:
        future.result()
    return bool(done)


def known_crash(stream: torch.cuda.Stream | None) -> bool:
    """Return whether the GPU is already known to have faulted.

    This does not wait, since the GPU may be in a collective that a failing rank will never join.
    """
    try:
        if stream is not None and not torch.cuda.is_current_stream_capturing():
            stream.query()
    except RuntimeError:
        return True
    return False


def crash(device: torch.device | None = None) -> Exception | None:
    """Wait for the GPU, and return its error if it has faulted.

    After an assert or an illegal access, every CUDA call raises for good.
    """
    try:
        becomes_idle(device)
    except RuntimeError as error:
        return error
    return None


@functools.cache
def protect_forks() -> None:
    """Keep forked processes from collecting the garbage that they inherit.

    A loader's worker aborts if it collects an inherited CUDA event or pinned tensor. The guard puts
    collections off and keeps batches alive, so it can leave more of those about.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)
