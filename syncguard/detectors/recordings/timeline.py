"""Tells where each entry of a recording falls among the steps, and which line made it."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Collection

from syncguard.base import stacks, torch_private
from syncguard.base.stacks import Stack
from syncguard.cuda.driver_calls import Flag, Kind
from syncguard.cuda.recording import Recording
from syncguard.detectors.races.builder import HOST, RaceSide, lane_of
from syncguard.findings import Frame, Site

_LOOKS_BACK = 100_000


class Timeline:
    """A `Timeline` looks up the step, stack and stream of a recording's entry, given its index.

    An iteration runs from the end of one step to the end of the next, and has that one's serial.
    `frameworks` names the packages that run the loop.
    """

    def __init__(self, recording: Recording, frameworks: Collection[str] = ()) -> None:
        self.recording, self.entries, self._frameworks = recording, recording.entries, frameworks
        marks = (Kind.STEP_START, Kind.STEP_END)
        self._marks = [index for index, entry in enumerate(self.entries) if entry.kind in marks]

    def latest_step(self, index: int) -> int:
        """Return the serial of the last step to start before an entry, or else of the first."""
        return self.entries[self._marks[max(0, bisect.bisect(self._marks, index) - 1)]].a

    def is_in_step(self, index: int) -> bool:
        """Return whether a step made an entry, on its own thread or on autograd's."""
        place, entry = bisect.bisect(self._marks, index), self.entries[index]
        mark = self.entries[self._marks[place - 1]] if place else None
        if mark is None or mark.kind != Kind.STEP_START:
            return False
        return entry.thread == mark.thread or bool(entry.flags & Flag.AUTOGRAD)

    @functools.cached_property
    def streams_in_steps(self) -> set[int]:
        """Return the streams on which some step has launched work."""
        launches = (i for i, entry in enumerate(self.entries) if entry.kind <= Kind.MEMSET)
        return {self.entries[index].stream for index in launches if self.is_in_step(index)}

    def stream_number(self, index: int) -> int:
        """Return the number by which findings refer to an entry's stream.

        The default stream is 0. Others count from 1, in the order of first use.
        """
        entry = self.entries[index]
        if entry.flags & Flag.LEGACY:
            return 0
        launches = (other for other in self.entries if other.kind <= Kind.MEMSET)
        sides = dict.fromkeys(
            launch.stream for launch in launches if not launch.flags & Flag.LEGACY
        )
        return [*sides].index(entry.stream) + 1

    def stack(self, index: int) -> Stack:
        """Return an entry's stack, up to the step or framework loop, without SyncGuard frames."""
        entry = self.entries[index]
        stack = self.recording.stacks[entry.stack]
        if entry.flags & Flag.AUTOGRAD:
            stack += self._call_of_backward(index)
        end = next((i for i, frame in enumerate(stack) if stacks.is_boundary(frame)), None)
        if end is None:
            loop = [i for i, f in enumerate(stack) if stacks.library_of(f.file) in self._frameworks]
            end = loop[-1] + 1 if loop else len(stack)
        return stacks.without_guard(stack[:end])

    def _call_of_backward(self, index: int) -> Stack:
        """Return the stack that started the backward pass to which an entry belongs.

        Autograd's thread has no frame for that call, but the caller's last CUDA call was made in
        it.
        """
        for entry in reversed(self.entries[max(0, index - _LOOKS_BACK) : index]):
            if entry.stack and not entry.flags & Flag.AUTOGRAD:
                stack = self.recording.stacks[entry.stack]
                if any(frame.function in torch_private.BACKWARD_CALLS for frame in stack[:4]):
                    return tuple(itertools.dropwhile(_is_torchs, stack))
        return ()

    def side(self, index: int) -> RaceSide:
        """Return an entry's stack and its stream, or the host, as one of a race's two sides."""
        entry = self.entries[index]
        lane = lane_of(self.stream_number(index)) if entry.kind <= Kind.MEMSET else HOST
        operation = "backward pass" if entry.flags & Flag.AUTOGRAD else ""
        return RaceSide(self.stack(index), lane, entry.stream, operation=operation)

    def site(self, role: str, index: int) -> Site:
        return self.side(index).site(role)


def _is_torchs(frame: Frame) -> bool:
    return stacks.library_of(frame.file) == "torch"
