"""This module words a mismatch of ranks as a finding, and lists the ranks' positions for a hang."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from syncguard.base import stacks, torch_private
from syncguard.detectors.ranks import causes
from syncguard.detectors.ranks.comparison import Mismatch, Proof, RankView, sides_of
from syncguard.detectors.ranks.position import FAILED, WAITING, Collective, Position
from syncguard.findings import Finding, Frame, Site
from syncguard.reporting.text import ranks_named
from syncguard.state import frameworks

_MOST_SIDES = 4  # so that a finding on a thousand ranks still fits one screen
_WRAPPERS = ("torch/distributed/", "ignite/distributed/", "utilities/distributed", "/strategies/")
_LOOP_FUNCTIONS = ("run", "_run")
_SYMPTOMS = {
    Proof.DIFFERENT: "The ranks are in different collectives, so the job cannot go on.",
    Proof.CROSSED: "Two ranks each wait in a collective that the other has not come to.",
    Proof.ENDED: "Some ranks wait in a loop's collective, and others have ended the loop.",
    Proof.KEYS: "One reduction mixes different metrics. Nothing hangs, but the values are wrong.",
    Proof.LINES: "One reduction mixes different values. Nothing hangs, but the results are wrong.",
}


def finding(mismatch: Mismatch, gaps: Sequence[str]) -> Finding:
    """Return the finding for a mismatch. `gaps` are sentences on what could not be compared."""
    cause = causes.cause_of(mismatch)
    odd = mismatch.sides[cause.odd]
    sides = [odd, *(side for side in mismatch.sides if side is not odd)]
    shown, rest = sides[:_MOST_SIDES], [view for side in sides[_MOST_SIDES:] for view in side]
    evidence: dict[str, Any] = {
        "odd_ranks": [view.position.rank for view in odd],
        "lanes": [_lane(side, side is odd, cause.is_uneven) for side in shown],
        "silent": mismatch.is_silent,
        "notes": [*([f"Elsewhere again: {_name(rest)}."] if rest else []), *gaps],
    }
    calls = (side[0].call for side in shown)
    if metrics := [call.label for call in calls if call is not None and call.label]:
        evidence["metrics"] = metrics
    if (before := mismatch.before) is not None:
        evidence["last_together"] = f"{_doing(before)} at {stacks.location(_site([before]))}"
    progress = odd[0].progress
    subject = _name(odd) if len(odd) == 1 else f"each of {_name(odd)}"
    return Finding(
        kind="rank-mismatch",
        rank=odd[0].position.rank,
        loop=progress.kind,
        step=progress.step,
        batch_index=progress.batch_index,
        message=f"{_SYMPTOMS[mismatch.proof]}\nMost likely, {subject} {cause.text}.",
        fix=cause.fix,
        sites=tuple(map(_site, shown)),
        evidence=evidence,
    )


def gaps(positions: Sequence[Position]) -> list[str]:
    """Return a sentence for each set of ranks that could not be compared."""
    size = positions[0].size if positions else 0
    notes = []
    if missing := set(range(size)) - {position.rank for position in positions}:
        notes.append(f"Not compared: {ranks_named(missing)}, from which nothing has come.")
    if blind := [position.rank for position in positions if not position.has_recorder]:
        notes.append(
            f"Not compared: the collectives of {ranks_named(blind)}, whose Flight Recorder is off. "
            f"Set {torch_private.FLIGHT_RECORDER_VARIABLE}=2000 before the job starts. That does "
            "not help a backend that has none, such as nccl2 or an older torch's gloo."
        )
    return notes


def lanes_of_a_hang(positions: Sequence[Position]) -> list[dict[str, Any]]:
    """Return one row of a hang's table for each set of ranks that are in the same place."""
    views = [RankView(position, _awaited(position), position.now) for position in positions]
    return [_lane(side) for side in sides_of(views)[: 2 * _MOST_SIDES]]


def _awaited(position: Position) -> Collective | None:
    if position.state == WAITING:
        for history in position.groups.values():
            if history.waits_in is not None:
                return position.calls[history.calls[history.waits_in - history.first]]
    return None


def _lane(
    side: Sequence[RankView], is_odd: bool = False, is_uneven: bool = False
) -> dict[str, Any]:
    """Return the row of a finding's table for one set of ranks that do the same thing."""
    return {
        "ranks": _name(side),
        "doing": _doing(side[0]),
        "where": stacks.location(_site(side)),
        "batches": _batches(side, is_uneven),
        "odd": is_odd,
    }


def _name(side: Sequence[RankView]) -> str:
    return ranks_named(view.position.rank for view in side)


def _doing(view: RankView) -> str:
    """Return a phrase for a rank's current collective, such as "all_reduce of gradients"."""
    if (call := view.call) is None:
        return "has failed" if view.position.state == FAILED else "in no collective"
    if call.label:
        return f"{call.operator} of {call.label!r}"
    contents = "gradients" if causes.is_reducing_gradients(view) else call.size
    return f"{call.operator} of {contents}" if contents else call.operator


def _batches(side: Sequence[RankView], is_uneven: bool) -> str:
    """Return a phrase for how many batches some ranks have begun, such as "16 train batches".

    A framework's own collective can come between two steps, for the batch that it starts. That
    batch is counted too.
    """
    progress = side[0].progress
    is_starting = is_uneven and not (progress.is_in_step or causes.is_past_its_batches(side[0]))
    counts = [view.progress.batches + is_starting for view in side]
    span = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else f"{counts[0]}"
    noun = "batch" if max(counts) == 1 else "batches"
    counting = ", counting this one" if progress.is_in_step or is_starting else ""
    return f"{span} {progress.kind} {noun}{counting}"


def _site(side: Sequence[RankView]) -> Site:
    """Return the source line that a set of ranks is at, skipping `torch.distributed`'s wrappers.

    The user's line that starts a trainer says nothing, so the framework's own line stands for it.
    """
    view = side[0]
    stack = view.stack or view.position.frames(view.position.stack)
    stack = tuple(itertools.dropwhile(_is_wrapper, stack))
    packages = frameworks.named("packages")
    depths = [depth for depth, f in enumerate(stack) if stacks.library_of(f.file) in packages]
    if any(stack[depth].function in _LOOP_FUNCTIONS for depth in depths):
        stack = stack[: depths[-1] + 1]
    return stacks.site_of(_name(side), stack, _doing(view))


def _is_wrapper(frame: Frame) -> bool:
    return any(part in frame.file for part in _WRAPPERS)
