"""Keeps recent steps' batches and random states on the host, for a retry.

After a fault, the GPU cannot be read.
"""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from syncguard.runtime.adapter import Step
from syncguard.runtime.recent.batch_backup import MAX_BATCH_BYTES, BatchBackup, BatchBackups
from syncguard.runtime.recent.samples import Samples
from syncguard.state import rng

_LEARNING_STEPS = 32
_MOST_GENERATORS = 8
# A NaN shows some steps after it began, so finished training steps are kept for a while.
_EARLIER_STEPS, _EARLIER_BYTES = 8, 64 << 20
_FEWEST_EARLIER_STEPS = 2


class Record(NamedTuple):
    """A record holds one turn's step, batch, random state and samples."""

    serial: int
    step: Step
    backup: BatchBackup | None
    generators: tuple[Any, ...]
    """This has CUDA's seed and offset, the states of torch's and Python's global generators, and
    then a pair of a generator and its state for each other one."""
    attributes: list[tuple[object, dict[str, Any]]]
    """These are the plain attributes, such as counters, of the user's modules."""
    samples: Samples | None

    @property
    def loop(self) -> str:
        return self.step.adapter.loop


class History:
    """A history holds a record of each step that the GPU may not have finished, and a few more."""

    def __init__(self, device: torch.device) -> None:
        self.backups = BatchBackups(device)
        self._generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else None
        )
        self._records: deque[tuple[Any, ...]] = deque()
        """Each tuple has the fields of a `Record`, which would be slower to make in every step."""
        self._pinned: Record | None = None
        self._names: list[tuple[Any, list[str]]] = []
        self._draws_in_torch = self._draws_in_python = False
        self._others: list[Any] = [np.random]
        self._others_drawn_from: dict[int, Any] = {}
        self.is_learning = False
        """While this is true, `note_draws` must be called after each step."""

    def follow(self, generators: Iterable[Any]) -> None:
        """Set the random generators, reachable from the step, whose use `note_draws` tests for."""
        self._others = [np.random, *filter(rng.is_on_the_host, generators)][:_MOST_GENERATORS]

    def add(
        self,
        serial: int,
        step: Step,
        backup: BatchBackup | None,
        modules: list[Any],
        samples: Samples | None,
    ) -> None:
        self.is_learning = learning = serial <= _LEARNING_STEPS
        generators: tuple[Any, ...] = (
            self._generator and self._generator.initial_seed(),
            self._generator and self._generator.get_offset(),
            torch.default_generator.get_state() if learning or self._draws_in_torch else None,
            random.getstate() if learning or self._draws_in_python else None,
        )
        for other in self._others if learning else self._others_drawn_from.values():
            generators += ((other, rng.state_of(other)),)
        if learning or serial % _LEARNING_STEPS == 0:
            self._names = [(each, names) for each in modules if (names := _plain_attributes(each))]
        attributes = [
            (module, {name: module.__dict__.get(name) for name in names})
            for module, names in self._names
        ]
        if backup is not None:
            self.backups.hold(backup)
        self._records.append((serial, step, backup, generators, attributes, samples))

    def replace_step(self, step: Step) -> None:
        """Give the latest record its real step, in place of the one from its batch's fetch."""
        serial, _, *rest = self._records[-1]
        self._records[-1] = (serial, step, *rest)

    def note_draws(self) -> None:
        """Record which of the host's random generators the latest step has drawn from.

        Their states are slow to read, so later steps save only the generators that are in use.
        """
        in_torch, in_python, *others = Record(*self._records[-1]).generators[2:]
        self._draws_in_torch |= not torch.equal(in_torch, torch.default_generator.get_state())
        self._draws_in_python |= in_python != random.getstate()
        for other, state in others:
            if rng.as_bytes(state) != rng.as_bytes(rng.state_of(other)):
                self._others_drawn_from[id(other)] = other

    def forget(self, before: int) -> None:
        """Drop the records whose serial is below `before`.

        The last few training steps are kept while their batches fit a cap on memory.
        """
        while self._records and (age := before - self._records[0][0]) > 0:
            _, step, backup, *_ = self._records[0]
            if age <= _EARLIER_STEPS and step.adapter.loop == "train":
                room = MAX_BATCH_BYTES // 2 if age <= _FEWEST_EARLIER_STEPS else _EARLIER_BYTES
                if self.backups.held <= room:
                    return
            serial = self._records.popleft()[0]
            if backup is not None and (self._pinned is None or self._pinned.serial != serial):
                self.backups.release(backup)

    def pin(self, serial: int) -> None:
        """Keep the record with this serial however old it gets, and unpin the previous record."""
        earlier, self._pinned = self._pinned, self.find(serial)
        if earlier is not None and earlier.backup is not None and not self.find(earlier.serial):
            self.backups.release(earlier.backup)

    def _latest_first(self) -> Iterator[Record]:
        yield from (Record(*fields) for fields in reversed(self._records))
        is_older = self._pinned and not (self._records and self._records[0][0] <= self._pinned[0])
        if self._pinned is not None and is_older:
            yield self._pinned

    def training_before(self, serial: int) -> list[Record]:
        """Return the training records before a serial that still have a batch, latest first."""
        kept = (each for each in self._latest_first() if each.backup and each.step.watched)
        return [each for each in kept if each.serial < serial and each.loop == "train"]

    def find(self, serial: int) -> Record | None:
        return next((record for record in self._latest_first() if record.serial == serial), None)


def _plain_attributes(module: object) -> list[str]:
    """Return the names of a module's int, float and bool attributes, other than `training`.

    A loop never changes `training`.
    """
    numbers = (name for name, value in vars(module).items() if type(value) in (int, float, bool))
    return [name for name in numbers if name != "training"]
