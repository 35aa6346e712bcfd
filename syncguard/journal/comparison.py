"""This module finds the step at which two runs begin to differ, and why.

A generator or a field of the batch may differ and do no harm, as an unseeded one that only a logger
uses does. So one that has differed while the loss agreed is at most a probable cause.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from syncguard.journal.entries import OPTIMIZER_STATE, WEIGHTS, State, Steps
from syncguard.journal.files import Journal, JournalError

CAUSES = (
    "initial state",
    "sample order",
    "batch contents",
    "random state",
    "hyperparameters",
    "computation",
)
"""These are the causes for which two runs can differ. Where several apply at one step, the earliest
in this list explains the others."""
INITIAL_STATE, SAMPLE_ORDER, BATCH_CONTENTS, RANDOM_STATE, HYPERPARAMETERS, COMPUTATION = CAUSES
_HARMLESS_AFTER = 16
"""Once an input has differed in this many steps with equal losses, it is probably not the cause. A
real cause often does so in fewer, as with a layer that starts at zero or a rare augmentation."""
_THINNED = (
    "Here the journals have the batch, the generators and the settings of some steps only. The "
    "cause is taken from the next of those, so an input that differed just once is not ruled out."
)
_NO_INPUTS = (
    "From here on the journals lack the batch, the generators and the settings, so none of those "
    "is ruled out. With a higher budget they have more."
)
_PART_OF_THE_BATCH = (
    "This batch was compared only in part, since it has large, sparse or many fields, or other "
    "objects. A difference in the rest of it is not ruled out."
)
_PART_OF_THE_STATE = (
    "Large weights on the CPU were compared only in part, so the initial state is not ruled out."
)


@dataclass(frozen=True)
class Difference:
    """A `Difference` says that two runs differ at one step, and in what."""

    cause: str
    step: int
    batch_index: int
    differs: list[str]
    """These are the names of the fields, tensors, generators or settings that differ."""
    after_step: int | None = None
    """In a thinned journal, this is the last step known to precede the difference, which began no
    later than `step`."""
    rank: int = 0
    loop: int = 0
    micro_batch: int = 0
    is_certain: bool = True
    """This is false if the journals do not rule out every other cause."""

    @property
    def sort_key(self) -> tuple[int, ...]:
        return self.step, self.micro_batch, CAUSES.index(self.cause), self.rank


@dataclass
class RunComparison:
    """A `RunComparison` is the result of comparing the journals of two runs."""

    first: Difference | None = None
    """This is the earliest difference between the runs, or None if they agree as far as both go."""
    later: list[Difference] = field(default_factory=list)
    """These are the first differences in the data and in the generators, if they come later.
    Weights that differ cannot cause those, so each is a problem of its own."""
    compared: tuple[int, int] = (0, 0)
    """These are the first and the last step that both journals have."""
    agree_through: int | None = None
    """The runs agree up to and including this step."""
    last_steps: tuple[int, int] = (0, 0)
    settings: dict[str, tuple[str, str]] = field(default_factory=dict)
    """This maps each setting or version that differs to its values in the two runs."""
    notes: list[str] = field(default_factory=list)


def compare(one: Mapping[int, Journal], other: Mapping[int, Journal]) -> RunComparison:
    """Compare two runs, each given as its journals by rank."""
    ranks = sorted(one.keys() & other.keys())
    pairs = [_Pair(one[rank], other[rank], rank) for rank in ranks]
    shared = sorted(ours.step for pair in pairs for ours, _ in pair.steps)
    if not shared:
        raise JournalError(f"The runs have no step in common: {_extent(one)} and {_extent(other)}.")
    differences = (difference for pair in pairs for difference in pair.differences())
    found = sorted(differences, key=lambda difference: difference.sort_key)
    result = RunComparison(found[0] if found else None, compared=(shared[0], shared[-1]))
    for cause in (SAMPLE_ORDER, BATCH_CONTENTS, RANDOM_STATE):
        first = next((difference for difference in found if difference.cause == cause), None)
        if first is not None and first is not result.first:
            result.later.append(first)
    if result.first is not None and result.first.cause == COMPUTATION:
        result.first = _reconsidered(result.first, pairs)
    agreeing = [step for step in shared if not found or step < found[0].step]
    if found and found[0].after_step is not None:
        agreeing = [step for step in agreeing if step <= found[0].after_step]
    result.agree_through = agreeing[-1] if agreeing else None
    result.last_steps = _last_step(one), _last_step(other)
    ours, theirs = one[ranks[0]].header.settings, other[ranks[0]].header.settings
    result.settings = {
        name: (ours.get(name, "not set"), theirs.get(name, "not set"))
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    }
    if lone := sorted(one.keys() ^ other.keys()):
        result.notes.append(f"Only one of the runs has rank {', '.join(map(str, lone))}.")
    result.notes += dict.fromkeys(note for pair in pairs for note in pair.notes(result.first))
    return result


def _reconsidered(first: Difference, pairs: list[_Pair]) -> Difference:
    """Return `first`, an unexplained difference in the loss, with any probable cause or doubt.

    A field or a generator that differed in a few steps with equal losses becomes its probable
    cause.
    """
    unnoticed = sum((pair.unnoticed for pair in pairs), Counter[tuple[str, str]]())
    suspects = [key for key, steps in unnoticed.items() if steps < _HARMLESS_AFTER]
    for cause in (BATCH_CONTENTS, RANDOM_STATE):
        if names := [name for its_cause, name in suspects if its_cause == cause]:
            return replace(first, cause=cause, differs=names, is_certain=False)
    has_doubt = unnoticed or any(note for pair in pairs for note in pair.parts_left_out(first))
    return replace(first, is_certain=False) if has_doubt else first


def _last_step(run: Mapping[int, Journal]) -> int:
    return max((entry.step for journal in run.values() for entry in journal.steps), default=0)


def _extent(run: Mapping[int, Journal]) -> str:
    numbers = [entry.step for journal in run.values() for entry in journal.steps]
    return f"steps {min(numbers)} to {max(numbers)}" if numbers else "no finished step"


class _Pair:
    """A `_Pair` compares one rank's journals of the two runs."""

    def __init__(self, one: Journal, other: Journal, rank: int) -> None:
        self._rank = rank
        theirs = {entry.place: entry for entry in other.steps}
        self.steps = [(entry, theirs[entry.place]) for entry in one.steps if entry.place in theirs]
        self._states = [
            {(entry.loop, entry.step): entry for entry in run.entries if isinstance(entry, State)}
            for run in (one, other)
        ]
        self.unnoticed: Counter[tuple[str, str]] = Counter()
        """This counts the steps in which an input differed and the loss did not, by cause and name.
        """

    def differences(self) -> Iterator[Difference]:
        """Yield every difference between the two journals.

        If the entry whose loss first differs has no inputs, those of the next entry that has them
        are compared in their place.
        """
        earlier: dict[int, int] = {}
        unexplained: dict[int, Difference | None] = {}
        for ours, theirs in self.steps:
            is_span = max(ours.count, theirs.count) > 1
            has_inputs = ours.has_inputs and theirs.has_inputs
            here = Difference(
                COMPUTATION,
                ours.step,
                ours.batch_index,
                differs=[],
                after_step=_whole_step_before(ours, earlier.get(ours.loop)) if is_span else None,
                rank=self._rank,
                loop=ours.loop,
                micro_batch=ours.micro_batch,
                is_certain=has_inputs and not is_span,
            )
            earlier[ours.loop] = ours.step
            if names := _order_between(ours, theirs):
                yield replace(here, cause=SAMPLE_ORDER, differs=names, is_certain=True)
            if loss_differs := _loss_differs(ours, theirs):
                yield replace(here, differs=["the loss"])
                unexplained.setdefault(ours.loop, here)
            if has_inputs:
                blamed = unexplained.get(ours.loop) or here
                for cause, names in self._inputs_between(ours, theirs, loss_differs).items():
                    if names:
                        yield replace(blamed, cause=cause, differs=names)
                if ours.loop in unexplained:
                    unexplained[ours.loop] = None
        yield from self._between_states()

    def _inputs_between(
        self, ours: Steps, theirs: Steps, loss_differs: bool
    ) -> dict[str, list[str]]:
        """Return, for each cause, the names of the inputs that differ between two entries."""
        fields = _differing(ours.fields, theirs.fields)
        drawn = ours.generators | theirs.generators
        generators = [n for n in drawn if ours.generators.get(n) != theirs.generators.get(n)]
        inputs = {BATCH_CONTENTS: fields, RANDOM_STATE: generators}
        if ours.loss and theirs.loss and not loss_differs:
            self.unnoticed.update((cause, name) for cause in inputs for name in inputs[cause])
        settings = ["lr"] if ours.learning_rates != theirs.learning_rates else []
        if not settings and ours.hyperparameters != theirs.hyperparameters:
            settings = self._first_settings(ours.loop) or ["a setting of the optimizer"]
        return {
            cause: [name for name in names if (cause, name) not in self.unnoticed]
            for cause, names in inputs.items()
        } | {HYPERPARAMETERS: settings}

    def _first_settings(self, loop: int) -> list[str]:
        """Return the names of the optimizer's settings that differed when a loop started."""
        firsts = [
            next((entry.hyperparameters for entry in run.values() if entry.loop == loop), {})
            for run in self._states
        ]
        return _differing(*firsts)

    def _between_states(self) -> Iterator[Difference]:
        """Yield the differences in the weights, the buffers and the optimizers' state.

        A state in the middle of both runs counts only in a loop that gives no loss.
        """
        with_loss = {ours.loop for ours, theirs in self.steps if ours.loss and theirs.loss}
        earlier: dict[int, int] = {}
        for key, ours in self._states[0].items():
            if (theirs := self._states[1].get(key)) is None:
                continue
            names = _differing(ours.digests, theirs.digests)
            names = [name for name in names if name not in (WEIGHTS, OPTIMIZER_STATE)] or names
            found = Difference(INITIAL_STATE, ours.step, ours.batch_index, names, None, self._rank)
            if names and (ours.is_first or theirs.is_first):
                yield found
            elif names and ours.loop not in with_loss:
                start = earlier.get(ours.loop)
                yield replace(found, cause=COMPUTATION, after_step=start and start - 1)
            earlier[ours.loop] = ours.step

    def _entries_from(self, first: Difference) -> list[tuple[Steps, Steps]]:
        """Return both runs' entries of a difference's loop, from its batch on."""
        own = (pair for pair in self.steps if pair[0].loop == first.loop)
        return [pair for pair in own if pair[0].place[1:] >= (first.step, first.micro_batch)]

    def parts_left_out(self, first: Difference) -> Iterator[str]:
        """Yield a sentence for each input of a step that was compared only in part."""
        if any(entry.is_partial for pair in self._entries_from(first)[:1] for entry in pair):
            yield _PART_OF_THE_BATCH
        if any(state.is_partial for run in self._states for state in run.values()):
            yield _PART_OF_THE_STATE
        yield from self._unchecked_resumes(first)

    def notes(self, first: Difference | None) -> Iterator[str]:
        """Yield sentences on inputs that differed while the loss agreed, and on journal gaps."""
        if names := ", ".join(sorted(name for _, name in self.unnoticed)):
            if first is None:
                yield f"These differ with no effect on the loss: {names}."
            else:
                yield f"These differed while the loss still agreed, and may matter later: {names}."
        if first is not None and not first.is_certain:
            have_inputs = [a.has_inputs and b.has_inputs for a, b in self._entries_from(first)]
            if first.after_step is not None or not all(have_inputs[:1]):
                yield _THINNED if any(have_inputs) else _NO_INPUTS
            yield from self.parts_left_out(first) if first.cause == COMPUTATION else ()

    def _unchecked_resumes(self, first: Difference) -> Iterator[str]:
        """Yield a sentence for each resume, up to `first`, whose state could not be compared."""
        one, other = self._states
        for name, ours, theirs in (("A", one, other), ("B", other, one)):
            starts = [entry for key, entry in ours.items() if entry.is_first and key not in theirs]
            for start in (entry for entry in starts if 1 < entry.step <= first.step):
                yield (
                    f"Run {name} was resumed at step {start.step}. The other has no digest of its "
                    "state there, so a checkpoint that lacks some state is not ruled out."
                )


