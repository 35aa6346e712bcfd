"""The exceptions that steer a check. None of them reaches the user's code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

GUARD_IT = "Put it behind `if not syncguard.is_replaying():` to have this step checked."


class CannotReplay(BaseException):
    """The check must be skipped. Not an Exception, so that the step's own handlers let it by.

    `reason` is what `report.skipped` counts. `way_out` is printed with its first occurrence.
    """

    def __init__(self, reason: str, way_out: str = "") -> None:
        super().__init__(reason)
        self.reason, self.way_out = reason, way_out


class StepRaised(CannotReplay):
    """The step raised in a replay, where that cannot count as a wrong result."""


class GuardDisabled(Exception):
    """The guard has failed on another rank."""


class UsersError(BaseException):
    """Carries an error of the user's code past the guard's handling of its own failures."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    @classmethod
    @contextmanager
    def carrying(cls) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise cls(error) from None


def exclude_it(*names: str) -> str:
    harmed = "it" if len(names) == 1 else "them"
    return f"If a replay does {harmed} no harm, pass exclude={list(names)!r}."


def add_note(error: BaseException, note: str) -> None:
    """As the method does, which Python 3.10 lacks. Its tracebacks do not show notes."""
    vars(error).setdefault("__notes__", []).append(note)
