"""What a journal holds. It is stored as one JSON object a line, in format 1."""

from __future__ import annotations

from typing import Any

import msgspec

FORMAT = 1
WEIGHTS, OPTIMIZER_STATE = "the weights", "the optimizer's state"


class Header(msgspec.Struct, tag="journal"):
    """This is the first line."""

    format: int
    rank: int
    ranks: int
    started: float
    settings: dict[str, str]


class Steps(msgspec.Struct, tag="steps", omit_defaults=True):
    """This stands for one batch, or for all since the entry before where the journal is thinned.

    `order` and `losses` cover all of those batches, and are missing if one could not be read. The
    rest is of the last batch. Its inputs are left out where a step is too short to pay for them.
    """

    loop: int
    step: int
    turn: int
    """This counts the earlier batches of the same step, as under gradient accumulation."""
    batch_index: int
    count: int
    order: int | None = None
    fields: dict[str, int] = {}
    generators: dict[str, int] = {}
    """These are the states after the last batch, of the generators which that batch drew from."""
    hyperparameters: int | None = None
    learning_rates: list[float] = []
    losses: int | None = None
    loss: str = ""
    """This is the last batch's, as text, since JSON has no NaN."""

    @property
    def has_inputs(self) -> bool:
        """Return whether the entry has the batch's fields, the generators and the settings."""
        return self.hyperparameters is not None

    @property
    def place(self) -> tuple[int, int, int]:
        return self.loop, self.step, self.turn


class State(msgspec.Struct, tag="state", omit_defaults=True):
    """This holds digests of the weights, the buffers and the optimizers' state before a step."""

    loop: int
    step: int
    batch_index: int
    digests: dict[str, int]
    """Each has `WEIGHTS` and `OPTIMIZER_STATE`. A loop's first also has each tensor by name."""
    hyperparameters: dict[str, Any] = {}
    is_first: bool = False


class EpochOrder(msgspec.Struct, tag="epoch"):
    """This is a digest of the dataset indices that an epoch began with."""

    loop: int
    step: int
    digest: int


Entry = Steps | State | EpochOrder
