"""This module passes samples of each rank's replicated weights to rank 0, which compares them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import msgspec

from syncguard.detectors.drift import samples
from syncguard.detectors.drift.samples import Brief, Details, Drift
from syncguard.distributed.mailbox import Mailbox

_KEPT = 4
"""The store keeps this many of each rank's latest samples, so that ranks can be compared even if
some are ahead.
"""
_SAME_BATCHES = 3
"""Ranks are said to train on the same batches only after this many samples with equal ones. One or
two could be a dummy batch for warming up, and more would delay the note."""

_Posted = list[tuple[int, dict[str, tuple[int, Brief]]]]
"""This lists a rank's latest samples. Each has its slot in the store, and a map from each process
group's name to the group's size and the rank's `Brief`.
"""


@dataclass
class DriftHistory:
    """A `DriftHistory` holds the results so far of comparing the ranks of one process group."""

    compared: int = -1
    """This is the number of steps that had run when the latest compared sample was taken."""
    agreed_at: int | None = None
    """This is the step just before which the ranks were last seen to agree, or None."""
    first: Drift | None = None
    """This is the drift at the sample since which the ranks have always differed, or None."""
    latest: Drift | None = None
    is_settled: bool = False
    """Every rank took the latest sample with its GPU idle."""
    same_batches: Counter[tuple[int, ...]] = field(default_factory=Counter)
    """This counts how often each set of ranks had equal batches. The key () counts all samples."""
    latest_batch: int | None = None

    @property
    def is_suspected(self) -> bool:
        """Return whether the latest sample shows a difference that is more than rounding."""
        return self.latest is not None and self.latest.is_material

    @property
    def is_proven(self) -> bool:
        """Return whether the ranks differ with their GPUs idle, in a second sample or the last.

        A second sample tells a wrapper that has not reduced yet from one that never does.
        """
        if self.latest is None or not (self.is_suspected and self.is_settled):
            return False
        return self.latest is not self.first or self.latest.moment.is_last


class Board:
    """A `Board` passes one loop's weight samples through the process group's store.

    Each rank posts its samples, and only rank 0 reads and compares them.
    """

    def __init__(self, mailbox: Mailbox, name: str, rank: int, size: int) -> None:
        self._mailbox, self._name, self._rank, self._size = mailbox, f"drift/{name}", rank, size
        self._posted: _Posted = []
        self._turn = 0
        self.histories: dict[str, DriftHistory] = defaultdict(DriftHistory)

    def post(self, briefs: dict[str, tuple[int, Brief]], details: dict[str, Details]) -> None:
        """Post this rank's sample of each process group as two messages: briefs and details."""
        slot, self._turn = self._turn % _KEPT, self._turn + 1
        self._posted = [*self._posted[1 - _KEPT :], (slot, briefs)]
        self._mailbox.post(f"{self._name}/{self._rank}/{slot}", msgspec.to_builtins(details))
        self._mailbox.post(f"{self._name}/{self._rank}", msgspec.to_builtins(self._posted))

    @property
    def is_compared(self) -> bool:
        """Return whether this rank's latest sample has been compared in each of its groups."""
        briefs = self._posted[-1][1] if self._posted else {}
        return all(
            self.histories[group].compared >= brief.moment.count
            for group, (_, brief) in briefs.items()
        )

    @property
    def is_suspected(self) -> bool:
        """Return whether rank 0 has asked for samples that are taken with the GPU idle."""
        return self._mailbox.read(f"{self._name}/suspected") is not None

    def compare(self) -> None:
        """Bring `histories` up to the latest sample that all of a group's ranks have posted."""
        topics = [f"{self._name}/{rank}" for rank in range(self._size)]
        found: dict[tuple[int, str, int], dict[int, Brief]] = defaultdict(dict)
        slots: dict[tuple[int, int], int] = {}
        for rank, message in enumerate(self._mailbox.read_all(topics)):
            for slot, briefs in msgspec.convert(message.value, _Posted) if message else ():
                for group, (size, brief) in briefs.items():
                    count = brief.moment.count
                    found[count, group, size][rank], slots[rank, count] = brief, slot
        for (count, group, size), briefs_by_rank in sorted(found.items()):
            history = self.histories[group]
            if count > history.compared and len(briefs_by_rank) == size and not history.is_proven:
                history.compared = count
                if len({brief.collectives for brief in briefs_by_rank.values()}) == 1:
                    self._add(history, briefs_by_rank, partial(self._details, slots, group, count))
        if any(history.is_suspected for history in self.histories.values()):
            self._mailbox.post(f"{self._name}/suspected", True)

    def _details(
        self, slots: dict[tuple[int, int], int], group: str, count: int, rank: int
    ) -> Details | None:
        """Return a rank's `Details` of one sample, or None if a later one overwrote them."""
        message = self._mailbox.read(f"{self._name}/{rank}/{slots[rank, count]}")
        details = msgspec.convert(message.value.get(group), Details | None) if message else None
        return details if details is not None and details.count == count else None

    @staticmethod
    def _add(
        history: DriftHistory, briefs: dict[int, Brief], details_of: partial[Details | None]
    ) -> None:
        """Compare one sample of all ranks of a group, and add the result to its history."""
        brief = briefs[min(briefs)]
        history.latest = samples.drift_in(briefs, details_of)
        history.is_settled = all(brief.moment.is_settled for brief in briefs.values())
        if history.latest is None:
            history.agreed_at, history.first = brief.moment.step, None
        history.first = history.first or history.latest
        if brief.batch not in (None, history.latest_batch):  # a benchmark repeats one batch
            sides = samples.sides_by(briefs, lambda brief: brief.batch)
            history.same_batches.update(tuple(side) for side in sides if len(side) > 1)
            history.same_batches[()] += 1
        history.latest_batch = brief.batch

    def ranks_with_the_same_batches(self) -> Iterator[list[int]]:
        """Yield the sets of ranks whose batches were equal in every sample."""
        for history in self.histories.values():
            if (total := history.same_batches[()]) >= _SAME_BATCHES:
                sets = history.same_batches.items()
                yield from (list(ranks) for ranks, count in sets if ranks and count == total)
