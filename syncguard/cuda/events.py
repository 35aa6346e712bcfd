"""Defines the events in which an interceptor reports a replay's CUDA calls to its listeners."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch

from syncguard.base import torch_private
from syncguard.base.patching import patched
from syncguard.base.process import is_replaying


class Work(enum.Enum):
    """A `Work` is the kind of a launch: a kernel, a graph, or a copy to or from the host."""

    KERNEL = "kernel"
    GRAPH = "graph"
    UPLOAD = "upload"
    """This is a copy from pinned memory, which the host does not wait for."""
    DOWNLOAD = "download"
    """This is a copy to pinned memory, which the host does not wait for."""
    BLOCKING_UPLOAD = "blocking upload"
    BLOCKING_DOWNLOAD = "blocking download"


class StreamLaunch(NamedTuple):
    """This event says that a kernel, a graph or a copy is being queued on a stream."""

    stream: Hashable
    handle: int | None
    """This is the stream's CUDA handle, or None for streams hidden inside an operator."""
    work: Work = Work.KERNEL
    pinned_bytes: int = 0
    """This is the size in bytes of the pinned block that a non-blocking copy uses."""
    source: int = 0
    """This is the host address that an upload reads from, or 0 if none is known."""
    is_collective: bool = False
    operation: str = ""
    may_await_signal: bool = False
    """This says whether the launch may be unable to end until a later launch sets a flag."""
    from_math_library: bool = False
    """This says whether the launch is a cuBLAS or cuDNN kernel, or a memset, which those libraries
    issue between their kernels."""


class EventRecord(NamedTuple):
    """This event says that Python code records a CUDA event."""


class StreamWait(NamedTuple):
    """This event says that a stream is told to wait for a CUDA event."""


class HostSync(NamedTuple):
    """This event says that the host has waited for the GPU."""

    seconds: float
    operation: str = ""


SyncEvent = EventRecord | StreamWait | HostSync


class CudaListener(Protocol):
    """A listener gets a replay's events on the step's thread, in the middle of its CUDA calls."""

    def before_launch(self, event: StreamLaunch) -> None: ...
    def after_launch(self) -> None: ...
    def on_sync(self, event: SyncEvent) -> None: ...


class Interceptor(Protocol):
    """An interceptor reports a replay's CUDA calls to listeners, and acts on streams for them."""

    method: str
    """This is "launches" or "operators": the level of interception, as findings report it."""

    def listening(self, *listeners: CudaListener) -> AbstractContextManager[None]: ...
    def delay(self, stream: Any, seconds: float) -> None: ...
    def wait_stream(self, waiter: Any, awaited: Any) -> None: ...
    def is_idle(self, stream: Any) -> bool: ...
    def close(self) -> None: ...


def emit(listeners: Sequence[CudaListener], event: SyncEvent) -> None:
    for listener in listeners:
        listener.on_sync(event)


def reporting_records(listeners: Sequence[CudaListener]) -> AbstractContextManager[None]:
    """Return a context in which each `Event.record` of a replay is reported to some listeners.

    This patches the Python method. The driver's call may be made under the allocator's lock, where
    a callback that needs the GIL could deadlock.
    """
    record = torch.cuda.Event.record

    @torch_private.never_compiled
    def recording(event: torch.cuda.Event, *args: Any, **kwargs: Any) -> None:
        if is_replaying():
            emit(listeners, EventRecord())
        record(event, *args, **kwargs)

    return patched(torch.cuda.Event, "record", recording)
