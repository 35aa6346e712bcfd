"""Intercepts a replay's GPU work through a dispatch mode, when CUPTI is missing or in use."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from syncguard.base import python_private, torch_private
from syncguard.base.patching import patched
from syncguard.base.process import is_replaying
from syncguard.cuda import events, health, streams
from syncguard.cuda.events import CudaListener, HostSync, StreamLaunch, StreamWait, Work

_Run = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]

ALLOCATIONS = frozenset(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"))
"""These operators, and the functions of the same names, return memory that is not written yet."""
_NO_LAUNCH = ALLOCATIONS.union(
    ("_unsafe_view", "record_stream", "is_pinned", "_pin_memory", "set_", "resize_"),
    ("is_same_size", "is_set_to"),
)
_READS_VALUES = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
EXPLICIT_SYNCS = (
    *((owner, name) for owner, name in torch_private.DEVICE_SYNCS if hasattr(owner, name)),
    (torch.cuda.Stream, "synchronize"),
    (torch.cuda.Event, "synchronize"),
)
"""These are the owner and name of each function with which Python code explicitly waits for the
GPU."""


@functools.cache
def name_of(operator: Any) -> str:
    """Return an operator's name without its overload, and without `aten.` in front."""
    return str(operator.overloadpacket).removeprefix("aten.")


@functools.cache
def does_work(operator: Any) -> bool:
    """Return whether an operator reads or writes tensor data, unlike views and allocations."""
    if operator.namespace in ("prim", "profiler") or torch.Tag.inplace_view in operator.tags:
        return False
    return not operator.is_view and name_of(operator) not in _NO_LAUNCH


