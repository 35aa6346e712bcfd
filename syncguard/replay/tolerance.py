"""How much each value varies with no race at all, and so what counts as wrong."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from syncguard.replay.sketch import NUMBER, ROUNDING, Values

MARGIN = 8.0
_MEMORY = 0.7  # of the old level, kept at a new measurement: noise falls as training settles
_TIME_DEPENDENT_NOISE = 0.01
_FAMILIAR_UP_TO = 0.05
_STRIKES = 2
_MAX_NAMES = 200_000


class Noise:
    """Each value's variation between synchronized replays, measured again after a mismatch."""

    def __init__(self) -> None:
        self.levels: dict[str, float] = {}
        self.time_dependent: set[str] = set()
        self._strikes: Counter[str] = Counter()

    def tolerance(self, name: str) -> float:
        """Never less than rounding, since two streams may add to one tensor in either order."""
        return max(ROUNDING, MARGIN * self.levels.get(name, 0.0))

    def wrong(self, reference: Values, other: Values) -> dict[str, float]:
        return {
            name: distance
            for name, distance in reference.distances(other).items()
            if name not in self.time_dependent and distance > self.tolerance(name)
        }

    def is_familiar(self, reference: Values, other: Values) -> bool:
        """Whether only noisy values are wrong, and by no more than the noisiest has varied.

        Rounding noise comes in rare jumps, so of hundreds of values one is often beyond its own.
        """
        largest = min(max(self.levels.values(), default=0.0), _FAMILIAR_UP_TO)
        wrong = self.wrong(reference, other)
        return all(name in self.levels and each <= largest for name, each in wrong.items())

    def learn(self, synchronized: Sequence[Values]) -> None:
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
        """A race gives the same wrong value however long the delay. A timer does not."""
        self._strikes.update(name for name in names if _is_single(name, values))
        if all(self._strikes[name] >= _STRIKES for name in names):
            self.mark_time_dependent(names, values)

    def mark_time_dependent(self, names: Sequence[str], values: Values) -> None:
        """Only if all are single numbers: a loss that moves with its gradients is not a timer."""
        if all(_is_single(name, values) for name in names):
            self.time_dependent.update(names)


def _is_single(name: str, values: Values) -> bool:
    return values.scalar(name) is not None or isinstance(values.form(name), int)


def _is_time_dependent(name: str, level: float, values: Values) -> bool:
    """Judges a value that differs between synchronized replays."""
    if not _is_single(name, values):
        return False
    value = values.scalar(name)
    if value is None or level > _TIME_DEPENDENT_NOISE:
        return True
    with np.errstate(over="ignore"):
        came_from_a_tensor = float(np.float32(value)) == value and not value.is_integer()
    return values.form(name) == NUMBER and not came_from_a_tensor
