"""Intercepts a replay's launches through CUPTI's callbacks, which see those of every library."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Protocol

import torch

from syncguard.base import python_private, torch_private, triton_private
from syncguard.base.process import is_replaying, own_work
from syncguard.cuda import driver, events
from syncguard.cuda.driver_calls import LAYOUTS, Flag, Kind, Layout
from syncguard.cuda.events import CudaListener, HostSync, StreamLaunch, StreamWait, Work
from syncguard.cuda.kernel_names import Maker, maker_of

BINDINGS = "cupti"
"""This is the module name of NVIDIA's `cupti-python`. A program that imports it may subscribe to
CUPTI or finalize it at any time."""
_DRIVER_DOMAIN = 1
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
_SETTLE_S = 0.02
"""This is the time, in seconds, that running callbacks get to end before unsubscribing.
Unsubscribing while a thread is in a callback crashes the process."""

_LAUNCHES = (Kind.KERNEL, Kind.OPAQUE, Kind.COPY, Kind.MEMSET, Kind.WAIT_ALL)
_HOST_SYNCS = (Kind.SYNC_EVENT, Kind.SYNC_STREAM, Kind.SYNC_ALL)
_OTHERS = (Kind.WAIT, Kind.CAPTURE_BEGIN, Kind.CAPTURE_END, Kind.DESTROY_STREAM)
# Allocators record, poll and free under their lock, where a callback must not ask for the GIL.
_REPORTED = tuple(
    number
    for number, layout in LAYOUTS.items()
    if layout.kind in (*_LAUNCHES, *_HOST_SYNCS, *_OTHERS)
    and not layout.flags & (Flag.POLL | Flag.IMPLIED)
)


def _word(address: int, offset: int = 0) -> int:
    return c_uint64.from_address(address + offset).value


def _stream_of(layout: Layout, params: int) -> int:
    """Return the stream handle in a driver call's parameters, where 0 is the default stream."""
    holder = _word(params) if layout.flags & Flag.CONFIGURED else params
    stream = _word(holder, layout.stream) if layout.stream >= 0 else 0
    if stream == 0 and layout.flags & Flag.PER_THREAD:
        return _PER_THREAD_STREAM
    return 0 if stream == _LEGACY_STREAM else stream


def _is_entering(data: int) -> bool:
    return c_int.from_address(data).value == 0


def _kernel_name(data: int) -> str:
    return (ctypes.c_char_p.from_address(data + 32).value or b"").decode(errors="replace")


def _launch_of(layout: Layout, data: int) -> StreamLaunch:
    """Return the launch that a `CUpti_CallbackData` at some address describes."""
    params = _word(data, 16)
    stream = _stream_of(layout, params)
    if layout.kind is Kind.KERNEL:
        maker = maker_of(_kernel_name(data))
        return StreamLaunch(
            stream,
            stream,
            is_collective=maker is Maker.NCCL,
            may_await_signal=maker is Maker.CUSTOM,
            from_math_library=maker is Maker.MATH_LIBRARY,
        )
    if layout.kind is Kind.MEMSET:
        return StreamLaunch(stream, stream, from_math_library=True)
    if layout.kind is Kind.COPY:
        target, source = _word(params, layout.a), _word(params, layout.b)
    elif layout.flags & Flag.PITCHED:
        target, source = _pitched_pointer(_word(params) + 56), _pitched_pointer(_word(params))
    else:
        work = Work.GRAPH if layout.flags & Flag.GRAPH else Work.KERNEL
        return StreamLaunch(stream, stream, work, may_await_signal=layout.kind is Kind.WAIT_ALL)
    return StreamLaunch(stream, stream, *_between(target, source, is_async=layout.stream >= 0))


def _pitched_pointer(side: int) -> int:
    """Return the host or device address in the source or target half of a `CUDA_MEMCPY2D`."""
    is_host = c_uint32.from_address(side + 16).value == 1
    return _word(side, 24 if is_host else 32)


def _between(target: int, source: int, is_async: bool) -> tuple[Work, int, int]:
    """Classify a memory copy, and return its `Work`, pinned block size and upload source.

    The size is in bytes, and the source is a host address. Each is 0 where it does not apply.
    """
    if driver.on_device(target) == driver.on_device(source):
        return Work.KERNEL, 0, 0
    if driver.on_device(target):
        pinned = driver.pinned_block_bytes(source) if is_async else 0
        return Work.UPLOAD if pinned else Work.BLOCKING_UPLOAD, pinned, source
    pinned = driver.pinned_block_bytes(target) if is_async else 0
    return Work.DOWNLOAD if pinned else Work.BLOCKING_DOWNLOAD, pinned, 0


_subscriber: LaunchInterceptor | None = None


# Lives as long as the process, since CUPTI may still be calling it on another thread.
@ctypes.CFUNCTYPE(None, c_void_p, c_int, c_uint32, c_void_p)
@torch_private.never_compiled
@own_work
def _callback(_user: int, _domain: int, number: int, data: int) -> None:
    subscriber = _subscriber
    if subscriber is not None:
        # The fence's profile function would otherwise run for each call that this makes.
        python_private.call_untraced(subscriber.on_call, number, data)


CALLBACK = ctypes.cast(_callback, c_void_p).value or 0


def _loaded_copies() -> list[str]:
    """Return the paths of the copies of CUPTI that this process has loaded."""
    mapped = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return [line.split(maxsplit=5)[-1] for line in mapped if "libcupti.so" in line]


