"""Abandons a replay that waits for an event which cannot happen until the check is over.

The fence stops the waiting calls that it knows. This module ends other waits, such as a loop that
polls a flag or a file.
"""

from __future__ import annotations

import dis
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from syncguard.base import python_private
from syncguard.base.errors import GUARD_IT, CannotReplay
from syncguard.base.process import OWN_THREAD
from syncguard.replay import calls
from syncguard.replay.threads import HeldThreads

_TICK_S = 0.1
_SHORTEST_S, _STEPS, _UNTIMED_S = 3.0, 50, 30.0
"""A replay may wait for 3 s plus the time of 50 steps, or 30 s if the step has not been timed.

Less would end slow replays that are healthy, and more would stall the job for a wait that never
ends.
"""
_LOCK_S = 1.0
_WAKING = signal.SIGURG  # nothing happens if it arrives late


class _Overdue(CannotReplay):
    """This error is raised in a replay that has waited for too long."""

    def __init__(self) -> None:
        super().__init__("the step waits for something that a replay does not get", GUARD_IT)


class Deadline:
    """A `Deadline` has a thread that interrupts any replay of one check that waits for too long.

    Args:
        step_seconds: A real step's duration in seconds, or 0 if that is not known.
        threads: The threads that the check has paused.
        may_be_waiting: Time counts as waiting only while this function returns true.
    """

    def __init__(
        self, step_seconds: float, threads: HeldThreads, may_be_waiting: Callable[[], bool]
    ) -> None:
        self._allowed_s = _SHORTEST_S + _STEPS * step_seconds if step_seconds else _UNTIMED_S
        self._threads, self._may_be_waiting = threads, may_be_waiting
        self._ident = threading.get_ident()
        self._left_s, self._is_counting = 0.0, False
        self._place = ""
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._can_wake = threading.current_thread() is threading.main_thread()
        self._can_wake &= signal.getsignal(_WAKING) == signal.SIG_DFL
        if self._can_wake:
            signal.signal(_WAKING, self._on_wake)
        self._thread = threading.Thread(target=self._count_down, name=OWN_THREAD, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        if self._can_wake:
            signal.signal(_WAKING, signal.SIG_DFL)

    def _on_wake(self, *_: object) -> None:
        """Handle the waking signal by doing nothing, so that the pending `_Overdue` is raised.

        Only a signal ends the wait for a lock.
        """

    @contextmanager
    def counting(self, delays_s: float) -> Iterator[None]:
        """Time a replayed step, and interrupt it with `CannotReplay` if it waits for too long.

        Args:
            delays_s: The seconds for which the replay's plan delays streams.
        """
        self._left_s, self._place = self._allowed_s + 2 * delays_s, ""
        try:
            self._is_counting = True
            yield
        except _Overdue:
            pass
        finally:
            self._is_counting = False
            self._stop()
        if self._place:
            overdue = _Overdue()
            raise CannotReplay(f"{overdue.reason} ({self._place})", overdue.way_out)

    def _stop(self) -> None:
        """Let an `_Overdue` that is still pending on this thread be raised, and swallow it.

        Cancelling the exception would leave Python 3.11 with a flag on which traced threads spin
        for ever.
        """
        with suppress(_Overdue):
            with self._lock:
                pass
            if self._place:
                python_private.raise_in_thread(self._ident, _Overdue)
                time.sleep(0)

    def _count_down(self) -> None:
        while not self._closed.wait(_TICK_S):
            with self._lock:
                if self._is_counting and self._may_be_waiting():
                    self._left_s -= _TICK_S
                    if self._left_s < 0:
                        self._interrupt(sys._current_frames()[self._ident], -self._left_s)

    def _interrupt(self, frame: FrameType, overdue_s: float) -> None:
        self._place = self._place or calls.place_in_step(frame) or "in its own code"
        python_private.raise_in_thread(self._ident, _Overdue)
        if self._can_wake:
            signal.pthread_kill(self._ident, _WAKING)
        elif overdue_s > _LOCK_S and _is_taking_a_lock(frame):
            self._threads.let_go()  # one of them has it, and nothing else can end this wait


def _is_taking_a_lock(frame: FrameType) -> bool:
    code = frame.f_code
    is_with = "WITH" in dis.opname[code.co_code[frame.f_lasti]]
    return is_with or not {"acquire", "__enter__"}.isdisjoint(code.co_names)
