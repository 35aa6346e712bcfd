"""Injects a plan's delays and syncs as a replay's launches arrive from either interceptor."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch

from syncguard.base import stacks, torch_private
from syncguard.base.patching import patched
from syncguard.base.process import is_replaying, own_work
from syncguard.cuda import health, streams
from syncguard.cuda.events import Interceptor, StreamLaunch, SyncEvent, Work
from syncguard.replay.plan import Plan, Workaround
from syncguard.replay.recorder import TraceRecorder

_SIGNAL_S = 0.01
"""A kernel that outlasts the whole step by this many seconds is taken to await a later launch.

A smaller margin would stop waiting for a kernel that is only slow. A larger one costs time in each
replay of a kernel that does await a launch.
"""


class DelayInjector:
    """A `DelayInjector` delays streams inside a plan's window, and synchronizes outside it.

    Every wait is a poll with a limit, and after one has timed out the replay makes no more waits.

    A custom kernel may wait for a flag that a later launch sets. While one is unfinished, a stream
    that stays busy for longer than the whole step is left running, and the replay goes on.

    Once a replay has launched a collective, the GPU depends on other ranks, and so:

    - nothing is waited for until the next launch that is not NCCL's, because NCCL starts its
      transfers only when its launches have returned;
    - a send or a receive is never waited for, because its partner may need what comes after it.
    """

    def __init__(
        self,
        interceptor: Interceptor,
        recorder: TraceRecorder,
        plan: Plan,
        workarounds: Sequence[Workaround] = (),
        may_wait: Callable[[], bool] = lambda: True,
    ) -> None:
        """Set up the delays and syncs of one replay.

        Args:
            interceptor: It reports the launches, and carries out delays and waits.
            recorder: It builds the replay's trace.
            plan: Where to delay streams, and where to synchronize.
            workarounds: The waits that known races lack.
            may_wait: It says whether the collective that is being launched may be waited for.
        """
        self.timed_out = False
        self._interceptor, self._recorder, self._trace = interceptor, recorder, recorder.trace
        self._plan, self._workarounds, self._may_wait = plan, workarounds, may_wait
        self._in_collective = self._sync_is_put_off = False
        self._not_waited_for: set[Hashable] = set()
        self._busy: dict[Hashable, bool] = {}
        """This maps each stream not yet seen to be idle to whether one of its kernels may be
        waiting for a flag that a later launch sets."""
        self._left_running: set[Hashable] = set()
        self._last_stream: Hashable = None
        # A stream keeps its own order, so bisection syncs only where another stream or the host
        # comes next. The reference takes no such short cut, nor do operators, which hide streams.
        self._defers_syncs = plan.end > 0 and interceptor.method == "launches"
        self._owes_sync = False

    @contextmanager
    def injecting(self) -> Iterator[None]:
        """Carry out the plan during one replay.

        The recorder listens first, so the launch being handled is always the last of the recorder's
        trace.
        """
        polls: list[tuple[Any, str]] = [(torch.cuda.Event, "query"), (torch.cuda.Stream, "query")]
        if torch.distributed.is_available():
            polls.append((torch.distributed.Work, "is_completed"))
        with ExitStack() as stack:
            for kind, name in polls:
                stack.enter_context(patched(kind, name, self._succeeding(getattr(kind, name))))
            if self._plan.line is not None:
                stack.callback(sys.settrace, sys.gettrace())
                sys.settrace(self._on_trace_event)
            stack.enter_context(self._interceptor.listening(self._recorder, self))
            yield

    def _succeeding(self, poll: Callable[[Any], bool]) -> Callable[[Any], bool]:
        """Wrap a poll such as `Event.query` so that, in a replay, it first waits for success.

        A step that polls is correct whatever the answer is, but its values would depend on the
        delays.
        """

        @torch_private.never_compiled
        @own_work
        def answer(pollable: Any) -> bool:
            if is_replaying():
                with self._recorder.polling():
                    self._wait_until(lambda: poll(pollable))
            return bool(poll(pollable))

        return answer

    def before_launch(self, event: StreamLaunch) -> None:
        index, plan = len(self._trace.launches) - 1, self._plan
        stream, is_collective = event.stream, event.is_collective
        switches, self._last_stream = stream != self._last_stream, stream
        self._apply_workarounds(stream)
        self._in_collective &= is_collective
        owes_sync = self._sync_is_put_off or (self._owes_sync and (switches or index == plan.start))
        if 2 * index == plan.end or owes_sync:
            self._synchronize()
        self._in_collective = is_collective
        self._busy[stream] = self._busy.get(stream, False) or event.may_await_signal
        if switches:  # the signal may have been given since
            self._left_running.discard(stream)
        if is_collective and not self._may_wait():
            self._not_waited_for.add(stream)
        elif not is_collective:
            self._not_waited_for.discard(stream)
        if index in plan.delays and index >= plan.start and 2 * index < plan.end:
            self._interceptor.delay(stream, plan.delays[index])

    def _apply_workarounds(self, stream: Hashable) -> None:
        """Make the current launch's stream wait for the streams that its workarounds specify."""
        for workaround in self._workarounds:
            is_here = workaround.place == self._trace.launches[-1].place
            if is_here and workaround.awaited is not None:
                used = list(self._recorder.streams)
                if workaround.awaited < len(used):
                    self._interceptor.wait_stream(stream, used[workaround.awaited])

    def after_launch(self) -> None:
        launches, plan = self._trace.launches, self._plan
        index = len(launches) - 1
        if plan.idle_s and index == plan.start - 1:
            self._synchronize()
            self._interceptor.delay(self._last_stream, plan.idle_s)
            self._busy.setdefault(self._last_stream, False)
        elif index < plan.start or 2 * index + 1 >= plan.end:
            is_kernel = launches[index].work is Work.KERNEL
            self._owes_sync = self._defers_syncs and is_kernel and 2 * index + 1 != plan.end
            if not self._owes_sync:
                self._synchronize()
        elif self._workarounds and Workaround(launches[index].place) in self._workarounds:
            self._synchronize(self._last_stream)

    def on_sync(self, event: SyncEvent) -> None:
        pass

    def _synchronize(self, stream: Hashable = None) -> None:
        """Wait for one stream, or for all if none is given."""
        self._owes_sync, self._sync_is_put_off = False, self._in_collective
        if self._in_collective:
            return
        for busy in list(self._busy):
            is_wanted = stream in (None, busy) and busy not in self._not_waited_for
            if is_wanted and not self.timed_out and self._becomes_idle(busy):
                del self._busy[busy]
                self._left_running.discard(busy)

    def _becomes_idle(self, stream: Hashable) -> bool:
        is_idle = functools.partial(self._interceptor.is_idle, stream)
        if stream in self._left_running:
            return is_idle()
        if not any(self._busy.values()):
            return self._wait_until(is_idle)
        if not streams.wait_until(is_idle, _SIGNAL_S + self._plan.longest_wait_s):
            self._left_running.add(stream)
            self._trace.left_running = True
        return stream not in self._left_running

    def _wait_until(self, is_done: Callable[[], bool]) -> bool:
        patience_s = health.PATIENCE_S + self._plan.longest_wait_s
        self.timed_out = self.timed_out or not streams.wait_until(is_done, patience_s)
        return not self.timed_out

    @torch_private.never_compiled
    def _on_trace_event(self, frame: FrameType, event: str, _: object) -> Any:
        """Record a stack for each of the user's lines between two launches, and sync at one line.

        This is the `sys.settrace` callback. It records after the last launch before `Plan.end`, and
        waits for the GPU once `Plan.line` lines have run.
        """
        if event == "call":
            return self._on_trace_event if stacks.runs_users_code(frame) else None
        if 2 * len(self._trace.launches) == self._plan.end:
            if len(self._trace.lines) == self._plan.line:
                self._in_collective = False
                self._synchronize()
            resumed = frame.f_back if event == "return" else frame
            self._trace.lines.append(stacks.capture(resumed))
        return self._on_trace_event
