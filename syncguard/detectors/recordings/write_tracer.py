"""Finds the line of Python that changes a tensor in place, by tracing the loop's thread.

Tracing slows Python down, but changes no result. It starts only once a torn checkpoint has been
proven, so a correct job is never traced.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

import torch

from syncguard.base import stacks, torch_private
from syncguard.base.process import process


class WriteTracer:
    """A `WriteTracer` traces Python line by line to find the line that changes a tensor in place.

    It reads the tensors' version counters at every line, until one of them has changed.

    Args:
        aliases: These tensors share their memory. Each may have a version counter of its own.
    """

    def __init__(self, aliases: Sequence[torch.Tensor]) -> None:
        self.stack: stacks.Stack = ()
        """This is the stack of the write, once that has been seen."""
        self._aliases, self._pid = aliases, os.getpid()
        self._version = 0
        self._running: tuple[FrameType, int] | None = None
        """This holds the frame and the line that have run since the last trace event, or None when
        tracing has stopped.
        """

    def start(self) -> bool:
        """Trace this thread, and return False if a debugger or a coverage tool is doing so."""
        if (other := sys.gettrace()) is not None:
            return bool(other == self._on_event)
        self._version, frame = self._read_version(), sys._getframe()
        self._running = frame, frame.f_lineno
        for caller in stacks.all_frames(frame):
            caller.f_trace = self._on_event
        sys.settrace(self._on_event)
        return True

    def stop(self) -> None:
        """Stop tracing. If another thread calls this, the traced one stops at its next line."""
        self._running = None
        if sys.gettrace() == self._on_event:
            sys.settrace(None)
        for frame in stacks.all_frames(sys._getframe(1)):
            if frame.f_trace == self._on_event:
                frame.f_trace = None

    def _read_version(self) -> int:
        with torch_private.no_torch_function():
            return sum(torch_private.version(alias) or 0 for alias in self._aliases)

    @torch_private.never_compiled
    def _on_event(self, frame: FrameType, event: str, _: object) -> Any:
        with suppress(Exception):  # an error would be raised in the user's code
            if self._goes_on():
                running = frame.f_back or frame if event == "return" else frame
                self._running = running, running.f_lineno
                return self._on_event
        self.stop()
        return None

    def _goes_on(self) -> bool:
        """Save the stack if a traced tensor has changed, and return whether to go on tracing.

        Tracing also stops in a check, in the compiler and in a forked process. A check needs the
        trace function for itself, and the compiler is too slow under one. A loader's forked worker
        inherits it, but would never see the write.
        """
        if self._running is None or os.getpid() != self._pid:
            return False
        if process.one_check.locked() or torch.compiler.is_compiling():
            return False
        if self._read_version() == self._version:
            return True
        frame, line = self._running
        callers = stacks.capture(frame.f_back) if frame.f_back else ()
        self.stack = stacks.without_guard((stacks.frame_at(frame, line), *callers))
        return False
