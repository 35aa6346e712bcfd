"""Turns the CUDA events of one replay into a trace."""

from __future__ import annotations

import sys
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from syncguard.base import layers, stacks, torch_private
from syncguard.cuda.events import EventRecord, HostSync, StreamLaunch, StreamWait, SyncEvent, Work
from syncguard.replay.plan import Launch, Trace, Wait

_BLOCKING = {Work.UPLOAD: Work.BLOCKING_UPLOAD, Work.DOWNLOAD: Work.BLOCKING_DOWNLOAD}


class TraceRecorder:
    """A `TraceRecorder` listens to a replay's launches and syncs, and changes none of them.

    Args:
        describe: Whether to keep a stack for each launch and each wait.
        find_places: Whether to keep at least the line of each launch.
    """

    def __init__(self, describe: bool = False, find_places: bool = False) -> None:
        self.trace = Trace()
        self.streams: dict[Hashable, int] = {}
        """This maps each stream to its number. Streams are numbered in the order of first use."""
        self.operation = ""
        """This names the running operator. A dispatch mode keeps it current, if there is one."""
        self.reads_a_bool = False
        """This says whether the latest operator turns a tensor into a Python bool."""
        self._describes, self._finds_places = describe, describe or find_places
        self._stacks: dict[Hashable, tuple[stacks.Stack, Hashable, Hashable]] = {}
        self._last_stream: Hashable = None
        self._caught_up, self._polling = True, False
        self._copy_call: Hashable = None

    def before_launch(self, event: StreamLaunch) -> None:
        stream, work, operation = event.stream, event.work, event.operation or self.operation
        if stream not in self.streams:
            self.streams[stream] = len(self.streams)
            self.trace.handles.append(event.handle)
        fresh = self._caught_up or stream != self._last_stream
        number = self.streams[stream]
        launch = Launch(number, work, fresh, operation, event.source, time.perf_counter())
        self.trace.launches.append(launch)
        if not event.from_math_library:
            self.trace.general_streams.add(number)
        self._last_stream, self._caught_up = stream, False
        self._copy_call = None if work is Work.KERNEL else _current_call()
        if event.pinned_bytes and work is Work.DOWNLOAD:
            self.trace.pinned_blocks[event.pinned_bytes] += 1
        if self._finds_places:
            self._describe(launch)

    def _describe(self, launch: Launch) -> None:
        """Fill in a launch's `place` and, with `describe`, its stack, autograd node and module.

        Stacks are cached, since most launches share theirs with an earlier launch.
        """
        if (key := stacks.fingerprint(sys._getframe(1))) not in self._stacks:
            stack = stacks.capture()
            self._stacks[key] = stack, *_places_in(stack)
        stack, users, innermost = self._stacks[key]
        node = torch_private.running_node()
        launch.place = users or (node[0] if node else innermost)
        if self._describes:
            launch.stack, launch.node = stack, node
            launch.next_node = torch_private.next_node_number()
            launch.module = layers.running_module()

    def after_launch(self) -> None:
        pass

    def on_sync(self, event: SyncEvent) -> None:
        if isinstance(event, HostSync):
            if self._polling:
                return
            self._record_wait(event)
        elif isinstance(event, EventRecord):
            self.trace.records.append(len(self.trace.launches))
        self._caught_up = True

    def _record_wait(self, sync: HostSync) -> None:
        """Add a wait to the trace. If the same call launched a copy, mark that copy as blocking."""
        launches, waits = self.trace.launches, self.trace.waits
        copy = None
        if self._copy_call is not None and self._copy_call == _current_call():
            copy = launches[-1].work = _BLOCKING.get(launches[-1].work, launches[-1].work)
        if copy and waits and waits[-1].copy and waits[-1].position == len(launches):
            waits[-1].seconds += sync.seconds
        else:
            wait = Wait(len(launches), sync.seconds, copy, sync.operation or self.operation)
            wait.is_truth_value = self.reads_a_bool
            waits.append(wait)
            if self._describes:
                wait.stack, wait.node = stacks.capture(), torch_private.running_node()

    @contextmanager
    def polling(self) -> Iterator[None]:
        """Keep waits out of the trace in this context: they replace a poll, not a host sync."""
        self.on_sync(StreamWait())
        self._polling = True
        try:
            yield
        finally:
            self._polling = False


def _current_call() -> Hashable:
    frame = next(stacks.frames(), None)
    return () if frame is None else (frame.f_code, frame.f_lasti)


def _places_in(stack: stacks.Stack) -> tuple[Hashable, Hashable]:
    """Return the innermost line of the user's in a stack, and the innermost library line it calls.

    Either may be None. Frames outside a backward pass are left out, so that the result is the same
    whether or not autograd has a thread of its own.
    """
    first = None
    for frame in stack:
        if frame.function == torch_private.ENTERS_BACKWARD:
            break
        if stacks.is_users(frame.file):
            return (frame.file, frame.line), first
        first = first or (frame.file, frame.line)
    return None, first
