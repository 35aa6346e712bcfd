"""Defines the exceptions that cut a check short or pass through it. The user's code gets none."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

GUARD_IT = "Put it behind `if not syncguard.is_replaying():` to have this step checked."


class CannotReplay(BaseException):
    """This is raised when a step cannot be replayed, so that its check must be skipped.

    It is not an `Exception`, so the step's own handlers let it pass.

    Args:
        reason: `report.skipped` counts the skipped checks under this text.
        way_out: This advice is printed the first time that the reason occurs.
    """

    def __init__(self, reason: str, way_out: str = "") -> None:
        super().__init__(reason)
        self.reason, self.way_out = reason, way_out


class StepRaised(CannotReplay):
    """This skips a check whose step raised in a replay, where the error is no evidence of a bug."""


class GuardDisabled(Exception):
    """This is raised when the guard has failed on another rank."""


class UsersError(BaseException):
    """This carries an error of the user's code past the guard's handling of its own failures."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    @classmethod
    @contextmanager
    def carrying(cls) -> Iterator[None]:
        """Re-raise any `Exception` from the `with` block as a `UsersError`."""
        try:
            yield
        except Exception as error:
            raise cls(error) from None


def exclude_it(*names: str) -> str:
    """Return the advice to leave some named objects out of the rollback."""
    harmed = "it" if len(names) == 1 else "them"
    return f"If a replay does {harmed} no harm, pass exclude={list(names)!r}."


def add_note(error: BaseException, note: str) -> None:
    """Add a note to an error, as `BaseException.add_note` does from Python 3.11.

    Python 3.10 keeps the note, but does not show it in tracebacks.
    """
    vars(error).setdefault("__notes__", []).append(note)
