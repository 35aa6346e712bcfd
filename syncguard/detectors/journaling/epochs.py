"""Notices a resumed run that takes its samples in the order of an earlier epoch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from syncguard.runtime import digests

_INDICES = 16  # two shuffles that begin with this many equal indices are the same shuffle
_MOST_EPOCHS = 256


class EpochOrders:
    """`EpochOrders` digests the dataset indices with which each epoch or resumed run begins."""

    def __init__(self, known: dict[int, int], is_resumed: bool) -> None:
        """Start from `known`, the earlier epochs' digests by their first steps, and add to it."""
        self._known, self._earlier = known, dict(known) if is_resumed else {}
        self._start: int | None = None
        self._indices: list[Any] = []
        self._is_first = True

    def wants(self, batch_index: int) -> bool:
        """Return whether `add` has any use for this batch's indices."""
        return batch_index == 0 or self._is_first or self._start is not None

    def add(self, step: int, batch_index: int, indices: Sequence[Any]) -> tuple[int, int] | None:
        """Collect a batch's dataset indices towards the digest of its epoch's order.

        Returns:
            The epoch's first step and that digest when enough shuffled indices are in, else None.
        """
        if (batch_index == 0 or self._is_first) and len(self._known) < _MOST_EPOCHS:
            self._start, self._indices, self._is_first = step, [], False
        if self._start is None:
            return None
        self._indices += indices
        if len(self._indices) < _INDICES:
            return None
        start, self._start, first = self._start, None, self._indices[:_INDICES]
        if not all(type(each) is int for each in first) or first == sorted(first):
            return None
        self._known[start] = digests.of_plain(first)
        return start, self._known[start]

    def repeated_by(self, start: int, digest: int) -> int | None:
        """Return the first step of an epoch before the resume whose order had this digest, or None.

        A job whose epochs all had one order before the resume does not shuffle, and gives None.
        """
        before = {step: each for step, each in self._earlier.items() if step < start}
        if len(before) > 1 and len(set(before.values())) == 1:
            return None
        found = min((step for step, each in before.items() if each == digest), default=None)
        self._earlier = {} if found is not None else self._earlier
        return found
