"""Notes what each operator got and gave, and traces a difference between two passes to its root."""

from __future__ import annotations

import enum
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from syncguard.base import torch_private
from syncguard.base.process import own_work, replaying
from syncguard.cuda import dispatch
from syncguard.detectors.causes.operators import Arguments, Keywords, Place, Watching, is_plain

Mark = torch.Tensor | None
"""This stands for the values of a tensor, as a digest or a sample does."""
Differ = Callable[[Mark, Mark], bool]
_FROM_PYTHON = "lift_fresh"


class Input(NamedTuple):
    mark: Mark
    writer: Entry | None
    """This is the last operator that wrote to its memory."""


@dataclass(eq=False)
class Entry:
    """One call of an operator."""

    operator: Any
    place: Place
    key: Hashable
    """Together with its count so far, this identifies the call in another pass."""
    numbers: str
    inputs: list[Input]
    needs_grad: bool
    launch: int
    """This many launches came before it."""
    outputs: Sequence[Mark] = ()
    elements: int = 0

    @property
    def name(self) -> str:
        return "torch.tensor" if self.is_from_python else dispatch.name_of(self.operator)

    @property
    def is_from_python(self) -> bool:
        return dispatch.name_of(self.operator) == _FROM_PYTHON


class Tape(Watching):
    """Appends each call to every list in `open`."""

    def __init__(self, mark: Callable[[torch.Tensor], Mark], open: list[list[Entry]]) -> None:
        super().__init__()
        self._make_mark, self._open = mark, open
        self._writers: Any = WeakIdKeyDictionary()

    def call(self, operator: Any, args: Arguments, kwargs: Keywords) -> Any:
        counts = dispatch.does_work(operator) or dispatch.name_of(operator) == _FROM_PYTHON
        if not (self._open and counts):
            return operator(*args, **kwargs)
        entry = self._before(operator, args, kwargs)
        result = operator(*args, **kwargs)
        outputs = torch_private.tensors_in(result) or torch_private.written_by(
            operator, args, kwargs
        )
        self._after(entry, outputs)
        return result

    def _mark(self, tensor: torch.Tensor) -> Mark:
        with replaying(False):  # these launches need not be intercepted
            return self._make_mark(tensor)

    @own_work
    def _before(self, operator: Any, args: Arguments, kwargs: Keywords) -> Entry:
        name, place = dispatch.name_of(operator), self.place()
        ignores_first = (
            name in ("copy_", _FROM_PYTHON) or name.startswith("new_") or "_like" in name
        )
        read = args[ignores_first:], {key: each for key, each in kwargs.items() if key != "out"}
        tensors = list(filter(is_plain, torch_private.tensors_in(read)))
        inputs = [Input(self._mark(t), self._writers.get(t.untyped_storage())) for t in tensors]
        numbers = [each for each in torch_private.leaves_of(read) if isinstance(each, int | float)]
        inside = itertools.takewhile(lambda f: f.file != torch_private.CHECKPOINT_FILE, place.stack)
        forms = tuple((each.shape, isinstance(each, torch.nn.Parameter)) for each in tensors)
        return Entry(
            operator,
            place,
            (name, tuple(inside), forms),
            ", ".join(map(repr, numbers)),
            inputs,
            any(each.requires_grad for each in tensors),
            len(self.recorder.trace.launches),
        )

    @own_work
    def _after(self, entry: Entry, outputs: list[torch.Tensor]) -> None:
        outputs = list(filter(is_plain, outputs))
        entry.outputs = [self._mark(each) for each in outputs]
        entry.elements = outputs[0].numel() if outputs else 0
        for each in outputs:
            self._writers[each.untyped_storage()] = entry
        for entries in self._open:
            entries.append(entry)


class Why(enum.Enum):
    """Why the first operator to differ does so."""

    ARGUMENTS = enum.auto()
    """Python handed it other numbers."""
    DRAWS = enum.auto()
    """It drew other random numbers."""
    INPUT = enum.auto()
    """An input differs, and no operator of the pass made it differ."""
    PATH = enum.auto()
    """An input comes from an operator that the other pass did not call."""
    ITSELF = enum.auto()
    """All that it was given is the same."""


class Root(NamedTuple):
    why: Why
    entry: Entry
    twin: Entry
    """This is the same call in the earlier pass."""
    writer: Entry | None = None
    """This is the last operator to write the input that differs, if one does."""


class Comparison:
    """Pairs the calls of two passes. Either may have calls that the other lacks."""

    def __init__(self, earlier: list[Entry], later: list[Entry], differ: Differ) -> None:
        twins = dict(_numbered(earlier))
        self._twins = {entry: twins[key] for key, entry in _numbered(later) if key in twins}
        self._later, self._differ = set(later), differ

    def differing(self) -> Iterator[Entry]:
        """Yield the calls whose first output differs. Later outputs may have padding."""
        for entry, twin in self._twins.items():
            if any(map(self._differ, entry.outputs[:1], twin.outputs)):
                yield entry

    def root_of(self, entry: Entry) -> Root:
        while True:
            twin = self._twins[entry]
            pairs = zip(entry.inputs, twin.inputs, strict=True)
            other = next((a for a, b in pairs if self._differ(a.mark, b.mark)), None)
            if other is None:
                return Root(_why_with_equal_inputs(entry, twin), entry, twin)
            if (writer := other.writer) not in self._twins:
                return Root(Why.PATH if writer in self._later else Why.INPUT, entry, twin, writer)
            assert writer is not None
            if not any(map(self._differ, writer.outputs, self._twins[writer].outputs)):
                return Root(Why.INPUT, entry, twin, writer)
            entry = writer


def _why_with_equal_inputs(entry: Entry, twin: Entry) -> Why:
    if entry.numbers != twin.numbers or entry.is_from_python:
        return Why.ARGUMENTS
    is_seeded = torch.Tag.nondeterministic_seeded in entry.operator.tags
    return Why.DRAWS if is_seeded and "backward" not in entry.name else Why.ITSELF


def _numbered(entries: list[Entry]) -> Iterator[tuple[Hashable, Entry]]:
    counts: Counter[Hashable] = Counter()
    for entry in entries:
        counts[entry.key] += 1
        yield (entry.key, counts[entry.key]), entry
