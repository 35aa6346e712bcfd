"""Defines the findings, hints and check results that pass between detectors and the runtime."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from syncguard.base.errors import CannotReplay
from syncguard.distributed import wrappers
from syncguard.findings import Finding
from syncguard.replay.operator_trace import OperatorTrace
from syncguard.replay.plan import Trace, Wait
from syncguard.runtime.adapter import Step
from syncguard.runtime.loop_state import LoopState
from syncguard.state.object_graph import ObjectGraph


class Found(NamedTuple):
    """A `Found` is a finding that an observer has made outside a check, with its loop and step."""

    finding: Finding
    loop: LoopState
    step: Step
    is_stamped: bool = False
    """This is true if the finding already has its loop and step, so `step` does not set them."""


@dataclass(frozen=True)
class Hints:
    """Hints tell a check which lines to suspect, from recordings of the loop's real iterations."""

    is_cleared: bool = False
    """This is true if the latest recorded iterations showed nothing that a replay could confirm."""
    late_lines: Collection[Hashable] = ()
    """These are the step's lines whose launches other work may overtake, by a recording."""
    early_lines: Collection[Hashable] = ()
    """These lines of the step are proven to overtake work that the same step launched earlier."""
    is_unsafe_to_delay: bool = False
    """This is true if a delay could provoke a race that gives a bad index to a kernel whose indices
    cannot be clamped."""
    real_waits: Callable[[], Mapping[Hashable, Sequence[Wait]]] | None = dict
    """This function returns the host syncs of recent real steps, by line. It is None while only a
    loop's first steps have been recorded, since their times mislead."""


@dataclass(frozen=True)
class AnalysisResult:
    """An `AnalysisResult` holds one analysis's findings and gaps in coverage for one check."""

    findings: tuple[Finding, ...] = ()
    not_checked: tuple[str, ...] = ()
    """These short phrases, for the summary, each name something that the analysis left
    unchecked."""
    unconfirmed: int = 0
    """This counts the differences between replays that repeated but were not confirmed as races."""
    harmless_lines: Collection[Hashable] = ()
    """Delaying these lines of `Hints.late_lines` had no effect on the results."""


@dataclass
class CheckResult:
    """A `CheckResult` holds one check's findings, traces and any reason for skipping it.

    The observers and the report read it.
    """

    batch: Any
    """This is the batch for the real step: the loader's own, or the check's copy if the loader's
    has changed since the copy was made."""
    started_at: float
    skipped: CannotReplay | None = None
    may_wait_for_gpu: bool = False
    """This is true if it is safe to wait for the GPU after the check. It is false if the GPU may be
    busy with another rank until the next step."""
    analyses: list[AnalysisResult] = field(default_factory=list)
    changed_fields: list[str] = field(default_factory=list)
    operator_trace: OperatorTrace | None = None
    trace: Trace = field(default_factory=Trace)
    method: str = ""
    values: int = 0
    snapshot_bytes: int = 0
    graph: ObjectGraph | None = None

    @property
    def findings(self) -> list[Finding]:
        return [finding for analysis in self.analyses for finding in analysis.findings]

    @property
    def harmless_lines(self) -> set[Hashable]:
        return {line for analysis in self.analyses for line in analysis.harmless_lines}

    @property
    def may_pass_soon(self) -> bool:
        """Return whether the check was skipped for a reason that may be gone by the next step."""
        return self.skipped is not None and self.skipped.reason in wrappers.PASSING