def past_the_fence(run: _Run) -> _Run:
    """Decorate a dispatch mode's `run`, so that the fence does not inspect its many inner calls.

    The fence is bypassed only where none of the step's code can run inside: for an ATen operator on
    plain tensors, with no other mode below.
    """

    @functools.wraps(run)
    def running(mode: Any, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_plain = mode.has_plain_tensors and not torch_private.is_under_a_dispatch_mode()
        if is_plain and operator.namespace == "aten":
            return python_private.call_untraced(run, mode, operator, args, kwargs)
        return run(mode, operator, args, kwargs)

    return running


class _Stream(NamedTuple):
    """A `_Stream` is the stream that was current when an operator was called."""

    stream: torch.cuda.Stream
    hidden: bool
    """This says whether the operator is outside ATen, so may use other streams, as NCCL's do."""


class OperatorInterceptor(torch_private.OperatorMode):
    """This `Interceptor` reports each operator on CUDA tensors as one launch."""

    method = "operators"

    def __init__(self) -> None:
        super().__init__()
        self._main = torch.cuda.current_stream()
        self._listeners: Sequence[CudaListener] = ()
        self._operation = ""
        self._is_collective = False
        self._detour: torch.cuda.Stream | None = None
        # Taken now, before replays patch them.
        self._wait_for_event = torch.cuda.Event.wait
        self._is_idle = torch.cuda.Stream.query

    @contextmanager
    def listening(self, *listeners: CudaListener) -> Iterator[None]:
        self._listeners = listeners
        with ExitStack() as stack:
            stack.enter_context(events.reporting_records(listeners))
            for owner, name in EXPLICIT_SYNCS:
                stack.enter_context(patched(owner, name, self._timed(getattr(owner, name))))
            stack.enter_context(patched(torch.cuda.Event, "wait", self._waiting(listeners)))
            stack.enter_context(self)
            yield

    def _timed(self, synchronize: Callable[..., None]) -> Callable[..., None]:
        @torch_private.never_compiled
        def timed(*args: Any) -> None:
            started = time.perf_counter()
            synchronize(*args)
            if is_replaying():
                seconds = time.perf_counter() - started
                events.emit(self._listeners, HostSync(seconds, self._operation))

        return timed

    def _waiting(self, listeners: Sequence[CudaListener]) -> Callable[..., None]:
        @torch_private.never_compiled
        def waiting(*args: Any, **kwargs: Any) -> None:
            if is_replaying():
                events.emit(listeners, StreamWait())
            self._wait_for_event(*args, **kwargs)

        return waiting

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        listeners, name = self._listeners, name_of(operator)
        launches = name == "lift_fresh" or does_work(operator)
        if not listeners or not launches or not _uses_cuda(args, kwargs):
            return operator(*args, **kwargs)
        if torch.cuda.is_current_stream_capturing():
            return operator(*args, **kwargs)
        work, pinned_bytes = _work_of(name, args, kwargs)
        stream = _Stream(torch.cuda.current_stream(), operator.namespace != "aten")
        handle = None if stream.hidden else int(stream.stream.cuda_stream)
        is_nccl = operator.namespace in torch_private.COLLECTIVE_NAMESPACES
        launch = StreamLaunch(stream, handle, work, pinned_bytes, 0, is_nccl, name)
        self._is_collective, self._detour = torch_private.is_async_collective(operator, args), None
        for listener in listeners:
            listener.before_launch(launch)
        self._operation, started = name, time.perf_counter()
        try:
            with torch.cuda.stream(self._detour) if self._detour else nullcontext():
                result = operator(*args, **kwargs)
        finally:
            self._operation = ""
        if work in (Work.BLOCKING_UPLOAD, Work.BLOCKING_DOWNLOAD) or _waits(operator, args, kwargs):
            events.emit(listeners, HostSync(time.perf_counter() - started, name))
        for listener in listeners:
            listener.after_launch()
        return result

    def delay(self, stream: _Stream, seconds: float) -> None:
        """Delay the next operator's stream, or the other streams that a non-ATen one may use."""
        if not stream.hidden:
            streams.spin(stream.stream, seconds)
        elif self._is_collective:
            # Its own stream waits for whichever is current, so start it from one that is late.
            self._detour = torch.cuda.Stream(priority=-1)
            self._detour.wait_stream(stream.stream)
            streams.spin(self._detour, seconds)
        else:
            self._drain(stream._replace(hidden=False))  # or the delay could end before its turn
            for pooled in streams.pool():
                if pooled != self._main:
                    streams.spin(pooled, seconds)

    def wait_stream(self, waiter: _Stream, awaited: _Stream) -> None:
        if waiter.hidden or awaited.hidden or waiter == awaited:
            self._drain(awaited._replace(hidden=True))
        else:
            waiter.stream.wait_stream(awaited.stream)

    def _drain(self, stream: _Stream) -> None:
        streams.wait_until(lambda: self.is_idle(stream), health.PATIENCE_S)

    def is_idle(self, stream: _Stream) -> bool:
        return all(map(self._is_idle, (stream.stream, *(streams.pool() if stream.hidden else ()))))

    def close(self) -> None:
        self._listeners = ()


def _uses_cuda(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if getattr(kwargs.get("device"), "type", None) == "cuda":
        return True
    return any(tensor.is_cuda for tensor in torch_private.tensors_in(args, kwargs))


def _work_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Work, int]:
    """Return an operator's `Work`, and the size in bytes of the pinned block it copies, or 0."""
    if name == "lift_fresh":  # torch.tensor(..., device="cuda") has just uploaded it
        return Work.BLOCKING_UPLOAD, 0
    if name == "copy_" and isinstance(args[1], torch.Tensor):
        source, to_cuda = args[1], args[0].is_cuda
        host = source if to_cuda else args[0]
        runs_on = len(args) > 2 and args[2] and host.is_pinned()
    elif name == "_to_copy":
        host = source = args[0]
        to_cuda = (kwargs.get("device") or source.device).type == "cuda"
        runs_on = kwargs.get("non_blocking") and (not to_cuda or source.is_pinned())
    else:
        return Work.KERNEL, 0
    if source.is_cuda == to_cuda:
        return Work.KERNEL, 0
    if not runs_on:
        return Work.BLOCKING_UPLOAD if to_cuda else Work.BLOCKING_DOWNLOAD, 0
    size = host.nbytes if host.is_cuda else host.untyped_storage().nbytes()
    return Work.UPLOAD if to_cuda else Work.DOWNLOAD, size


def _waits(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether an operator needs a value from the GPU before it can return."""
    if name_of(operator) in _INDEXING:
        masks = [i for i in args[1] if i is not None and i.dtype in (torch.bool, torch.uint8)]
        fills = len(args) > 2 and len(masks) == 1 and args[2].is_cpu and args[2].numel() == 1
        return any(mask.is_cuda for mask in masks) and not fills
    return kwargs.get("output_size") is None and any(t in operator.tags for t in _READS_VALUES)
