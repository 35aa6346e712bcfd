"""Finds results that depend on what new memory held, by filling it in two ways."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from syncguard.cuda import zero_free_memory
from syncguard.detectors.causes.experiments import (
    CauseAnalysis,
    Inconclusive,
    experiment,
    require_one_rank,
)
from syncguard.detectors.causes.operators import Watching, unnamed
from syncguard.detectors.causes.poison import MILD, Poison
from syncguard.findings import Finding
from syncguard.replay.recorder import TraceRecorder
from syncguard.replay.replayer import Outcome
from syncguard.replay.sketch import ROUNDING, Values
from syncguard.replay.tolerance import Noise
from syncguard.runtime.detector import CheckContext
from syncguard.state import digest

_MOST_FINDINGS, _MOST_NAMES, _TRIALS = 3, 8, 8
_MARGIN, _SMALL_WEIGHT = 8.0, 0.01
_FIX = (
    "Write all of it before it is read, or allocate it with zeros. A product with a mask does not "
    "hide what it holds, since 0 * NaN is NaN: use torch.where for that."
)


class UninitializedAnalysis(CauseAnalysis):
    name, part = "checks of new memory", "uninitialized"
    subject = "reads of uninitialized memory"

    def has_reason(self, check: CheckContext) -> bool:
        """A race can read memory too early, and then that is the cause."""
        return bool(check.replayer.fence.allocating_lines) and not check.has_race

    def find(self, check: CheckContext) -> list[Finding]:
        require_one_rank(check)
        if not check.options.provoke:
            raise Inconclusive("provoke=False")
        if check.options.exclude:
            raise Inconclusive("poison could stay in what `exclude` names")
        if check.replayer.device is not None and not zero_free_memory.is_possible():
            raise Inconclusive("this allocator's free memory cannot be zeroed")
        return _Search(check).run()


class _Search:
    """Compares replays whose new memory holds poison with one in which it holds zeros."""

    def __init__(self, check: CheckContext) -> None:
        self._check, self._lines = check, set(check.replayer.fence.allocating_lines)
        self._value, self._floor, self._noise = MILD, ROUNDING, Noise()
        tensors = check.replayer.snapshot.graph.tensors
        self._weights = {path: t for path, t in tensors if isinstance(t, torch.nn.Parameter)}
        self._spoilt = [
            values for each in self._weights.values() if (values := _with_nans(each)) is not None
        ]
        self._survey = Poison(self._lines)
        self._clean = self._outcome(self._survey)

    def run(self) -> list[Finding]:
        if not (suspects := list(self._survey.seen)):
            return []
        poisoned = self._first_poisoned(suspects)
        if not self._reached(poisoned):
            return []
        self._learn_noise(poisoned, self._replay(suspects), self._replay([]))
        findings: list[Finding] = []
        while self._reached(poisoned) and len(findings) < _MOST_FINDINGS:
            culprit = self._bisect(suspects)
            if not (reached := self._confirmed(culprit)):
                break
            findings.append(self._finding(culprit, reached))
            suspects.remove(culprit)
            poisoned = self._replay(suspects) if suspects else self._clean.values
        return findings

    def _first_poisoned(self, suspects: list[Hashable]) -> Values:
        """Choose the poison. A NaN shows more, but is known to be safe only in torch's kernels."""
        survey, replayer = self._survey, self._check.replayer
        is_opaque = (
            survey.has_foreign_operators
            or replayer.snapshot.graph.compiled
            or replayer.method == "operators"
            or unnamed(self._clean.trace.launches)
        )
        if survey.reinterprets or (is_opaque and survey.makes_indices):
            raise Inconclusive("poison could become an index")
        if not is_opaque:
            try:
                self._value = math.nan
                return self._replay(suspects)
            except Inconclusive:  # the step refuses a NaN
                self._value = MILD
        return self._replay(suspects)

    def _replay(self, chosen: Sequence[Hashable]) -> Values:
        return self._outcome(Poison(self._lines, set(chosen), self._value)).values

    def _outcome(self, poison: Poison) -> Outcome:
        """The bug may have made the weights NaN already, and then no poison would show."""

        def observer(recorder: TraceRecorder) -> Watching:
            recorder.operation = "nan_to_num_"  # or these would pass for a custom kernel's launches
            for each in self._spoilt:
                each.nan_to_num_(_SMALL_WEIGHT, math.inf, -math.inf)
            recorder.operation = ""
            return poison.observing(recorder)

        try:
            return experiment(self._check, observer, None)
        finally:
            poison.wipe()

    def _learn_noise(self, poisoned: Values, poisoned_again: Values, clean_again: Values) -> None:
        """Rounding comes in rare jumps, so each value must pass the level of the noisiest."""
        self._noise.learn([poisoned, poisoned_again])
        self._noise.learn([self._clean.values, clean_again])
        levels = [level for name, level in self._noise.levels.items() if self._counts(name)]
        self._floor = max(ROUNDING, min(_MARGIN * max(levels, default=0.0), 0.5))

    def _reached(self, values: Values) -> list[str]:
        distances = self._noise.wrong(self._clean.values, values)
        return [
            name for name, each in distances.items() if each > self._floor and self._counts(name)
        ]

    def _counts(self, name: str) -> bool:
        """A tensor that the step only stores may be a buffer with room to spare."""
        is_result = name.startswith(("output", "logger")) or name.endswith(".grad")
        return is_result or name in self._weights or self._clean.values.scalar(name) is not None

    def _bisect(self, suspects: list[Hashable]) -> Hashable:
        while len(suspects) > 1:
            first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            suspects = first if self._reached(self._replay(first)) else second
        return suspects[0]

    def _confirmed(self, culprit: Hashable) -> list[str]:
        """Return the values that this poison changes in every trial, and that zeros never do.

        Noise may choose between just two results, so it takes several trials to rule that out.
        """
        reached = self._clean.values.names
        for _ in range(_TRIALS):
            changed = set(self._reached(self._replay([culprit])))
            reached = [name for name in reached if name in changed]
            if self._reached(self._replay([])) or not reached:
                return []
        return reached

    def _finding(self, culprit: Hashable, reached: list[str]) -> Finding:
        name, place = self._survey.seen[culprit]
        evidence: dict[str, Any] = {"values": reached[:_MOST_NAMES], "value_count": len(reached)}
        if self._spoilt:
            evidence["notes"] = ["The weights hold NaNs already, which such a read can have made."]
        return Finding(
            kind="uninitialized-read",
            message=(
                f"The step reads memory from {name} that nothing has written. Its results change "
                f"when that memory holds {'NaN' if math.isnan(self._value) else MILD} in place of "
                "zeros, and in a real step it holds whatever was there before."
            ),
            fix=_FIX,
            sites=(place.site("allocated", name, self._check.replayer.snapshot.graph.layers),),
            evidence=evidence,
        )


def _with_nans(weight: torch.Tensor) -> torch.Tensor | None:
    """Return the values of a trained weight, outside autograd's sight, if any of them is NaN."""
    values = digest.readable(weight.data) if weight.requires_grad else None
    return values if values is not None and values.isnan().any() else None
