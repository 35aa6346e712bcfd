"""Defines what detectors return to the runtime, and what it hands on to other detectors."""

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
    """The finding already has its loop and its step, so it does not get those of `step`."""


@dataclass(frozen=True)
class Hints:
    """Hints tell a check what the loop's latest real iterations have shown."""

    is_cleared: bool = False
    """The latest iterations showed nothing that a replay could confirm."""
    late_lines: Collection[Hashable] = ()
    """Other work may overtake what these lines of the step launch."""
    early_lines: Collection[Hashable] = ()
    """These lines of the step are proven to overtake work that the same step launched earlier."""
    is_unsafe_to_delay: bool = False
    """This is true if a delay could provoke a race that gives a bad index to a kernel whose indices
    cannot be clamped."""
    real_waits: Callable[[], Mapping[Hashable, Sequence[Wait]]] | None = dict
    """This returns the host syncs of a recent real step by line. It is None while the only steps
    that were recorded are a loop's first, whose times mislead."""


@dataclass(frozen=True)
class AnalysisResult:
    """An `AnalysisResult` holds what one analysis has found in one check."""

    findings: tuple[Finding, ...] = ()
    not_checked: tuple[str, ...] = ()
    """These short phrases name what the analysis could not look at."""
    unconfirmed: int = 0
    """This counts the differences between replays that repeated but were not confirmed as races."""
    harmless_lines: Collection[Hashable] = ()
    """Delaying these lines of `Hints.late_lines` had no effect on the results."""


@dataclass
class CheckResult:
    """A check's result holds what it saw, for the observers and the report."""

    batch: Any
    """This is the batch for the real step: the loader's own, or the check's copy if the loader's
    has changed since the copy was made."""
    started_at: float
    skipped: CannotReplay | None = None
    may_wait_for_gpu: bool = False
    """This is false where the GPU may be busy with another rank until the next step."""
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
