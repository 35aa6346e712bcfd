"""Launch interception through CUPTI's callbacks, which see every library's launches."""

from __future__ import annotations

import ctypes
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Protocol

import torch

from syncguard.base import torch_private
from syncguard.base.process import is_replaying, own_work
from syncguard.cuda import driver, events
from syncguard.cuda.events import CudaListener, HostSync, StreamLaunch, StreamWait, Work

_DRIVER_DOMAIN = 1
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
_SETTLE_S = 0.02  # unsubscribing while another thread is inside a callback crashes the process

_Decoded = tuple[int, Work, int, int]
"""The stream, the kind of work, the size of the pinned block that it uses, and what it uploads."""


def _word(address: int, offset: int = 0) -> int:
    return c_uint64.from_address(address + offset).value


def _stream_at(offset: int, work: Work = Work.KERNEL) -> Callable[[int], _Decoded]:
    return lambda params: (_word(params, offset), work, 0, 0)


def _configured_kernel(params: int) -> _Decoded:
    return _word(_word(params), 32), Work.KERNEL, 0, 0


def _kernel_name(data: int) -> bytes:
    return ctypes.c_char_p.from_address(data + 32).value or b""


def _between(target: int, source: int) -> tuple[Work, int, int]:
    if driver.on_device(target) == driver.on_device(source):
        return Work.KERNEL, 0, 0
    if driver.on_device(target):
        pinned = driver.pinned_block_bytes(source)
        return Work.UPLOAD if pinned else Work.BLOCKING_UPLOAD, pinned, source
    pinned = driver.pinned_block_bytes(target)
    return Work.DOWNLOAD if pinned else Work.BLOCKING_DOWNLOAD, pinned, 0


def _copy(params: int) -> _Decoded:
    return _word(params, 24), *_between(_word(params), _word(params, 8))


def _copy_2d(params: int) -> _Decoded:
    def pointer(side: int) -> int:
        is_host = c_uint32.from_address(side + 16).value == 1
        return _word(side, 24 if is_host else 32)

    source = _word(params)
    return _word(params, 8), *_between(pointer(source + 56), pointer(source))


# Callback ids from cupti_driver_cbid.h, each beside that of its per-thread-stream form.
# Offsets are those of the parameter structs in generated_cuda_meta.h.
_LAUNCH_PAIRS: dict[tuple[int, int], Callable[[int], _Decoded]] = {
    (307, 442): _stream_at(40),  # cuLaunchKernel
    (477, 478): _stream_at(40),  # cuLaunchCooperativeKernel
    (652, 653): _configured_kernel,  # cuLaunchKernelEx
    (514, 515): _stream_at(8, Work.GRAPH),  # cuGraphLaunch
    (306, 418): _copy,  # cuMemcpyAsync
    (277, 421): _copy,  # cuMemcpyHtoDAsync_v2
    (279, 422): _copy,  # cuMemcpyDtoHAsync_v2
    (281, 423): _stream_at(24),  # cuMemcpyDtoDAsync_v2
    (289, 424): _copy_2d,  # cuMemcpy2DAsync_v2
    (291, 425): _stream_at(8),  # cuMemcpy3DAsync_v2
    (216, 428): _stream_at(24),  # cuMemsetD8Async
    (218, 429): _stream_at(24),  # cuMemsetD16Async
    (220, 430): _stream_at(24),  # cuMemsetD32Async
    (222, 431): _stream_at(40),  # cuMemsetD2D8Async
    (224, 432): _stream_at(40),  # cuMemsetD2D16Async
    (226, 433): _stream_at(40),  # cuMemsetD2D32Async
}
_LAUNCHES = {number: decode for pair, decode in _LAUNCH_PAIRS.items() for number in pair}
_KERNELS = frozenset((307, 442, 477, 478, 652, 653))
_PER_THREAD = frozenset(pair[1] for pair in _LAUNCH_PAIRS)
# cuCtx-, cuEvent- and cuStreamSynchronize, and the copies that have no stream
_HOST_SYNCS = frozenset((17, 800, 121, 126, 440, 276, 278, 305))
_STREAM_WAITS = frozenset((295, 436))  # cuStreamWaitEvent
_CAPTURE_BEGINS = frozenset((495, 496, 539, 540, 720, 721))
_CAPTURE_ENDS = frozenset((497, 498))
_ALL = (*_LAUNCHES, *_HOST_SYNCS, *_STREAM_WAITS, *_CAPTURE_BEGINS, *_CAPTURE_ENDS)

_subscriber: LaunchInterceptor | None = None


# Lives as long as the process, since CUPTI may still be calling it on another thread.
@ctypes.CFUNCTYPE(None, c_void_p, c_int, c_uint32, c_void_p)
@torch_private.never_compiled
@own_work
def _callback(_user: int, _domain: int, number: int, data: int) -> None:
    subscriber = _subscriber
    if subscriber is not None and is_replaying():
        subscriber.on_call(number, data)


