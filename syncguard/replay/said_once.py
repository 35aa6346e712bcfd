"""Gives back the warnings and log messages that muting would otherwise take from the job.

Libraries remember what they have said, in caches and in C++, where no rollback reaches. Such a
message comes in a check's first replay and in no other, and the real step will not repeat it.
"""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from syncguard.base import stacks, torch_private
from syncguard.base.patching import patched, warning_filter
from syncguard.base.process import is_replaying, own_work


class _InReplays:
    """Takes the place of a warning filter's pattern, so that other threads warn as ever."""

    @staticmethod
    @torch_private.never_compiled
    @own_work
    def match(_: str) -> bool:
        return is_replaying()


class SaidOnce:
    """Holds back the messages of one check's replays."""

    def __init__(self) -> None:
        self._replays = 0
        self._held: dict[Hashable, tuple[Callable[[], object], bool]] = {}
        """For each message of the first replay, this has what says it, and if it was meant once."""

    @property
    def holds_messages(self) -> bool:
        return bool(self._held)

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """Mute one replay's warnings and log messages."""
        self._replays += 1
        handle, show = logging.Logger.handle, warnings.showwarning

        @torch_private.never_compiled
        @own_work
        def log(logger: logging.Logger, record: logging.LogRecord) -> None:
            if not is_replaying():
                return handle(logger, record)
            with suppress(Exception):  # its arguments are about to be rolled back
                record.msg, record.args = record.getMessage(), None
                key = (logger.name, record.pathname, record.lineno)
                self._hold(key, record.msg, functools.partial(logger.handle, record))

        @torch_private.never_compiled
        @own_work
        def warn(
            message: Any, category: Any, file: str, line: int, *rest: Any, **more: Any
        ) -> None:
            if not is_replaying():
                return show(message, category, file, line, *rest, **more)
            frames = (each for each in stacks.frames() if each.f_code.co_filename == file)
            module = next((each.f_globals.get("__name__") for each in frames), None)
            again = functools.partial(warnings.warn_explicit, message, category, file, line)
            self._hold(
                (category, file, line), str(message), functools.partial(again, module or file)
            )

        with (
            patched(logging.Logger, "handle", log),
            patched(warnings, "showwarning", warn),
            warning_filter("always", _InReplays),
        ):
            yield

    def _hold(self, source: Hashable, text: str, say: Callable[[], object]) -> None:
        if self._replays == 1:
            is_meant_once = any(each.f_code.co_name.endswith("once") for each in stacks.frames())
            self._held.setdefault((source, text), (say, is_meant_once))
        else:  # the same line may give another text each time
            self._held = {
                key: held
                for key, held in self._held.items()
                if key[0] != source or (held[1] and key[1] != text)  # type: ignore[index]
            }

    def say(self, has_repeated: bool) -> None:
        """Say what came only once. With no second whole replay, a function's name must show it."""
        held, self._held = self._held, {}
        for say, is_meant_once in held.values():
            if has_repeated or is_meant_once:
                with suppress(Warning):  # the job's filters make it an error
                    say()
