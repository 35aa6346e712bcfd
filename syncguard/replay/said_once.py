"""Emits the once-only warnings and log messages that muting the replays would otherwise lose.

Libraries remember the messages that they have emitted, in caches and in C++, which no rollback
restores. A once-only message comes in a check's first replay and in no other, and the real step
will not repeat it.
"""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from syncguard.base import stacks, torch_private
from syncguard.base.patching import patched, warning_filter
from syncguard.base.process import is_replaying, own_work


class _InReplays:
    """This stands in for a warning filter's pattern, and matches only on the replaying thread."""

    pattern = ""
    """This is an empty pattern text, for libraries such as scikit-learn that copy the filters."""

    @staticmethod
    @torch_private.never_compiled
    @own_work
    def match(_: str) -> bool:
        return is_replaying()


class _Message(NamedTuple):
    """A `_Message` is a warning or a log record that has been held back."""

    say: Callable[[], object]
    is_meant_once: bool
    """This says whether the message came through a function such as `warning_once`."""


class SaidOnce:
    """`SaidOnce` mutes warnings and logs in a check's replays, then emits the once-only ones."""

    def __init__(self) -> None:
        self._replays = 0
        self._held: dict[tuple[Hashable, str], _Message] = {}
        """This has the first replay's messages in order, by their source line and their text."""
        self._repeated: set[Hashable] = set()
        """This has the source line of each later replay's message, both alone and with its text."""

    @property
    def holds_messages(self) -> bool:
        return bool(self._unrepeated())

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
            self._held.setdefault((source, text), _Message(say, is_meant_once))
        else:
            self._repeated.update((source, (source, text)))

    def _unrepeated(self) -> list[_Message]:
        """Return the first replay's messages that no later replay repeated.

        They are matched by source line, since a line may give a new text each time. A message from
        a function such as `warning_once` is matched by its text too.
        """
        return [
            message
            for (source, text), message in self._held.items()
            if ((source, text) if message.is_meant_once else source) not in self._repeated
        ]

    def say(self, has_repeated: bool) -> None:
        """Emit the muted warnings and log messages that came only in the first replay.

        Args:
            has_repeated: Whether a second whole replay has run. Without one, only a function's name
                can show that a message is meant once.
        """
        messages, self._held = self._unrepeated(), {}
        for say, is_meant_once in messages:
            if has_repeated or is_meant_once:
                with suppress(Warning):  # the job's filters make it an error
                    say()