CALLBACK = ctypes.cast(_callback, c_void_p).value or 0


@functools.cache
def _library() -> ctypes.CDLL | None:
    """The copy that torch has loaded: a second copy would not know of torch's profiler."""
    if not driver.available():
        return None
    mapped = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    names = [line.split(maxsplit=5)[-1] for line in mapped if "libcupti.so" in line]
    major = str(torch.version.cuda).partition(".")[0]
    try:
        return ctypes.CDLL(names[0] if names else f"libcupti.so.{major}")
    except OSError:
        return None


class Subscription:
    """The process's one place for a CUPTI subscriber."""

    def __init__(self, library: ctypes.CDLL, handle: c_void_p) -> None:
        self._library, self._handle = library, handle
        self._quiet_since = 0.0

    @classmethod
    def take(cls, callback: int) -> Subscription | None:
        """None if the place is taken, or there is no CUPTI."""
        library, handle = _library(), c_void_p()
        if library is None or library.cuptiSubscribe(byref(handle), c_void_p(callback), None):
            return None
        return cls(library, handle)

    def enable(self, ids: Iterable[int]) -> None:
        for number in ids:  # an older CUPTI refuses the ids that it does not know
            self._library.cuptiEnableCallback(1, self._handle, _DRIVER_DOMAIN, number)

    def disable(self) -> None:
        self._library.cuptiEnableDomain(0, self._handle, _DRIVER_DOMAIN)
        self._quiet_since = time.perf_counter()

    def close(self) -> None:
        """Give the place back, so that the user's profiler can have it."""
        time.sleep(max(0.0, self._quiet_since + _SETTLE_S - time.perf_counter()))
        self._library.cuptiUnsubscribe(self._handle)


class CallSource(Protocol):
    """Has `CALLBACK` called: a subscription of its own, or the recorder's."""

    def enable(self, ids: Iterable[int]) -> None: ...
    def disable(self) -> None: ...
    def close(self) -> None: ...


class LaunchInterceptor:
    """Reports the driver calls of the replaying thread. Streams are their CUDA handles."""

    method = "launches"
    delay = staticmethod(driver.delay)
    wait_stream = staticmethod(driver.wait_stream)
    is_idle = staticmethod(driver.is_idle)

    def __init__(self, source: CallSource) -> None:
        global _subscriber
        _subscriber, self._source = self, source
        self._listeners: Sequence[CudaListener] = ()
        self._error: BaseException | None = None
        self._inside: set[int] = set()
        self._captures = 0
        self._entered = 0.0
        self._blocking = False

    @contextmanager
    def listening(self, *listeners: CudaListener) -> Iterator[None]:
        self._listeners, self._error, self._captures = listeners, None, 0
        try:
            self._source.enable(_ALL)
            with events.reporting_records(listeners):
                yield
        finally:
            self._source.disable()
            self._listeners = ()
        if self._error is not None:
            raise self._error

    def on_call(self, number: int, data: int) -> None:
        thread = threading.get_ident()
        if not self._listeners or self._error is not None or thread in self._inside:
            return
        self._inside.add(thread)
        try:
            self._report(self._listeners, number, data)
        except BaseException as error:  # ctypes would print it and carry on
            self._error = error
        finally:
            self._inside.discard(thread)

    def _report(self, listeners: Sequence[CudaListener], number: int, data: int) -> None:
        entering = c_int.from_address(data).value == 0
        if number in _CAPTURE_BEGINS:
            self._captures += entering
        elif number in _CAPTURE_ENDS:
            self._captures -= not entering
        elif self._captures:
            pass  # nothing runs during a graph capture, and a sync would break it
        elif number in _STREAM_WAITS:
            if entering:
                events.emit(listeners, StreamWait())
        elif entering:
            if number in _LAUNCHES:
                stream, work, pinned, source = _LAUNCHES[number](_word(data, 16))
                if stream == 0 and number in _PER_THREAD:
                    stream = _PER_THREAD_STREAM
                stream = 0 if stream == _LEGACY_STREAM else stream
                is_nccl = number in _KERNELS and b"nccl" in _kernel_name(data)
                launch = StreamLaunch(stream, stream, work, pinned, source, is_nccl)
                for listener in listeners:
                    listener.before_launch(launch)
                self._blocking = work in (Work.BLOCKING_UPLOAD, Work.BLOCKING_DOWNLOAD)
            self._entered = time.perf_counter()
        else:
            if number in _HOST_SYNCS or self._blocking:
                events.emit(listeners, HostSync(time.perf_counter() - self._entered))
            if number in _LAUNCHES:
                for listener in listeners:
                    listener.after_launch()

    def synchronize(self, stream: int | None = None) -> None:
        thread = threading.get_ident()
        outside = thread not in self._inside
        self._inside.add(thread)
        try:
            driver.synchronize() if stream is None else driver.synchronize_stream(stream)
        finally:
            if outside:
                self._inside.discard(thread)

    def close(self) -> None:
        global _subscriber
        _subscriber = None
        self._source.close()
