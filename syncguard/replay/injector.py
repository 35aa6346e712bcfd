"""Carries out a plan as launches arrive, whichever way they were intercepted."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any, Protocol, cast

import torch

from syncguard.base import stacks, torch_private
from syncguard.base.patching import patched
from syncguard.base.process import is_replaying
from syncguard.cuda import health
from syncguard.replay.plan import Launch, Plan, Trace, Wait, Work, Workaround

_BLOCKING = {Work.UPLOAD: Work.BLOCKING_UPLOAD, Work.DOWNLOAD: Work.BLOCKING_DOWNLOAD}


class Interceptor(Protocol):
    """Tells a conductor of each launch, and acts on streams for it."""

    method: str

    def reporting_to(self, conductor: Conductor) -> AbstractContextManager[None]: ...
    def handle(self, stream: Any) -> int | None: ...
    def delay(self, stream: Any, seconds: float) -> None: ...
    def wait_stream(self, waiter: Any, awaited: Any) -> None: ...
    def synchronize(self, stream: Any = None) -> None: ...
    def is_idle(self, stream: Any) -> bool: ...
    def close(self) -> None: ...


class Conductor:
    """Once a replay has launched a collective, the GPU depends on other ranks, and so:

    - nothing is waited for until the next launch that is not NCCL's, because NCCL starts its
      transfers only when its launches have returned;
    - a send or a receive is never waited for, because its partner may need what comes after it;
    - every wait has a limit, and after one has run out there are no more.
    """

    def __init__(
        self,
        interceptor: Interceptor | None,
        plan: Plan,
        workarounds: Sequence[Workaround] = (),
        may_wait: Callable[[], bool] = lambda: True,
    ) -> None:
        """With no interceptor there is no CUDA, and the trace stays empty.
        `may_wait` says whether the collective that is being launched may be waited for."""
        self.timed_out = False
        self._may_wait = may_wait
        self._has_collectives = self._in_collective = self._sync_is_put_off = False
        self._not_waited_for: set[Hashable] = set()
        self.trace = Trace()
        self.operation = ""
        """The operator now running, kept current by whoever watches operators."""
        self._interceptor = cast(Interceptor, interceptor)
        self._plan, self._workarounds = plan, workarounds
        self._numbers: dict[Hashable, int] = {}
        self._stacks: dict[Hashable, tuple[stacks.Stack, Hashable, Hashable]] = {}
        self._last_stream: Hashable = None
        self._caught_up, self._polling = True, False
        self._copy_call: Hashable = None
        # A stream keeps its own order, so bisection syncs only where another stream or the host
        # comes next. The reference takes no such short cut, nor do operators, which hide streams.
        self._defers_syncs = plan.end > 0 and getattr(interceptor, "method", "") == "launches"
        self._owes_sync = False

    @contextmanager
    def conducting(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._plan.line is not None:
                stack.enter_context(self._tracing_lines())
            stack.enter_context(self._watching_events())
            stack.enter_context(self._interceptor.reporting_to(self))
            yield

    def before(
        self,
        stream: Hashable,
        work: Work,
        pinned_bytes: int = 0,
        source: int = 0,
        is_collective: bool = False,
    ) -> None:
        index, plan = len(self.trace.launches), self._plan
        if stream not in self._numbers:
            self._numbers[stream] = len(self._numbers)
            self.trace.handles.append(self._interceptor.handle(stream))
        switches = stream != self._last_stream
        fresh = self._caught_up or switches
        launch = Launch(
            self._numbers[stream], work, fresh, self.operation, source, time.perf_counter()
        )
        self.trace.launches.append(launch)
        self._last_stream, self._caught_up = stream, False
        self._copy_call = None if work is Work.KERNEL else _current_call()
        if pinned_bytes and work is Work.DOWNLOAD:
            self.trace.pinned_blocks[pinned_bytes] += 1
        if plan.describe:
            launch.next_node = torch_private.next_node_number()
        if plan.describe or self._workarounds:
            self._describe(launch)
            self._apply_workarounds(launch, stream)
        self._in_collective &= is_collective
        owes_sync = self._sync_is_put_off or (self._owes_sync and (switches or index == plan.start))
        if 2 * index == plan.end or owes_sync:
            self._synchronize()
        self._in_collective = is_collective
        self._has_collectives |= is_collective
        if is_collective and not self._may_wait():
            self._not_waited_for.add(stream)
        elif not is_collective:
            self._not_waited_for.discard(stream)
        if index in plan.delays and index >= plan.start and 2 * index < plan.end:
            self._interceptor.delay(stream, plan.delays[index])

    def _describe(self, launch: Launch) -> None:
        """Most launches come from a stack that an earlier one came from."""
        if (key := stacks.fingerprint(sys._getframe(1))) not in self._stacks:
            stack = stacks.capture()
            self._stacks[key] = stack, *_places_in(stack)
        stack, users, innermost = self._stacks[key]
        node = torch_private.running_node()
        launch.place = users or (node[0] if node else innermost)
        if self._plan.describe:
            launch.stack, launch.node = stack, node

    def after(self) -> None:
        index = len(self.trace.launches) - 1
        if self._plan.idle_s and index == self._plan.start - 1:
            self._synchronize()
            self._interceptor.delay(self._last_stream, self._plan.idle_s)
        elif index < self._plan.start or 2 * index + 1 >= self._plan.end:
            is_kernel = self.trace.launches[index].work is Work.KERNEL
            self._owes_sync = self._defers_syncs and is_kernel and 2 * index + 1 != self._plan.end
            if not self._owes_sync:
                self._synchronize()
        elif (
            self._workarounds and Workaround(self.trace.launches[index].place) in self._workarounds
        ):
            self._synchronize(self._last_stream)

    def _synchronize(self, stream: Hashable = None) -> None:
        """Wait for one stream, or for all."""
        self._owes_sync, self._sync_is_put_off = False, self._in_collective
        if not self._has_collectives:
            self._interceptor.synchronize(stream)
        elif not self._in_collective:
            for each in self._numbers if stream is None else (stream,):
                if each not in self._not_waited_for:
                    self.wait_until(functools.partial(self._interceptor.is_idle, each))

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        deadline = time.perf_counter() + health.PATIENCE_S
        while not self.timed_out and not is_done():
            self.timed_out = time.perf_counter() > deadline

    def waited(self, seconds: float) -> None:
        """The host has waited. A wait in the very call that copied makes that a blocking copy."""
        if self._polling:
            return
        launches, waits = self.trace.launches, self.trace.waits
        copy = None
        if self._copy_call is not None and self._copy_call == _current_call():
            copy = launches[-1].work = _BLOCKING.get(launches[-1].work, launches[-1].work)
        self._caught_up = True
        if copy and waits and waits[-1].copy and waits[-1].position == len(launches):
            waits[-1].seconds += seconds
        else:
            waits.append(wait := Wait(len(launches), seconds, copy, self.operation))
            if self._plan.describe:
                wait.stack, wait.node = stacks.capture(), torch_private.running_node()

    def joined(self) -> None:
        """A stream has been told to wait for an event."""
        self._caught_up = True
        self.trace.joins.append(len(self.trace.launches))

    @contextmanager
    def polling(self) -> Iterator[None]:
        """A wait that stands in for a poll is the guard's, not one of the step's host syncs."""
        self.joined()
        self.trace.records.append(len(self.trace.launches))
        self._polling = True
        try:
            yield
        finally:
            self._polling = False

    def _apply_workarounds(self, launch: Launch, stream: Hashable) -> None:
        streams = list(self._numbers)
        for workaround in self._workarounds:
            if (
                workaround.place == launch.place
                and workaround.awaited is not None
                and workaround.awaited < len(streams)
            ):
                self._interceptor.wait_stream(stream, streams[workaround.awaited])

    def _watching_events(self) -> AbstractContextManager[None]:
        """Events are watched from Python: the driver records them under the allocator's lock,
        where a callback that needs the GIL could deadlock."""
        record = torch.cuda.Event.record

        @torch_private.never_compiled
        def recording(event: torch.cuda.Event, *args: Any, **kwargs: Any) -> None:
            if is_replaying():
                self._caught_up = True
                if not stacks.called_by_sharding():
                    self.trace.records.append(len(self.trace.launches))
            record(event, *args, **kwargs)

        return patched(torch.cuda.Event, "record", recording)

    @contextmanager
    def _tracing_lines(self) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(self._on_trace_event)
        try:
            yield
        finally:
            sys.settrace(before)

    @torch_private.never_compiled
    def _on_trace_event(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "call":
            return self._on_trace_event if stacks.runs_users_code(frame) else None
        if 2 * len(self.trace.launches) == self._plan.end:
            if len(self.trace.lines) == self._plan.line:
                self._in_collective = False
                self._synchronize()
            resumed = frame.f_back if event == "return" else frame
            self.trace.lines.append(stacks.capture(resumed))
        return self._on_trace_event


def _current_call() -> Hashable:
    frame = next(stacks.frames(), None)
    return () if frame is None else (frame.f_code, frame.f_lasti)


def _places_in(stack: stacks.Stack) -> tuple[Hashable, Hashable]:
    """The user's innermost line, and anyone's. What lies outside a backward pass is left out, so
    that they are the same whether or not autograd has a thread of its own."""
    first = None
    for frame in stack:
        if frame.function == torch_private.ENTERS_BACKWARD:
            break
        if stacks.is_users(frame.file):
            return (frame.file, frame.line), first
        first = first or (frame.file, frame.line)
    return None, first
