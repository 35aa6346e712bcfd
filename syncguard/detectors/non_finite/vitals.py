"""Tracks recent losses and weight magnitudes, as plain numbers, to spot NaNs and divergence."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from syncguard.reporting.text import listed

_KEPT = 16
_LASTING = 3
"""A NaN counts as lasting after this many bad losses in a row, since a scaler skips one or two."""
_RISE, _GROWTH, _HUGE = 10.0, 100.0, 1e6
"""A loss `_RISE` times its recent level has the weights read at once. Weights have diverged if they
grew `_GROWTH` times within the latest readings, or from the start to beyond `_HUGE`.

These are set by judgement, far above what sound training does. Lower ones would blame the learning
rate for NaNs that have another cause.
"""


class Largest(NamedTuple):
    """A `Largest` names the weight that had the greatest magnitude at one step."""

    step: int
    name: str
    size: float


class Vitals:
    """`Vitals` remembers the latest losses by their turns' serials, and the largest weights."""

    def __init__(self) -> None:
        self.losses: dict[int, float] = {}
        self.bad_weights: list[str] = []
        self.finite_at = 0
        """All weights were last seen to be finite after the turn with this serial."""
        self._bad_at = 0
        """This is the serial of the turn since which some weight has been non-finite, or 0."""
        self.is_rising = False
        self._level = 0.0
        self._bad_in_a_row, self._has_nan_weight = 0, False
        self._masks: set[str] | None = None
        """These weights are ignored, since they were not finite even at the first reading, as with
        a mask of `-inf`. If they matter, the loss shows it.
        """
        self._first: Largest | None = None
        self._largest: deque[Largest] = deque(maxlen=_KEPT)

    def note_loss(self, serial: int, loss: float) -> bool:
        """Remember a turn's loss, and return whether it is finite."""
        self.losses[serial] = loss
        if len(self.losses) > _KEPT:
            del self.losses[next(iter(self.losses))]
        if not math.isfinite(loss):
            self._bad_in_a_row += 1
            return False
        self._bad_in_a_row, self.is_rising = 0, abs(loss) > _RISE * self._level > 0
        self._level += (0.01 if self.is_rising else 0.5) * (abs(loss) - self._level)
        return True

    def note_weights(self, serial: int, step: int, sizes: Mapping[str, float]) -> bool:
        """Remember the largest of the weights' magnitudes, and return whether all are finite."""
        if self._masks is None:
            self._masks = {name for name, size in sizes.items() if not math.isfinite(size)}
        sizes = {name: size for name, size in sizes.items() if name not in self._masks}
        self.bad_weights = [name for name, size in sizes.items() if not math.isfinite(size)]
        self._has_nan_weight = any(math.isnan(sizes[name]) for name in self.bad_weights)
        self._bad_at = (self._bad_at or serial) if self.bad_weights else 0
        if sizes and not self.bad_weights:
            name = max(sizes, key=sizes.__getitem__)
            self._largest.append(Largest(step, name, sizes[name]))
            self._first, self.finite_at = self._first or self._largest[0], serial
        return not self.bad_weights

    def accept_masks(self) -> None:
        """Ignore infinite weights from now on, as deliberate masks, if the loss is still finite.

        Nothing changes if a weight is NaN, or if no loss has been read since the infinities
        appeared.
        """
        is_harmless = max(self.losses, default=0) > self._bad_at and not self.has_bad_loss
        if self._masks is not None and is_harmless and not self._has_nan_weight:
            self._masks.update(self.bad_weights)
            self.bad_weights = []

    @property
    def is_lasting(self) -> bool:
        """Return whether a weight is non-finite, or several losses in a row have been.

        A single bad loss does not count, since a gradient scaler may skip that step.
        """
        return bool(self.bad_weights) or self._bad_in_a_row >= _LASTING

    @property
    def has_bad_loss(self) -> bool:
        """Return whether the latest loss was not finite."""
        return self._bad_in_a_row > 0

    def divergence(self) -> tuple[Largest, Largest] | None:
        """Return the largest weight before and after it grew out of all proportion, if it did."""
        if self._first is None:
            return None
        latest = self._largest[-1]
        earlier = self._first if latest.size >= _HUGE else self._largest[0]
        return (earlier, latest) if latest.size > _GROWTH * max(1.0, earlier.size) else None

    def evidence(self) -> dict[str, str]:
        evidence = {
            "latest_losses": ", ".join(f"{each:.3g}" for each in [*self.losses.values()][-8:])
        }
        if self.bad_weights:
            evidence["not_finite"] = listed(self.bad_weights, 3)
        if self._largest:
            step, name, size = self._largest[-1]
            evidence["last_finite"] = f"the weights at step {step}, up to {size:.3g} in {name}"
        return {name: text for name, text in evidence.items() if text}
