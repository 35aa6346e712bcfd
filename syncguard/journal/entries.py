"""This module defines a journal's entries. Each is stored as one line of JSON, in format 1."""

from __future__ import annotations

from typing import Any

import msgspec

FORMAT = 1
WEIGHTS, OPTIMIZER_STATE = "the weights", "the optimizer's state"


class Header(msgspec.Struct, tag="journal"):
    """A `Header` is a journal's first line, with its format, rank, start time and settings."""

    format: int
    rank: int
    ranks: int
    started: float
    settings: dict[str, str]


class Steps(msgspec.Struct, tag="steps", omit_defaults=True):
    """A `Steps` entry records one batch, or in a thinned journal all since the last entry.

    `order` and `losses` cover all of those batches, and are missing if one could not be read. The
    other fields describe the last batch. Its inputs are left out if digesting them would take too
    large a share of the step's time.
    """

    loop: int
    step: int
    micro_batch: int
    """This counts the earlier batches of the same step, as under gradient accumulation."""
    batch_index: int
    count: int
    """This is the number of batches that the entry covers."""
    order: int | None = None
    """The order is a digest of the batches' indices in the dataset."""
    fields: dict[str, int] = {}
    """This maps the name of each field of the batch to a digest of its values."""
    is_partial: bool = False
    """This is true if the digests in `fields` leave out some of the batch's values."""
    generators: dict[str, int] = {}
    """This maps each random generator that the last batch drew from to a digest of its new
    state."""
    hyperparameters: int | None = None
    learning_rates: list[float] = []
    losses: int | None = None
    loss: str = ""
    """The loss of the last batch is stored as text, since JSON has no NaN."""

    @property
    def has_inputs(self) -> bool:
        """Return whether the entry has the batch's fields, the generators and the settings."""
        return self.hyperparameters is not None

    @property
    def place(self) -> tuple[int, int, int]:
        """Return the key by which this entry is matched with one of another run."""
        return self.loop, self.step, self.micro_batch


class State(msgspec.Struct, tag="state", omit_defaults=True):
    """A `State` holds digests of the weights, buffers and optimizer state before a step."""

    loop: int
    step: int
    batch_index: int
    digests: dict[str, int]
    """This maps names to digests. It always has `WEIGHTS` and `OPTIMIZER_STATE`, and a loop's first
    state also has each tensor by name."""
    hyperparameters: dict[str, Any] = {}
    is_first: bool = False
    is_partial: bool = False
    """This is true if some weights were too large for their digests to cover them whole."""


class EpochOrder(msgspec.Struct, tag="epoch"):
    """An `EpochOrder` holds a digest of the dataset indices that an epoch began with."""

    loop: int
    step: int
    digest: int


Entry = Steps | State | EpochOrder
