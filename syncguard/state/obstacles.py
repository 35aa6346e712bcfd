"""Describes the obstacles that keep a step from being replayed, and words the advice on them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from syncguard.base import stacks
from syncguard.base.errors import GUARD_IT, CannotReplay, exclude_it
from syncguard.state import policy, stop_types
from syncguard.state.natives import Native


class Obstacle(NamedTuple):
    """An `Obstacle` is an object or code that a replay must not use, as no rollback undoes that."""

    what: str
    """This says what the step would do, worded to follow "the step"."""
    name: str
    """This is the obstacle's path or package. Unless `way_out` is set, giving it in `exclude=` lets
    the step use the obstacle."""
    is_code: bool = False
    """This is true if the obstacle is code. It is then reported with the line that would run it."""
    way_out: str = ""
    """This is the advice for an obstacle that `exclude=` does not help with."""

    @property
    def can_be_excluded(self) -> bool:
        return bool(self.name) and not self.way_out

    def described(self, place: str = "") -> str:
        details = ", ".join(filter(None, (self.name, place if self.is_code else "")))
        return f"{self.what} ({details})" if details else self.what


def obstacle_of(native: Native, subject: str = "") -> Obstacle:
    """Return the `Obstacle` for some native code that the policy refuses.

    It advises `exclude=` for a library, which a user can vouch for. It does not for the known side
    effects of Python and the frameworks.
    """
    what = (policy.FILE if native.rule is policy.REPLACED else native.rule).detail
    is_known = stop_types.is_standard(native.name) or native.package in stacks.FRAMEWORKS
    if is_known and native.rule is not policy.UNKNOWN:
        return Obstacle(what, subject, is_code=True, way_out=GUARD_IT)
    return Obstacle(what, native.package, is_code=True)


def refusal_for(
    met: Sequence[Obstacle], place: str, ahead: Iterable[Obstacle], excluded: Sequence[str]
) -> CannotReplay:
    """Return the `CannotReplay` that skips a check, with the `exclude=` that would let it run.

    Args:
        met: The obstacles that a replay has run into.
        place: The line at which it ran into them, or "".
        ahead: The obstacles that may lie further on, which the advice names too.
        excluded: The names that are excluded already.
    """
    reason = "the step " + "; it ".join(dict.fromkeys(each.described(place) for each in met))
    advice = [each.way_out or (GUARD_IT if each.is_code else "") for each in met]
    if names := [each.name for each in met if each.can_be_excluded]:
        others = {e.name: e.described() for e in ahead if e.can_be_excluded and e.name not in names}
        if others:
            advice.insert(0, f"Further on, it may be that it {'; it '.join(others.values())}.")
        advice.append(exclude_it(*dict.fromkeys([*excluded, *names, *others])))
    return CannotReplay(reason, " ".join(filter(None, dict.fromkeys(advice))))
