"""Finds reads of uninitialized memory, by comparing replays that fill it with poison and zeros."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from syncguard.cuda import zero_free_memory
from syncguard.detectors.causes.experiments import CauseAnalysis, Inconclusive, experiment
from syncguard.detectors.causes.operators import ExperimentMode, unnamed
from syncguard.detectors.causes.poison import MILD, FleetingPoison, Poison
from syncguard.findings import Finding
from syncguard.replay.recorder import TraceRecorder
from syncguard.replay.replayer import Outcome, ReplayObserver
from syncguard.replay.sketch import ROUNDING, Values
from syncguard.replay.tolerance import MARGIN, Noise
from syncguard.runtime.detector import CheckContext
from syncguard.runtime.results import AnalysisResult
from syncguard.state import digest

_MOST_FINDINGS, _MOST_NAMES, _MOST_RANKS = 3, 8, 2
_TRIALS = 8
"""Poison must change a result in this many trials before its allocation is blamed. Noise that picks
one of two results at random passes them all once in 65,536 times.
"""
_HIGHEST_FLOOR = 0.5
"""This caps the noise threshold: however noisy a step is, a value that changes by more than this
share of its size counts as changed.
"""
_SMALL_WEIGHT = 0.01
_PAIRWISE = ("send", "recv", "isend", "irecv")
_FIX = (
    "Write all of it before it is read, or allocate it with zeros.\nA product with a mask does not "
    "hide what it holds, since 0 * NaN is NaN: use torch.where for that."
)


class UninitializedAnalysis(CauseAnalysis):
    """This analysis poisons new memory, if the step calls a function such as `torch.empty`.

    All ranks try the poison at once. Where it changes a result, they take turns to look for the
    allocation, because one rank's poison reaches the gradients of all.
    """

    name, part = "checks of new memory", "uninitialized"
    subject = "reads of uninitialized memory"

    def has_reason(self, check: CheckContext) -> bool:
        """Return whether the step allocates uninitialized memory, and the check found no race.

        A race could read that memory too.
        """
        return bool(check.replayer.fence.allocating_lines) and not check.has_race

    def run(self, check: CheckContext) -> AnalysisResult:
        search, reach, result = None, 0, AnalysisResult()
        with check.replayer.phase():
            try:
                if self.begins(check):
                    _require_harmless_poison(check)
                    search = _PoisonSearch(check)
                    reach = search.screen()
            except Inconclusive as why:
                result = self.not_checked(why)
        reaches, races = zip(*check.loop.coordinator.share([reach, check.has_race]), strict=True)
        # The rank with the bug also has a wrong loss, so most of its values have changed.
        suspects = sorted(range(len(reaches)), key=lambda rank: -reaches[rank])[:_MOST_RANKS]
        for rank in suspects:
            if reaches[rank] and not any(races):
                result = self._take_turn(check, search, rank) or result
        return result

    def _take_turn(
        self, check: CheckContext, search: _PoisonSearch | None, rank: int
    ) -> AnalysisResult | None:
        """Have one rank search for the allocation that is read, while the others zero theirs."""
        replayer, is_own_turn = check.replayer, rank == check.loop.coordinator.rank
        replayer.alteration = search.control if search and not is_own_turn else None
        try:
            with replayer.phase():
                try:
                    return (
                        AnalysisResult(tuple(search.locate())) if search and is_own_turn else None
                    )
                except Inconclusive as why:
                    return self.not_checked(why)
        finally:
            replayer.alteration = None


def _require_harmless_poison(check: CheckContext) -> None:
    """Raise `Inconclusive` if options forbid poison, or it could outlast or mislead the check."""
    if not check.options.provoke:
        raise Inconclusive("provoke=False")
    if check.options.exclude:
        raise Inconclusive("poison could stay in what `exclude` names")
    if check.replayer.device is not None and not zero_free_memory.is_possible():
        raise Inconclusive("this allocator's free memory cannot be zeroed")
    if check.loop.coordinator.size > 1:
        # An early read of what a replay does not wait for could pass for an uninitialized one.
        if not check.replayer.history.ranks.waits_for_collectives:
            raise Inconclusive("replays cannot wait for collectives")
        pairwise = (inspect.unwrap(getattr(dist, name)).__code__ for name in _PAIRWISE)
        if any(map(check.replayer.fence.has_run, pairwise)):
            raise Inconclusive("the step sends or receives")


class _PoisonSearch:
    """A `_PoisonSearch` compares replays with poison in new memory to one with zeros there."""

    def __init__(self, check: CheckContext) -> None:
        self._check, self._lines = check, set(check.replayer.fence.allocating_lines)
        self._value, self._floor, self._noise = MILD, ROUNDING, Noise()
        tensors = check.replayer.snapshot.graph.tensors
        self._weights = {path: t for path, t in tensors if isinstance(t, torch.nn.Parameter)}
        nan_weights = map(_with_nans, self._weights.values())
        self._nan_weights = [values for values in nan_weights if values is not None]
        self._is_alone = check.loop.coordinator.size == 1
        self._new_poison = functools.partial(Poison, self._lines, replaces_nans=self._is_alone)
        self._survey = self._new_poison()
        self._clean = self._outcome(self._survey)
        self._poisoned = self._clean.values

    def screen(self) -> int:
        """Poison every allocation at once, and return how many results that changes."""
        if self._survey.seen:
            self._poisoned = self._first_poisoned(list(self._survey.seen))
        return len(self._reached(self._poisoned))

    def control(self, recorder: TraceRecorder) -> ExperimentMode:
        """Return a mode that zeroes all new memory. This method is a replay's observer."""
        return self._observing(self._new_poison(), recorder)

    def locate(self) -> list[Finding]:
        """Return a finding for each allocation whose poison changes a result."""
        suspects = list(self._survey.seen)
        poisoned = self._poisoned if self._is_alone else self._replay(suspects)
        if not self._reached(poisoned):
            return []
        self._learn_noise(poisoned, self._replay(suspects), self._replay([]))
        findings: list[Finding] = []
        for _ in range(_MOST_FINDINGS):
            if not self._reached(poisoned):
                break
            culprit = self._bisect(suspects)
            if not (reached := self._confirmed(culprit)):
                break
            if not self._is_spare_room(culprit, reached):
                findings.append(self._finding(culprit, reached))
            suspects.remove(culprit)
            poisoned = self._replay(suspects) if suspects else self._clean.values
        return findings

    def _first_poisoned(self, suspects: list[Hashable]) -> Values:
        """Choose the poison, and return the values of a replay that poisons all the suspects.

        A NaN shows more, but it is known to be safe only in torch's kernels, and on this rank.
        """
        survey, replayer = self._survey, self._check.replayer
        is_opaque = (
            survey.has_foreign_operators
            or replayer.snapshot.graph.compiled
            or replayer.method == "operators"
            or unnamed(self._clean.trace.launches)
        )
        if survey.reinterprets or (is_opaque and survey.makes_indices):
            raise Inconclusive("poison could become an index")
        if self._is_alone and not is_opaque:
            try:
                self._value = math.nan
                return self._replay(suspects)
            except Inconclusive:  # the step refuses a NaN
                self._value = MILD
        return self._replay(suspects)

    def _replay(self, chosen: Sequence[Hashable]) -> Values:
        return self._outcome(self._new_poison(set(chosen), self._value)).values

    def _outcome(self, poison: Poison, observer: ReplayObserver | None = None) -> Outcome:
        observer = observer or functools.partial(self._observing, poison)
        try:
            return experiment(self._check, observer, None)
        finally:
            poison.wipe()

    def _observing(self, poison: Poison, recorder: TraceRecorder) -> ExperimentMode:
        """Replace the NaNs in the weights, and return the poison mode ready for one replay.

        Weights that the bug has already made NaN would keep the poison from showing.
        """
        recorder.operation = "nan_to_num_"  # or these would pass for a custom kernel's launches
        for weight in self._nan_weights:
            weight.nan_to_num_(_SMALL_WEIGHT, math.inf, -math.inf)
        recorder.operation = ""
        return poison.observing(recorder)

    def _learn_noise(self, poisoned: Values, poisoned_again: Values, clean_again: Values) -> None:
        """Measure the noise between repeated replays, and set the threshold for a real change.

        Noise comes in rare jumps, so the noisiest result sets the threshold for all.
        """
        self._noise.learn([poisoned, poisoned_again])
        self._noise.learn([self._clean.values, clean_again])
        levels = [level for name, level in self._noise.levels.items() if self._counts(name)]
        self._floor = max(ROUNDING, min(MARGIN * max(levels, default=0.0), _HIGHEST_FLOOR))

    def _reached(self, values: Values) -> list[str]:
        """Return the names of the results that differ from the control's by more than noise."""
        wrong = self._noise.wrong(self._clean.values, values)
        return [name for name in wrong if wrong[name] > self._floor and self._counts(name)]

    def _counts(self, name: str) -> bool:
        """Return whether a value is an output, a logged value, a gradient, a weight or a scalar.

        Any other tensor is only stored, and may have spare room that is never written.
        """
        is_result = name.startswith(("output", "logger")) or name.endswith(".grad")
        return is_result or name in self._weights or self._clean.values.scalar(name) is not None

    def _bisect(self, suspects: list[Hashable]) -> Hashable:
        while len(suspects) > 1:
            first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            suspects = first if self._reached(self._replay(first)) else second
        return suspects[0]

    def _confirmed(self, culprit: Hashable) -> list[str]:
        """Return the names of the values that poisoning one allocation changes in every trial.

        Return none if a control with zeros changes any value. Noise may choose between just two
        results, so it takes several trials to rule that out.
        """
        reached = self._clean.values.names
        for _ in range(_TRIALS):
            changed = set(self._reached(self._replay([culprit])))
            reached = [name for name in reached if name in changed]
            if self._reached(self._replay([])) or not reached:
                return []
        return reached

    def _is_spare_room(self, culprit: Hashable, reached: list[str]) -> bool:
        """Return whether an allocation's unwritten part is unused capacity that nothing reads.

        The allocation must be only stored, or returned beside a value that may be its length.
        """
        outputs = {name for name in self._clean.values.names if name.startswith("output")}
        others = map(self._clean.values.scalar, outputs.difference(reached))
        has_length = any(number is None or float(number).is_integer() for number in others)
        is_in_weights = any(name in self._weights or name.endswith(".grad") for name in reached)
        if is_in_weights or not (has_length or outputs.isdisjoint(reached)):
            return False
        for marker in {self._value, MILD}:  # a sum with a NaN would be taken out too
            clean, poisoned = (self._fleeting(culprit, marker, value) for value in (0, marker))
            wrong = self._noise.wrong(clean, poisoned)
            if any(wrong[name] > self._floor for name in filter(self._counts, wrong)):
                return False
        return True

    def _fleeting(self, culprit: Hashable, marker: float, value: float) -> Values:
        """Return the values of a replay that fills one allocation with `value`.

        Elements of it that equal `marker` when the step ends are zeroed first.
        """
        poison = FleetingPoison(marker, self._lines, {culprit}, value, self._is_alone)

        @contextlib.contextmanager
        def observing(recorder: TraceRecorder) -> Iterator[None]:
            with self._observing(poison, recorder):
                yield
            poison.take_out()

        return self._outcome(poison, observing).values

    def _finding(self, culprit: Hashable, reached: list[str]) -> Finding:
        name, origin = self._survey.seen[culprit]
        evidence: dict[str, Any] = {"values": reached[:_MOST_NAMES], "value_count": len(reached)}
        if self._nan_weights:
            evidence["notes"] = ["The weights hold NaNs already, which such a read can have made."]
        return Finding(
            kind="uninitialized-read",
            message=(
                f"The step reads memory from {name} that nothing has written.\nIts results change "
                f"when that memory holds {'NaN' if math.isnan(self._value) else MILD} in place of "
                "zeros, and in a real step it holds whatever was there before."
            ),
            fix=_FIX,
            sites=(origin.site("allocated", name, self._check.replayer.snapshot.graph.layers),),
            evidence=evidence,
        )


def _with_nans(weight: torch.Tensor) -> torch.Tensor | None:
    """Return a trainable weight's data, detached from autograd, if it has a NaN, or else None."""
    values = digest.readable(weight.data) if weight.requires_grad else None
    return values if values is not None and values.isnan().any() else None