def _whole_step_before(span: Steps, earlier: int | None) -> int | None:
    """Return the last step whose batches all precede those that the entry `span` covers.

    `earlier` is the step of the entry before `span`. Under accumulation that entry is of its step's
    first batch, and the step's other batches are in `span`.
    """
    is_cut = earlier is not None and 0 < span.step - earlier < span.count
    return earlier - 1 if earlier and is_cut else earlier


def _order_between(ours: Steps, theirs: Steps) -> list[str]:
    """Return a phrase for the way two entries differ in sample order, in a list, or [].

    Digests of dataset indices are compared only if they cover the same number of batches.
    """
    if ours.count == theirs.count and _differ(ours.order, theirs.order):
        return ["the dataset indices"]
    return ["the batch index"] if ours.batch_index != theirs.batch_index else []


def _loss_differs(ours: Steps, theirs: Steps) -> bool:
    last_differs = bool(ours.loss and theirs.loss) and ours.loss != theirs.loss
    return last_differs or (ours.count == theirs.count and _differ(ours.losses, theirs.losses))


def _differ(ours: int | None, theirs: int | None) -> bool:
    """Return whether two digests are both known, and differ."""
    return None not in (ours, theirs) and ours != theirs


def _differing(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """Return the keys that both mappings have, with different values."""
    return [name for name, value in ours.items() if theirs.get(name, value) != value]
