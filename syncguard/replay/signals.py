"""Defers signals during a check, so that their handlers see and change the real state."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from syncguard.base.process import is_replaying

_URGENT = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class DeferredSignals:
    """This context defers each signal that has a Python handler, except a second Ctrl-C.

    Args:
        around_handlers: It returns the context in which each deferred handler is run at the end.
    """

    def __init__(self, around_handlers: Callable[[], AbstractContextManager[object]]) -> None:
        self._around_handlers = around_handlers
        self.pending: list[int] = []
        self._handlers: dict[int, Any] = {}

    @property
    def is_urgent(self) -> bool:
        """Return whether a pending signal may end the job.

        A timer's signal can wait for the check.
        """
        return any(getattr(signal, name, None) in self.pending for name in _URGENT)

    def __enter__(self) -> DeferredSignals:
        if threading.current_thread() is threading.main_thread():
            for number in signal.valid_signals():
                if callable(signal.getsignal(number)):
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self.pending and is_replaying():
            self.pending.remove(number)
            raise KeyboardInterrupt
        if number != signal.SIGINT or number not in self.pending:
            self.pending.append(number)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        for number in self.pending:
            if callable(handler := signal.getsignal(number)):
                with self._around_handlers():
                    handler(number, sys._getframe(1))
