"""Which batches get an entry in the journal. Step numbers decide, so two runs keep the same."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, field

from syncguard.journal.entries import Steps

# With these, a million steps leave 6,600 entries, and each doubling adds 512.
_DENSE_STEPS = 2048
_DENSE_TURNS = 64


def is_kept(step: int, turn: int, earlier_step: int) -> bool:
    """Tell whether a batch gets an entry, given the step of the batch before it."""
    if turn:
        is_early = step < _DENSE_TURNS and turn < _DENSE_TURNS
        return is_early or (turn >= _DENSE_TURNS and turn.bit_count() == 1)
    shift = step.bit_length() - 10 if step >= _DENSE_STEPS else 0
    return step >> shift != earlier_step >> shift


@dataclass(slots=True)
class Batch:
    """This is what is known of one real step. The digests that a GPU makes arrive later."""

    step: int
    turn: int
    batch_index: int
    is_kept: bool
    order: int | None = None
    fields: dict[str, int | None] = field(default_factory=dict)
    generators: dict[str, int] = field(default_factory=dict)
    hyperparameters: int | None = None
    learning_rates: list[float] = field(default_factory=list)
    loss: float | None = None

    def set_loss(self, values: list[float]) -> None:
        self.loss = values[0]


class Span:
    """Folds the batches between two entries into running digests."""

    def __init__(self, loop: int) -> None:
        self._loop, self._count = loop, 0
        self._digests: dict[str, int | None] = {}
        self._latest: Batch | None = None

    def add(self, batch: Batch) -> None:
        loss = batch.loss if batch.loss is None else zlib.crc32(batch.loss.hex().encode())
        own = {"order": batch.order, "hyperparameters": batch.hyperparameters, "losses": loss}
        for name, value in (*own.items(), *batch.fields.items()):
            so_far = self._digests.get(name, None if self._count else 0)
            if so_far is None or value is None:
                self._digests[name] = None
            else:
                self._digests[name] = zlib.crc32(b"%d" % value, so_far)
        self._count, self._latest = self._count + 1, batch

    def take(self) -> Steps | None:
        """Return the entry for the batches since the last one, if there were any."""
        if (batch := self._latest) is None:
            return None
        digests, count = self._digests, self._count
        self._digests, self._count, self._latest = {}, 0, None
        return Steps(
            self._loop,
            batch.step,
            batch.turn,
            batch.batch_index,
            count,
            order=digests["order"],
            fields={name: found for name in batch.fields if (found := digests[name]) is not None},
            generators=batch.generators,
            hyperparameters=digests["hyperparameters"],
            learning_rates=[each for each in batch.learning_rates if math.isfinite(each)],
            losses=digests["losses"],
            loss="" if batch.loss is None else repr(batch.loss),
        )
