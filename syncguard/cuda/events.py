"""The CUDA calls of a step as typed events, and the two sides that exchange them."""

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
    KERNEL = "kernel"
    GRAPH = "graph"
    UPLOAD = "upload"
    """From pinned memory, with the host running on."""
    DOWNLOAD = "download"
    """To pinned memory, with the host running on."""
    BLOCKING_UPLOAD = "blocking upload"
    BLOCKING_DOWNLOAD = "blocking download"


class StreamLaunch(NamedTuple):
    """A kernel, a graph or a copy is queued on a stream."""

    stream: Hashable
    handle: int | None
    """The stream's CUDA handle, or None for streams hidden inside an operator."""
    work: Work = Work.KERNEL
    pinned_bytes: int = 0
    source: int = 0
    """The host address that an upload reads."""
    is_collective: bool = False
    operation: str = ""
    may_await_signal: bool = False
    """It may not end until a later launch has set a flag."""


class EventRecord(NamedTuple):
    """Python code records a CUDA event."""


class StreamWait(NamedTuple):
    """A stream is told to wait for an event."""


class HostSync(NamedTuple):
    """The host has waited for the GPU."""

    seconds: float
    operation: str = ""


SyncEvent = EventRecord | StreamWait | HostSync


class CudaListener(Protocol):
    """Is called on the step's thread, in the middle of its CUDA calls."""

    def before_launch(self, event: StreamLaunch) -> None: ...
    def after_launch(self) -> None: ...
    def on_sync(self, event: SyncEvent) -> None: ...


class Interceptor(Protocol):
    """Reports a replay's CUDA calls to listeners, in their order, and acts on streams for them."""

    method: str

    def listening(self, *listeners: CudaListener) -> AbstractContextManager[None]: ...
    def delay(self, stream: Any, seconds: float) -> None: ...
    def wait_stream(self, waiter: Any, awaited: Any) -> None: ...
    def is_idle(self, stream: Any) -> bool: ...
    def close(self) -> None: ...


def emit(listeners: Sequence[CudaListener], event: SyncEvent) -> None:
    for listener in listeners:
        listener.on_sync(event)


def reporting_records(listeners: Sequence[CudaListener]) -> AbstractContextManager[None]:
    """Events are watched from Python: the driver records them under the allocator's lock,
    where a callback that needs the GIL could deadlock."""
    record = torch.cuda.Event.record

    @torch_private.never_compiled
    def recording(event: torch.cuda.Event, *args: Any, **kwargs: Any) -> None:
        if is_replaying():
            emit(listeners, EventRecord())
        record(event, *args, **kwargs)

    return patched(torch.cuda.Event, "record", recording)
