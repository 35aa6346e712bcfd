"""Turns a parting into a finding, and positions into a list for a hang."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from syncguard.base import stacks, torch_private
from syncguard.detectors.ranks import causes
from syncguard.detectors.ranks.comparison import Parting, Place, Proof, sides_of
from syncguard.detectors.ranks.position import FAILED, WAITING, Position
from syncguard.findings import Finding, Site
from syncguard.state import frameworks

_MOST_SIDES, _MOST_RANGES = 4, 6
_WRAPPERS = ("torch/distributed/", "ignite/distributed/", "utilities/distributed", "/strategies/")
_LOOPS = ("run", "_run")
_SYMPTOMS = {
    Proof.DIFFERENT: "The ranks are in different collectives, so the job cannot go on.",
    Proof.CROSSED: "Two ranks each wait in a collective that the other has not come to.",
    Proof.ENDED: "Some ranks wait in a loop's collective, and others have ended the loop.",
    Proof.KEYS: "One reduction mixes different metrics. Nothing hangs, but the values are wrong.",
    Proof.LINES: "One reduction mixes different values. Nothing hangs, but the results are wrong.",
}


def ranks_named(ranks: Iterable[int]) -> str:
    """Such as "ranks 0-5, 7"."""
    ranks = sorted(ranks)
    runs = [
        [r for _, r in run] for _, run in itertools.groupby(enumerate(ranks), lambda p: p[1] - p[0])
    ]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    rest = sum(map(len, runs[_MOST_RANGES:]))
    listed = ", ".join(texts[:_MOST_RANGES]) + (f" and {rest} more" if rest else "")
    return f"rank{'s' * (len(ranks) > 1)} {listed}"


def _name(side: Sequence[Place]) -> str:
    return ranks_named(each.position.rank for each in side)


def _doing(place: Place) -> str:
    if (call := place.call) is None:
        return "has failed" if place.position.state == FAILED else "in no collective"
    what = repr(call.label) if call.label else "gradients" * causes.is_reducing_gradients(place)
    return call.operator + (f" of {what}" if what else f" of {call.size}" if call.size else "")


def _batches(side: Sequence[Place], is_uneven: bool) -> str:
    """A framework's own collective can come between two steps, for the batch that it starts."""
    progress = side[0].progress
    is_starting = is_uneven and not (progress.is_in_step or causes.is_past_its_batches(side[0]))
    counts = [each.progress.batches + is_starting for each in side]
    span = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else f"{counts[0]}"
    noun = "batch" if max(counts) == 1 else "batches"
    counting = ", counting this one" * (progress.is_in_step or is_starting)
    return f"{span} {progress.kind} {noun}{counting}"


def _site(side: Sequence[Place]) -> Site:
    """The line that starts a trainer says nothing, so the framework's own line stands for it."""
    place = side[0]
    stack = place.stack or place.position.frames(place.position.stack)
    stack = tuple(itertools.dropwhile(lambda f: any(part in f.file for part in _WRAPPERS), stack))
    loop = [
        i for i, f in enumerate(stack) if stacks.library_of(f.file) in frameworks.named("packages")
    ]
    is_in_a_loop = any(stack[index].function in _LOOPS for index in loop)
    return stacks.site_of(
        _name(side), stack[: loop[-1] + 1] if is_in_a_loop else stack, _doing(place)
    )


def _lane(side: Sequence[Place], is_odd: bool = False, is_uneven: bool = False) -> dict[str, Any]:
    site = _site(side)
    return {
        "ranks": _name(side),
        "doing": _doing(side[0]),
        "where": stacks.location(site),
        "batches": _batches(side, is_uneven),
        "odd": is_odd,
    }


def mismatch(parting: Parting, gaps: Sequence[str]) -> Finding:
    cause = causes.cause_of(parting)
    odd = parting.sides[cause.odd]
    sides = [odd, *(side for side in parting.sides if side is not odd)]
    shown, rest = sides[:_MOST_SIDES], [each for side in sides[_MOST_SIDES:] for each in side]
    evidence: dict[str, Any] = {
        "odd_ranks": [each.position.rank for each in odd],
        "lanes": [_lane(side, side is odd, cause.is_uneven) for side in shown],
        "silent": parting.is_silent,
        "notes": [*([f"Elsewhere again: {_name(rest)}."] if rest else []), *gaps],
    }
    if (before := parting.before) is not None:
        evidence["last_together"] = f"{_doing(before)} at {stacks.location(_site([before]))}"
    progress = odd[0].progress
    return Finding(
        kind="rank-mismatch",
        rank=odd[0].position.rank,
        loop=progress.kind,
        step=progress.step,
        batch_index=progress.batch_index,
        message=f"{_SYMPTOMS[parting.proof]}\nMost likely, {_subject(odd)} {cause.text}.",
        fix=cause.fix,
        sites=tuple(map(_site, shown)),
        evidence=evidence,
    )


def _subject(side: Sequence[Place]) -> str:
    return _name(side) if len(side) == 1 else f"each of {_name(side)}"


def gaps(positions: Sequence[Position]) -> list[str]:
    """What could not be compared."""
    missing = set(range(positions[0].size if positions else 0)) - {p.rank for p in positions}
    blind = [each.rank for each in positions if not each.has_recorder]
    notes = {
        f"Not compared: {ranks_named(missing)}, from which nothing has come.": missing,
        f"Not compared: the collectives of {ranks_named(blind)}, whose Flight Recorder is off. "
        f"Set {torch_private.FLIGHT_RECORDER_VARIABLE}=2000 before the job starts. That does not "
        "help a backend that has none, such as nccl2 or an older torch's gloo.": blind,
    }
    return [note for note, ranks in notes.items() if ranks]


def whereabouts(positions: Sequence[Position]) -> list[dict[str, Any]]:
    """The lanes of a hang."""
    places = []
    for each in positions:
        waits = ((g, g.waits_in) for g in each.groups.values() if each.state == WAITING)
        calls = (each.calls[g.calls[n - g.first]] for g, n in waits if n is not None)
        places.append(Place(each, next(calls, None), each.now))
    return [_lane(side) for side in sides_of(places)[: 2 * _MOST_SIDES]]
