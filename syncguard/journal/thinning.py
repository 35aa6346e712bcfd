"""This module decides which batches get an entry in the journal.

Only the step numbers decide, so that two runs keep the same batches.
"""

from __future__ import annotations

import math
import struct
import zlib
from dataclasses import dataclass, field

from syncguard.journal.entries import Steps

# With these, a million steps leave 6,600 entries, and each doubling adds 512.
_DENSE_STEPS = 2048
_DENSE_MICRO_BATCHES = 64
_LONGEST_STRIDE = 256
_NUMBER = struct.Struct("<d")


def is_kept(step: int, micro_batch: int, earlier_step: int) -> bool:
    """Return whether a batch gets an entry, given the step of the batch before it."""
    if micro_batch:
        is_early = step < _DENSE_MICRO_BATCHES and micro_batch < _DENSE_MICRO_BATCHES
        return is_early or (micro_batch >= _DENSE_MICRO_BATCHES and micro_batch.bit_count() == 1)
    # A later step is kept if its ten highest bits differ from those of the step before it.
    shift = step.bit_length() - 10 if step >= _DENSE_STEPS else 0
    return step >> shift != earlier_step >> shift


def has_inputs(step: int, earlier_step: int, stride: int) -> bool:
    """Return whether a batch's entry gets digests of its inputs, as one step in `stride` does.

    A stride is a power of two, so the steps of a longer stride are among those of a shorter one.
    """
    return stride == 1 or step // stride != earlier_step // stride


def stride_for(seconds: float, allowance: float) -> int:
    """Return how many steps apart to run work of `seconds`, given `allowance` seconds a step.

    The result is rounded up to a power of two, and is at most `_LONGEST_STRIDE`.
    """
    steps = min(math.ceil(seconds / max(allowance, 1e-9)), _LONGEST_STRIDE)
    return 1 << max(steps - 1, 0).bit_length()


@dataclass(slots=True)
class Inputs:
    """An `Inputs` holds digests of a step's batch fields, random generators and hyperparameters.

    Digests that are computed on a GPU arrive later.
    """

    fields: dict[str, int | None]
    generators: dict[str, int]
    is_partial: bool = False
    hyperparameters: int | None = None
    learning_rates: list[float] = field(default_factory=list)


@dataclass(slots=True)
class Batch:
    """A `Batch` holds one real batch's step numbers, digests and loss, for the journal."""

    step: int
    micro_batch: int
    batch_index: int
    is_kept: bool
    order: int | None
    inputs: Inputs | None
    loss: float | None = None


class DigestSpan:
    """A `DigestSpan` folds the order and losses of the batches between entries into digests."""

    def __init__(self, loop: int) -> None:
        self._loop, self._count = loop, 0
        self._order: int | None = 0
        self._losses: int | None = 0
        self._latest: Batch | None = None

    def add(self, batch: Batch) -> None:
        self._order = _folded(self._order, batch.order)
        self._losses = _folded(self._losses, batch.loss)
        self._count, self._latest = self._count + 1, batch

    def take(self) -> Steps | None:
        """Return the entry for the batches since the last one, if there were any."""
        if (batch := self._latest) is None:
            return None
        place = self._loop, batch.step, batch.micro_batch, batch.batch_index
        entry = Steps(*place, self._count, order=self._order, losses=self._losses)
        self._order, self._losses, self._count, self._latest = 0, 0, 0, None
        entry.loss = "" if batch.loss is None else repr(batch.loss)
        if (inputs := batch.inputs) is not None:
            known = ((name, found) for name, found in inputs.fields.items() if found is not None)
            entry.fields = {name: found & 0xFFFFFFFF for name, found in known}
            entry.is_partial = inputs.is_partial
            entry.generators, entry.hyperparameters = inputs.generators, inputs.hyperparameters
            entry.learning_rates = list(filter(math.isfinite, inputs.learning_rates))
        return entry


def _folded(so_far: int | None, value: float | None) -> int | None:
    """Add a number to a running digest, which is None for good once a number is missing."""
    if so_far is None or value is None:
        return None
    return zlib.crc32(_NUMBER.pack(math.nan if math.isnan(value) else value), so_far)