@functools.cache
def _library() -> ctypes.CDLL | None:
    """Return the copy of CUPTI that torch has loaded, or None if Proton has loaded its own.

    Once a copy has subscribed, another one may be refused for as long as the process lives.
    """
    loaded = _loaded_copies() if driver.available() else None
    if loaded is None or any(map(triton_private.is_protons_copy, loaded)):
        return None
    major = str(torch.version.cuda).partition(".")[0]
    try:
        library = ctypes.CDLL(loaded[0] if loaded else f"libcupti.so.{major}")
    except OSError:
        return None
    triton_private.have_proton_load((loaded or _loaded_copies())[0])
    return library


class Subscription:
    """A `Subscription` is a callback's registration with CUPTI, which allows one per process."""

    def __init__(self, library: ctypes.CDLL, handle: c_void_p) -> None:
        self._library, self._handle = library, handle
        self._quiet_since = 0.0

    @classmethod
    def take(cls, callback: int) -> Subscription | None:
        """Subscribe a callback to CUPTI, or return None if CUPTI is missing or in use.

        CUPTI counts as in use once the program has imported its Python bindings.
        """
        library, handle = None if BINDINGS in sys.modules else _library(), c_void_p()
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
        """Unsubscribe from CUPTI, so that the user's profiler can have it."""
        time.sleep(max(0.0, self._quiet_since + _SETTLE_S - time.perf_counter()))
        self._library.cuptiUnsubscribe(self._handle)


@contextmanager
def before_kernels(action: Callable[[str, int], object]) -> Iterator[bool]:
    """Call `action` with each kernel's name and grid just before its launch, during a block.

    This yields False, and calls nothing, if CUPTI is unavailable. It takes the GIL in every thread
    that launches, so it is for a retry's process alone.
    """

    @ctypes.CFUNCTYPE(None, c_void_p, c_int, c_uint32, c_void_p)
    @torch_private.never_compiled
    def callback(_user: int, _domain: int, number: int, data: int) -> None:
        if _is_entering(data):
            params, is_configured = _word(data, 16), LAYOUTS[number].flags & Flag.CONFIGURED
            action(_kernel_name(data), _word(_word(params)) if is_configured else _word(params, 8))

    if (subscription := Subscription.take(ctypes.cast(callback, c_void_p).value or 0)) is None:
        yield False
        return
    try:
        subscription.enable(number for number in LAYOUTS if LAYOUTS[number].kind is Kind.KERNEL)
        yield True
    finally:
        subscription.disable()
        subscription.close()


class CallSource(Protocol):
    """A `CallSource` has CUPTI report chosen driver calls to this module's `CALLBACK`.

    It does so through its own subscription or the recorder's.
    """

    def enable(self, ids: Iterable[int]) -> None: ...
    def disable(self) -> None: ...
    def close(self) -> None: ...


class LaunchInterceptor:
    """This `Interceptor` reports the replaying thread's driver calls. Streams are CUDA handles."""

    method = "launches"
    delay = staticmethod(driver.delay)
    wait_stream = staticmethod(driver.wait_stream)

    def __init__(self, source: CallSource) -> None:
        global _subscriber
        _subscriber, self._source = self, source
        self._listeners: Sequence[CudaListener] = ()
        self._error: BaseException | None = None
        self._inside: set[int] = set()
        self._captures = 0
        self._entered = 0.0
        self._blocking = False
        self._destroyed: set[object] = set()

    @contextmanager
    def listening(self, *listeners: CudaListener) -> Iterator[None]:
        """Report CUDA calls to `listeners` during a block, and raise any error of theirs after."""
        self._listeners, self._error, self._captures = listeners, None, 0
        try:
            self._source.enable(_REPORTED)
            with events.reporting_records(listeners):
                yield
        finally:
            self._source.disable()
            self._listeners = ()
        if self._error is not None:
            raise self._error

    def on_call(self, number: int, data: int) -> None:
        """Report one driver call of a replay to the listeners, unless a listener made the call."""
        thread, is_listening = threading.get_ident(), self._listeners and self._error is None
        if not (is_listening and is_replaying()) or thread in self._inside:
            return
        self._inside.add(thread)
        try:
            self._report(self._listeners, number, data)
        except BaseException as error:  # ctypes would print it and carry on
            self._error = error
        finally:
            self._inside.discard(thread)

    def _report(self, listeners: Sequence[CudaListener], number: int, data: int) -> None:
        layout, entering = LAYOUTS[number], _is_entering(data)
        kind = layout.kind
        if kind is Kind.DESTROY_STREAM:
            self._destroyed.add(_stream_of(layout, _word(data, 16)))
        elif kind is Kind.CAPTURE_BEGIN:
            self._captures += entering
        elif kind is Kind.CAPTURE_END:
            self._captures -= not entering
        elif self._captures:
            pass  # nothing runs during a graph capture, and a sync would break it
        elif kind is Kind.WAIT:
            if entering:
                events.emit(listeners, StreamWait())
        elif entering:
            if kind in _LAUNCHES:
                launch = _launch_of(layout, data)
                self._destroyed.discard(launch.stream)
                for listener in listeners:
                    listener.before_launch(launch)
                self._blocking = launch.work in (Work.BLOCKING_UPLOAD, Work.BLOCKING_DOWNLOAD)
            self._entered = time.perf_counter()
        else:
            if kind in _HOST_SYNCS or self._blocking:
                events.emit(listeners, HostSync(time.perf_counter() - self._entered))
            if kind in _LAUNCHES:
                for listener in listeners:
                    listener.after_launch()

    def is_idle(self, stream: int) -> bool:
        """Return whether a stream has no work left.

        A stream that the step destroyed cannot be queried, and counts as idle.
        """
        return stream in self._destroyed or driver.is_idle(stream)

    def close(self) -> None:
        global _subscriber
        _subscriber = None
        self._source.close()
