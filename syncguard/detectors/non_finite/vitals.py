"""What the latest losses and weights say. Plain numbers only."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from syncguard.reporting.text import listed

_KEPT = 16
_LASTING = 3
_RISE, _GROWTH, _HUGE = 10.0, 100.0, 1e6


class Largest(NamedTuple):
    step: int
    name: str
    size: float


class Vitals:
    """Steps are told apart by their serial, and named by their number."""

    def __init__(self) -> None:
        self.losses: dict[int, float] = {}
        self.bad_weights: list[str] = []
        self.finite_at = 0
        """The serial of the last step after which all weights were seen to be finite."""
        self.is_rising = False
        self._level = 0.0
        self._bad_in_a_row = 0
        self._masks: set[str] | None = None
        """Weights that were never finite. If they matter, the loss shows it."""
        self._first: Largest | None = None
        self._largest: deque[Largest] = deque(maxlen=_KEPT)

    def note_loss(self, serial: int, loss: float) -> bool:
        """Returns whether it is finite."""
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
        """`sizes`: each weight's largest magnitude. Returns whether they are finite."""
        if self._masks is None:
            self._masks = {name for name, size in sizes.items() if not math.isfinite(size)}
        sizes = {name: size for name, size in sizes.items() if name not in self._masks}
        self.bad_weights = [name for name, size in sizes.items() if not math.isfinite(size)]
        if sizes and not self.bad_weights:
            name = max(sizes, key=sizes.__getitem__)
            self._largest.append(Largest(step, name, sizes[name]))
            self._first, self.finite_at = self._first or self._largest[0], serial
        return not self.bad_weights

    @property
    def is_lasting(self) -> bool:
        """One bad loss may be skipped, as a gradient scaler does."""
        return bool(self.bad_weights) or self._bad_in_a_row >= _LASTING

    @property
    def has_bad_loss(self) -> bool:
        """Whether the latest loss was not finite."""
        return self._bad_in_a_row > 0

    def divergence(self) -> tuple[Largest, Largest] | None:
        """The largest weight before and after, if that has grown out of all proportion."""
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
