"""Records each operator's inputs and outputs, and finds where two passes begin to differ."""

from __future__ import annotations

import enum
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from syncguard.base import torch_private
from syncguard.base.process import own_work, replaying
from syncguard.base.stacks import Stack
from syncguard.cuda import dispatch
from syncguard.detectors.causes.operators import (
    Arguments,
    ExperimentMode,
    Keywords,
    OperatorOrigin,
    flattened,
    is_plain,
    tensors_of,
)

Mark = torch.Tensor | None
"""A mark is a digest or a sample of a tensor's values, or None if they cannot be read."""
Differ = Callable[[Mark, Mark], bool]
_FROM_PYTHON = "lift_fresh"
_ON_LISTS = ("_foreach_", "_fused_")
"""These are the name prefixes of operators that treat each tensor of a list alike. Only a list's
first tensor is digested or sampled.
"""


class Input(NamedTuple):
    """An `Input` is one tensor that an operator was given."""

    mark: Mark
    writer: OperatorCall | None
    """This is the last operator that wrote to the tensor's memory."""


@dataclass(eq=False)
class OperatorCall:
    """An `OperatorCall` records one call of an operator, with marks of its inputs and outputs."""

    operator: Any
    origin: OperatorOrigin
    key: Hashable
    """This key holds the operator's name, stack and input shapes. Calls in two passes are paired by
    their key and by how many earlier calls had that key.
    """
    numbers: str
    """This text lists the Python numbers among the call's arguments."""
    inputs: list[Input]
    needs_grad: bool
    launch: int
    """This is the number of GPU launches that the replay had made before this call."""
    follows_collective: bool
    """A collective came before the call, so a difference may be another rank's."""
    outputs: Sequence[Mark] = ()
    elements: int = 0

    @property
    def name(self) -> str:
        return "torch.tensor" if self.is_from_python else dispatch.name_of(self.operator)

    @property
    def is_from_python(self) -> bool:
        return dispatch.name_of(self.operator) == _FROM_PYTHON


class Tape(ExperimentMode):
    """A `Tape` is a dispatch mode that records each operator's inputs and outputs in a replay.

    Args:
        mark: It makes the mark of a tensor.
        open: Each call is appended to every list that is in this list at the time.
    """

    def __init__(
        self, mark: Callable[[torch.Tensor], Mark], open: list[list[OperatorCall]]
    ) -> None:
        super().__init__()
        self._make_mark, self._open = mark, open
        self._writers: weakref.WeakKeyDictionary[torch.UntypedStorage, OperatorCall]
        self._writers = weakref.WeakKeyDictionary()
        self._follows_collective = False

    def call(self, operator: Any, args: Arguments, kwargs: Keywords) -> Any:
        counts = dispatch.does_work(operator) or dispatch.name_of(operator) == _FROM_PYTHON
        if operator.namespace in torch_private.COLLECTIVE_NAMESPACES:
            self._follows_collective = True
        if not (self._open and counts):
            return operator(*args, **kwargs)
        entry = self._before(operator, args, kwargs)
        result = operator(*args, **kwargs)
        outputs = tensors_of(result) or torch_private.written_by(operator, args, kwargs)
        self._after(entry, outputs)
        return result

    def _mark(self, tensor: torch.Tensor) -> Mark:
        with replaying(False):  # these launches need not be intercepted
            return self._make_mark(tensor)

    @own_work
    def _before(self, operator: Any, args: Arguments, kwargs: Keywords) -> OperatorCall:
        name, origin = dispatch.name_of(operator), self.origin()
        ignores_first = (
            name in ("copy_", _FROM_PYTHON) or name.startswith("new_") or "_like" in name
        )
        read = [*args[ignores_first:], *(value for key, value in kwargs.items() if key != "out")]
        numbers = [value for value in flattened(read) if type(value) in (int, float, bool)]
        if name.startswith(_ON_LISTS):
            read = [value[:1] if type(value) is list else value for value in read]
        tensors = list(filter(is_plain, tensors_of(*read)))
        inputs = [Input(self._mark(t), self._writers.get(t.untyped_storage())) for t in tensors]
        forms = tuple((tensor.shape, isinstance(tensor, torch.nn.Parameter)) for tensor in tensors)
        return OperatorCall(
            operator,
            origin,
            (name, _inside_checkpoint(origin.stack), forms),
            ", ".join(map(repr, numbers)),
            inputs,
            any(tensor.requires_grad for tensor in tensors),
            len(self.recorder.trace.launches),
            self._follows_collective,
        )

    @own_work
    def _after(self, entry: OperatorCall, outputs: list[torch.Tensor]) -> None:
        outputs = list(filter(is_plain, outputs))
        marked = outputs[:1] if entry.name.startswith(_ON_LISTS) else outputs
        entry.outputs = [self._mark(tensor) for tensor in marked]
        entry.elements = outputs[0].numel() if outputs else 0
        for tensor in outputs:
            self._writers[tensor.untyped_storage()] = entry
        for entries in self._open:
            entries.append(entry)


