"""This module defines and compares the samples that ranks post of their replicated weights."""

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
    """A `Brief` is the short form of a rank's sample, and all that is read while ranks agree."""

    moment: Moment
    collectives: int
    """This counts the collectives that the rank has issued in the group. Ranks that have run as
    many steps but differ in this count are at different points, and are not compared.
    """
    weights: int
    """This is one digest of all replicated weights, and of the optimizer's state if sampled."""
    learning_rates: list[float]
    batch: int | None
    """This is the digest of the step's batch, or None if the batch could not be read."""


class Weight(msgspec.Struct, array_like=True):
    """A `Weight` holds a weight's digest, norm, update count and way of averaging on one rank."""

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
    """This maps each differing weight's name to the relative gap between its norms on two ranks."""
    learning_rates: list[list[float]]
    """If the two ranks in `details` have different learning rates, this holds those of each."""
    optimizer_state: list[str]
    """These are the names of the optimizer's state tensors that differ. Only a loop's first and
    last samples include that state.
    """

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
    """Return a `Drift` that says how the ranks' samples differ, or None if they agree.

    Only two ranks' details are read.
    """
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
    """Return the relative gap between two norms. None stands for a norm that is not finite."""
    if one is None or other is None:
        return float(one is not other)
    return abs(one - other) / (max(one, other) or 1)
