"""Delays torch's streams, waits for them, and views GPU memory by its address."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

import torch

from syncguard.base import torch_private

_POOL_SIZE = 32
_WORK_QUEUES = 8
_CYCLES_PER_SECOND = 2e9  # at or above the clock of current GPUs, so a spin is never too short


def launches_block() -> bool:
    """Return whether `CUDA_LAUNCH_BLOCKING=1` is set."""
    return os.environ.get("CUDA_LAUNCH_BLOCKING", "").strip() == "1"


def work_queues() -> int:
    """Return the number of CUDA's hardware work queues, which streams have to share.

    A delayed stream stalls any other stream in its queue.
    """
    setting = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip()
    return int(setting) if setting.isdecimal() and int(setting) else _WORK_QUEUES


def spin(stream: torch.cuda.Stream, seconds: float) -> None:
    """Delay a stream with a kernel. Unlike host sleeps, several of these run side by side."""
    before = torch.cuda.current_stream(stream.device)
    torch.cuda.set_stream(stream)
    try:
        torch_private.spin(int(seconds * _CYCLES_PER_SECOND))
    finally:
        torch.cuda.set_stream(before)


def wait_until(is_done: Callable[[], bool], seconds: float) -> bool:
    """Call `is_done` until it returns True, and return False if `seconds` pass first."""
    deadline = time.perf_counter() + seconds
    while not is_done():
        if time.perf_counter() > deadline:
            return is_done()
    return True


def pool() -> list[torch.cuda.Stream]:
    """Return the streams that `torch.cuda.Stream()` hands out, leaving its rotation as it was."""
    return [torch.cuda.Stream() for _ in range(_POOL_SIZE)]


def from_handle(handle: int, device: torch.device) -> torch.cuda.Stream:
    """Return torch's object for a raw CUDA stream, where 0 is the default stream."""
    if handle == 0:
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)


class _Memory:
    """This object presents a range of addresses through CUDA's array interface."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def bytes_at(address: int, size: int) -> torch.Tensor:
    """Return a uint8 tensor over `size` bytes at a GPU-accessible address, without owning them."""
    return torch.as_tensor(_Memory(address, size))
