"""Notices other users of CUPTI just before they subscribe, since a process has one subscriber."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import torch

from syncguard.base import torch_private, triton_private
from syncguard.base.patching import patched

_TEARDOWN, _SAFE_TEARDOWN_FROM = "TEARDOWN_CUPTI", (12, 6)
_Call = functools.partial[Any]


class Subscriber(Protocol):
    """A `Subscriber` uses CUPTI, and releases it whenever a profiler needs it."""

    def give_way(self, to_proton: bool) -> None:
        """Release CUPTI for a profiler that is starting: Proton if `to_proton`, or else torch's."""

    def take_back(self, is_torn_down: bool) -> None:
        """Take CUPTI back from a profiler that has ended.

        `is_torn_down` says that the profiler was asked to tear CUPTI down, which takes a moment.
        """


class ProfilerHooks:
    """This object wraps the calls that start and end torch's profiler and Proton, until closed."""

    def __init__(self, subscriber: Subscriber) -> None:
        self._subscriber, self._patches = subscriber, ExitStack()
        self._is_preparing = False
        self._wrap(*torch_private.PROFILE_MOVES_ON, self._move_on)
        self._wrap(*torch_private.PROFILER_STARTS, functools.partial(self._start, False))
        self._wrap(*torch_private.PROFILER_ENDS, self._end_torchs)
        self._awaits_proton = triton_private.PROTON not in sys.modules
        if self._awaits_proton:
            sys.meta_path.insert(0, self)
            self._patches.callback(sys.meta_path.remove, self)
        else:
            self._wrap_proton()

    def close(self) -> None:
        self._patches.close()

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        """Wrap Proton's start and end calls as it is imported. This import hook finds nothing."""
        if name == triton_private.PROTON and self._awaits_proton:
            self._awaits_proton = False
            self._wrap_proton()

    def _wrap_proton(self) -> None:
        if (library := triton_private.proton_library()) is not None:
            for name in triton_private.PROTON_STARTS:
                self._wrap(library, name, functools.partial(self._start, True))
            for name in triton_private.PROTON_ENDS:
                self._wrap(library, name, self._end_proton)

    def _wrap(self, owner: Any, name: str, around: Callable[[_Call], Any]) -> None:
        if (original := getattr(owner, name, None)) is None:
            return

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(functools.partial(original, *args, **kwargs))

        self._patches.enter_context(patched(owner, name, wrapper))

    def _move_on(self, move: _Call) -> Any:
        """Move a profiler to its next phase, releasing CUPTI first if the move starts a trace."""
        if not torch_private.prepares_a_trace(*move.args, **move.keywords):
            return move()
        self._is_preparing = True
        try:
            return self._start(False, move)
        finally:
            self._is_preparing = False

    def _start(self, is_proton: bool, start: _Call) -> Any:
        self._subscriber.give_way(is_proton)
        return start()

    def _end_proton(self, end: _Call) -> Any:
        try:
            return end()
        finally:
            self._subscriber.take_back(False)

    def _end_torchs(self, end: _Call) -> Any:
        """End torch's profiler, and ask it to release CUPTI, or it would keep CUPTI for good."""
        if self._is_preparing:  # the next trace follows at once
            return end()
        version = tuple(map(int, (torch.version.cuda or "0").split(".")[:2]))
        asks = _TEARDOWN not in os.environ and version >= _SAFE_TEARDOWN_FROM
        if asks:
            os.environ[_TEARDOWN] = "1"
        try:
            return end()
        finally:
            self._subscriber.take_back(os.environ.get(_TEARDOWN) == "1")
            if asks:
                del os.environ[_TEARDOWN]
