"""This module defines what each rank posts of its replicas now and then, and compares the posts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import msgspec

# Smaller gaps are rounding, as when each rank perturbs its weights and takes that back (SAM).
_SMALLEST_GAP = 1e-4


class Moment(msgspec.Struct, array_like=True):
    """A `Moment` says when a sample was taken: before `step`, with `count` steps run."""

    count: int
    step: int
    batch_index: int
    is_settled: bool
    """The GPU was idle, so no other stream can have been updating the weights."""
    is_last: bool = False
    """The loop has ended, so no other sample will follow."""


class Brief(msgspec.Struct, array_like=True):
    """A `Brief` holds all that rank 0 reads of a rank while the replicas agree."""

    moment: Moment
    collectives: int
    """This counts the group's collectives. Ranks with as many steps and another count are at
    different points, and are not compared."""
    weights: int
    """One digest covers all of the weights."""
    learning_rates: list[float]
    batch: int | None
    """The batch has this digest, if it could be read."""


class Weight(msgspec.Struct, array_like=True):
    """A `Weight` describes one weight on one rank."""

    digest: int
    norm: float | None
    writes: int
    """This counts the weight's updates in place since the first sample."""
    reduction: str
    """This says how the gradient is averaged. Under DDP it is `NEVER_CALLED`, `NEVER_REDUCED` or
    `REDUCED`. If the program all-reduces it by hand, it is the number of all-reduces before that
    one.
    """


NEVER_CALLED, NEVER_REDUCED, REDUCED = "never called", "never reduced", "reduced"


class Details(msgspec.Struct, array_like=True):
    """A `Details` describes each tensor of a sample. It is read only if the briefs differ."""

    count: int
    weights: dict[str, Weight]
    optimizer_state: dict[str, int | None]


@dataclass(frozen=True)
class Drift:
    """A `Drift` says how the ranks of one group differ at one sample."""

    sides: list[list[int]]
    """These are the sets of ranks that agree, the largest first."""
    moment: Moment
    details: list[Details]
    """The details come from the first rank of each of the two largest sides."""
    gaps: dict[str, float]
    """This maps each weight that differs to the relative gap between its two norms."""
    learning_rates: list[list[float]]
    """If the two ranks in `details` have different learning rates, this holds those of each."""
    optimizer_state: list[str]
    """These tensors of the optimizer's state differ. Only the first and last samples have them."""

    @property
    def is_material(self) -> bool:
        """Return whether the ranks differ by more than rounding."""
        return bool(self.learning_rates) or max(self.gaps.values(), default=0.0) > _SMALLEST_GAP


def sides_by(briefs: Mapping[int, Brief], key: Callable[[Brief], Hashable]) -> list[list[int]]:
    """Sort ranks into sets whose briefs have the same key, the largest first."""
    sides = defaultdict(list)
    for rank, brief in sorted(briefs.items()):
        sides[key(brief)].append(rank)
    return sorted(sides.values(), key=len, reverse=True)


def drift_in(
    briefs: Mapping[int, Brief], details_of: Callable[[int], Details | None]
) -> Drift | None:
    """Return how the ranks differ, or None if they agree. Only two ranks' details are read."""
    sides = sides_by(briefs, lambda brief: (brief.weights, *brief.learning_rates))
    if len(sides) == 1:
        return None
    ranks = [side[0] for side in sides[:2]]
    ours, theirs = map(details_of, ranks)
    if ours is None or theirs is None:
        return None
    gaps = {
        name: _gap(weight.norm, theirs.weights[name].norm)
        for name, weight in ours.weights.items()
        if theirs.weights.get(name, weight).digest != weight.digest
    }
    # Stages of a pipeline that share one weight have other groups and other rates besides.
    share_all = ours.weights.keys() == theirs.weights.keys()
    rates = [briefs[rank].learning_rates for rank in ranks]
    differing = rates if share_all and rates[0] != rates[1] else []
    state = [
        n
        for n, digest in ours.optimizer_state.items()
        if theirs.optimizer_state.get(n, digest) != digest
    ]
    if not (gaps or differing or state):
        return None
    return Drift(sides, briefs[ranks[0]].moment, [ours, theirs], gaps, differing, state)


def _gap(one: float | None, other: float | None) -> float:
    """Return the relative gap between two norms. One that is not finite arrives as None."""
    if one is None or other is None:
        return float(one is not other)
    return abs(one - other) / (max(one, other) or 1)