def _inside_checkpoint(stack: Stack) -> Stack:
    """Return the frames inside a call of `checkpoint`, or the whole stack if there is no such call.

    The forward pass and its recomputation have only those frames in common.
    """
    files = [frame.file for frame in stack]
    is_checkpointed = torch_private.CHECKPOINT_FILE in files
    return stack[: files.index(torch_private.CHECKPOINT_FILE)] if is_checkpointed else stack


class Why(enum.Enum):
    """`Why` lists the reasons for which an operator can be the first to differ."""

    ARGUMENTS = enum.auto()
    """The operator's Python numbers, or the data given to `torch.tensor`, differ between passes."""
    DRAWS = enum.auto()
    """The operator drew other random numbers."""
    INPUT = enum.auto()
    """An input differs, and no operator of the pass made it differ."""
    PATH = enum.auto()
    """An input comes from an operator that the other pass did not call."""
    ITSELF = enum.auto()
    """The operator gave different outputs in the two passes from the same inputs."""


class Root(NamedTuple):
    """A `Root` is the call at which a difference between two passes begins."""

    why: Why
    entry: OperatorCall
    twin: OperatorCall
    """This is the same call in the earlier pass."""
    writer: OperatorCall | None = None
    """This is the last operator to write the input that differs, if one does."""


class TapeComparison:
    """A `TapeComparison` pairs the calls of two passes.

    Either may have calls that the other lacks.
    """

    def __init__(
        self, earlier: list[OperatorCall], later: list[OperatorCall], differ: Differ
    ) -> None:
        twins = dict(_numbered(earlier))
        self._twins = {entry: twins[key] for key, entry in _numbered(later) if key in twins}
        self._earlier, self._later, self._differ = set(earlier), set(later), differ

    def differing(self) -> Iterator[OperatorCall]:
        """Yield the later pass's calls whose first output differs from the earlier pass's.

        Other outputs are not compared, since they may have padding.
        """
        for entry, twin in self._twins.items():
            if any(map(self._differ, entry.outputs[:1], twin.outputs)):
                yield entry

    def root_of(self, entry: OperatorCall) -> Root:
        """Follow the differing inputs back from a call, and return where the difference begins."""
        while True:
            twin = self._twins[entry]
            pairs = zip(entry.inputs, twin.inputs, strict=True)
            differing = next(((a, b) for a, b in pairs if self._differ(a.mark, b.mark)), None)
            if differing is None:
                return Root(_why_with_equal_inputs(entry, twin), entry, twin)
            writer, twins_writer = (each.writer for each in differing)
            if twins_writer in self._earlier and twins_writer not in self._twins.values():
                return Root(Why.PATH, entry, twin, writer)
            if writer not in self._twins:
                return Root(Why.PATH if writer in self._later else Why.INPUT, entry, twin, writer)
            assert writer is not None
            if not any(map(self._differ, writer.outputs, self._twins[writer].outputs)):
                return Root(Why.INPUT, entry, twin, writer)
            entry = writer


def _why_with_equal_inputs(entry: OperatorCall, twin: OperatorCall) -> Why:
    if entry.numbers != twin.numbers or entry.is_from_python:
        return Why.ARGUMENTS
    is_seeded = torch.Tag.nondeterministic_seeded in entry.operator.tags
    return Why.DRAWS if is_seeded and "backward" not in entry.name else Why.ITSELF


def _numbered(entries: list[OperatorCall]) -> Iterator[tuple[Hashable, OperatorCall]]:
    counts: Counter[Hashable] = Counter()
    for entry in entries:
        counts[entry.key] += 1
        yield (entry.key, counts[entry.key]), entry
