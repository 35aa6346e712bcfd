"""Measures how much each value varies with no race, and derives its tolerance from that."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter
from collections.abc import Sequence

import numpy as np

from syncguard.replay.sketch import NUMBER, ROUNDING, Values

MARGIN = 8.0
"""A value is wrong only if it is this many times as far off as it has been seen to vary.

Noise is measured from three replays, which seldom show its largest jumps. A smaller margin would
start searches for noise, and a larger one would hide small races.
"""
FAINT = 0.02
"""This is the largest relative distance that counts as faint. Rounding in bf16 can cause such a
distance, even if too rarely to be measured.

A higher limit costs replays, and a lower one risks false alarms.
"""
_MEMORY = 0.7
"""A value's new noise level is at least this share of its old one. The share is below 1 since noise
falls as training settles."""
_TIME_DEPENDENT_NOISE = 0.01
"""A single number whose relative noise exceeds this is taken for a clock, and is not compared.

Rounding seldom moves a loss so far. A higher limit would keep clocks as noisy values, and a lower
one would leave a noisy loss out.
"""
_FAMILIAR_UP_TO = 0.05
"""This is the largest relative distance that known noise can excuse, however noisy a value is.

It trades searches for rare jumps of rounding against races that change noisy values only a little.
"""
_STRIKES = 2
"""A number is taken for a clock once it has changed with a delay's length this many times. Once may
be noise."""
_MAX_NAMES = 200_000


class Noise:
    """`Noise` holds how much each value varies between synchronized replays.

    It is measured again after a mismatch.
    """

    def __init__(self) -> None:
        self.levels: dict[str, float] = {}
        self.time_dependent: set[str] = set()
        self._strikes: Counter[str] = Counter()

    def tolerance(self, name: str) -> float:
        """Return the distance up to which a value counts as right.

        It is never less than rounding, since two streams may add to one tensor in either order.
        """
        return max(ROUNDING, MARGIN * self.levels.get(name, 0.0))

    def wrong(self, reference: Values, other: Values) -> dict[str, float]:
        """Return the distance of each value that is beyond its tolerance."""
        return {
            name: distance
            for name, distance in reference.distances(other).items()
            if name not in self.time_dependent and distance > self.tolerance(name)
        }

    def is_familiar(self, reference: Values, other: Values, may_spread: bool = False) -> bool:
        """Return whether only noisy values are wrong, and by no more than the noisiest has varied.

        Rounding noise comes in rare jumps, so of hundreds of values one is often beyond its own
        tolerance. A jump can also reach tensors that have been exact so far. With `may_spread`,
        those may be off by as much as a typical noisy value.
        """
        levels = [min(level, _FAMILIAR_UP_TO) for level in self.levels.values()] or [0.0]
        largest, typical = max(levels), statistics.median_low(levels) * may_spread

        def limit(name: str) -> float:
            return largest if name in self.levels else typical * (not _is_single(name, reference))

        return all(each <= limit(name) for name, each in self.wrong(reference, other).items())

    def learn(self, synchronized: Sequence[Values]) -> None:
        """Measure each value's noise from replays in which nothing can have raced."""
        fresh: dict[str, float] = {}
        for one, other in itertools.combinations(synchronized, 2):
            for name, distance in one.distances(other).items():
                fresh[name] = max(distance, fresh.get(name, 0.0))
        if len(self.levels) + len(self.time_dependent) > _MAX_NAMES:  # names may hold a step number
            self.levels, self.time_dependent = {}, set()
        for name, level in fresh.items():
            if _is_time_dependent(name, level, synchronized[0]):
                self.time_dependent.add(name)
            else:
                self.levels[name] = max(level, _MEMORY * self.levels.get(name, 0.0))

    def moved_with_delay(self, names: Sequence[str], values: Values) -> None:
        """Count values that changed with a delay's length, and mark them as clocks if it recurs.

        A race gives the same wrong value however long the delay is, and a timer does not.
        """
        self._strikes.update(name for name in names if _is_single(name, values))
        if all(self._strikes[name] >= _STRIKES for name in names):
            self.mark_time_dependent(names, values)

    def mark_time_dependent(self, names: Sequence[str], values: Values) -> None:
        """Leave values out of later comparisons, if all of them are single numbers.

        A loss that moves together with its gradients is not a timer.
        """
        if all(_is_single(name, values) for name in names):
            self.time_dependent.update(names)


def _is_single(name: str, values: Values) -> bool:
    """Return whether a value is one number or one text."""
    return values.scalar(name) is not None or isinstance(values.form(name), int)


def _is_time_dependent(name: str, level: float, values: Values) -> bool:
    """Return whether a value that differs between synchronized replays looks like a clock."""
    if not _is_single(name, values):
        return False
    value = values.scalar(name)
    if value is None or level > _TIME_DEPENDENT_NOISE:
        return True
    with np.errstate(over="ignore"):
        came_from_a_tensor = float(np.float32(value)) == value and not value.is_integer()
    return values.form(name) == NUMBER and not came_from_a_tensor
