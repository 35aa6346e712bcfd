"""Wraps the CUDA driver calls that torch does not offer, or that must work inside a callback."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_int, c_uint, c_uint64, c_void_p

import torch

_MEMORY_TYPE, _RANGE_SIZE = 2, 12
_HOST_MEMORY, _DEVICE_MEMORY = 1, 2
_EVENT_WITHOUT_TIMING = 2
_PORTABLE_AND_MAPPED = 3
_NOT_READY = 600
_RELAXED_CAPTURE_MODE = 2
_LONGEST_SLEEP_S = 0.9  # usleep may refuse a second or more
_LINK_S, _MOST_LINKS = 0.002, 16
_IDLE_KERNEL = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry syncguard_idle() { ret; }
"""


class DriverError(RuntimeError):
    """This is raised when a driver call returns an error code."""


@functools.cache
def available() -> bool:
    """Return whether this is Linux, with a CUDA build of torch and a driver that loads."""
    if sys.platform != "linux" or torch.version.cuda is None:
        return False
    try:
        _library()
    except OSError:
        return False
    return True


def version() -> tuple[int, int] | None:
    """Return the newest CUDA version that the driver supports, or None if there is no driver."""
    try:
        _call("cuDriverGetVersion", byref(number := c_int()))
    except (OSError, DriverError):
        return None
    return number.value // 1000, number.value % 1000 // 10


def allow_calls_during_captures() -> None:
    """Keep this thread's calls from ending a graph capture that another thread has begun."""
    with suppress(DriverError):  # CUDA has not started, so nothing is being captured
        _call("cuThreadExchangeStreamCaptureMode", byref(c_int(_RELAXED_CAPTURE_MODE)))


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _usleep() -> c_void_p:
    return ctypes.cast(ctypes.CDLL(None).usleep, c_void_p)


def _call(name: str, *args: object) -> None:
    status = getattr(_library(), name)(*args)
    if status:
        raise DriverError(f"CUDA error {status} from {name}")


def is_idle(stream: int) -> bool:
    status = _library().cuStreamQuery(c_void_p(stream))
    if status not in (0, _NOT_READY):
        raise DriverError(f"CUDA error {status} from cuStreamQuery")
    return not status


_kernels: dict[tuple[int, bytes], c_void_p] = {}
"""This caches each loaded kernel's handle, by its CUDA context and its name."""


def current_context() -> int:
    context = c_void_p()
    _call("cuCtxGetCurrent", byref(context))
    return context.value or 0


def load_kernel(ptx: bytes, name: bytes) -> c_void_p:
    """Load a kernel from PTX into the current context, once, and return its handle.

    The first load may wait for the GPU.
    """
    if (key := (current_context(), name)) not in _kernels:
        module, function = c_void_p(), c_void_p()
        _call("cuModuleLoadData", byref(module), ptx)
        _call("cuModuleGetFunction", byref(function), module, name)
        _kernels[key] = function
    return _kernels[key]


class Launcher:
    """A `Launcher` launches one block of a kernel whose parameters all have 64 bits."""

    def __init__(self, kernel: c_void_p, threads: int, parameters: int) -> None:
        self._values = (c_uint64 * parameters)()
        start = ctypes.addressof(self._values)
        self._pointers = (c_void_p * parameters)(*range(start, start + 8 * parameters, 8)) or None
        grid, block = (1, 1, 1), (threads, 1, 1)
        self._launch = functools.partial(_call, "cuLaunchKernel", kernel, *grid, *block, 0)

    def __call__(self, stream: int, arguments: Sequence[int] = ()) -> None:
        self._values[:] = list(arguments)
        self._launch(c_void_p(stream), self._pointers, None)


def load_idle_kernel() -> None:
    """Load the empty kernel that `delay` launches into the current context.

    `delay` cannot do so itself, since it may be called where loading a module would wait for the
    GPU.
    """
    load_kernel(_IDLE_KERNEL, b"syncguard_idle")


def delay(stream: int, seconds: float) -> None:
    """Delay a stream's later work by queuing host sleeps, which need neither the GPU nor the GIL.

    On a shared GPU, one sleep could end before this process has had a time slice, and so before the
    other streams have made progress. So the delay is a chain of short sleeps, each followed by an
    empty kernel that needs a time slice.
    """
    kernel = _kernels.get((current_context(), b"syncguard_idle"))
    links = min(math.ceil(seconds / _LINK_S), _MOST_LINKS)
    links = max(links if kernel else 1, math.ceil(seconds / _LONGEST_SLEEP_S))
    for _ in range(links):
        _call("cuLaunchHostFunc", c_void_p(stream), _usleep(), c_void_p(int(1e6 * seconds / links)))
        if kernel:
            Launcher(kernel, 1, 0)(stream)


def wait_stream(waiter: int, awaited: int) -> None:
    """Make one stream wait for the work that is queued on another."""
    event = c_void_p()
    _call("cuEventCreate", byref(event), c_uint(_EVENT_WITHOUT_TIMING))
    try:
        _call("cuEventRecord", event, c_void_p(awaited))
        _call("cuStreamWaitEvent", c_void_p(waiter), event, c_uint(0))
    finally:
        _call("cuEventDestroy_v2", event)


def write_value(stream: int, address: int, value: int) -> bool:
    """Queue a write of a 64-bit value on a stream, and return whether the driver accepted it."""
    write = _library().cuStreamWriteValue64_v2
    return not write(c_void_p(stream), c_uint64(address), c_uint64(value), 0)


def _attribute(pointer: int, attribute: int) -> int:
    """Return an attribute of an address. It is 0 for host memory that the driver does not know."""
    value = c_uint64(0)
    _library().cuPointerGetAttribute(byref(value), c_int(attribute), c_uint64(pointer))
    return value.value


def on_device(pointer: int) -> bool:
    return _attribute(pointer, _MEMORY_TYPE) == _DEVICE_MEMORY


def pinned_block_bytes(pointer: int) -> int:
    """Return the size of the pinned block that holds an address, or 0 if it is not pinned."""
    if _attribute(pointer, _MEMORY_TYPE) != _HOST_MEMORY:
        return 0
    return _attribute(pointer, _RANGE_SIZE) or 1


def map_to_device(pointer: int, size: int) -> int:
    """Pin host memory, and return the address at which kernels can write to it."""
    _call("cuMemHostRegister_v2", c_void_p(pointer), c_uint64(size), c_uint(_PORTABLE_AND_MAPPED))
    address = c_uint64()
    _call("cuMemHostGetDevicePointer_v2", byref(address), c_void_p(pointer), c_uint(0))
    return address.value


def unmap(pointer: int) -> None:
    """Undo `map_to_device`."""
    _call("cuMemHostUnregister", c_void_p(pointer))
