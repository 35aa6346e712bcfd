"""The record that every detector produces and every reporter renders."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

FORMAT = 1

RACE_KINDS = ("stream-race", "early-host-read", "early-host-write")
ADVICE_KINDS = ("host-sync", "nondeterministic")
KINDS = (
    *RACE_KINDS,
    *("batch-not-ready", "batch-overwritten", "device-assert", "non-finite", "hang"),
    *("rank-mismatch", "rank-drift", "torn-checkpoint", "gradient-overwritten"),
    *("recompute-mismatch", "uninitialized-read"),
    *ADVICE_KINDS,
)
EXPLAIN_VARIATION = (
    *RACE_KINDS,
    *("batch-not-ready", "batch-overwritten", "uninitialized-read", "nondeterministic"),
)
"""These kinds can make two runs with the same inputs give different results."""
BETWEEN_BATCHES = -1
"""The `batch_index` of what happens in no batch's turn, such as an epoch's end."""


@dataclass(frozen=True)
class Frame:
    """One call in a stack."""

    file: str
    line: int
    function: str


@dataclass(frozen=True)
class LibraryLine(Frame):
    """The line that matters inside a library or a framework."""

    source: str = ""
    package: str = ""
    version: str = ""

    @property
    def release(self) -> str:
        return f"{self.package} {self.version}".strip()


@dataclass(frozen=True)
class Site:
    """A place that a finding names: the innermost frame of the user's code, if there is one."""

    role: str
    file: str
    line: int
    function: str
    stack: tuple[Frame, ...] = ()
    """Innermost call first."""
    source: str = ""
    """The line's text, kept here because a notebook cell has no file to read it from."""
    operation: str = ""
    """The operator or autograd node, where it is known."""
    lane: str = ""
    """Where it ran: "host", "default stream", "side stream 1" and so on."""
    layer: str = ""
    """The path of the module that was running, where it is known."""
    library: LibraryLine | None = None
    """Where the operation lies, if not in the user's code or in one of torch's own layers."""

    @property
    def innermost_line(self) -> tuple[str, int]:
        place = self.library or self
        return place.file, place.line


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One bug, or one piece of advice. It holds plain values only."""

    format: int = FORMAT
    kind: str
    rank: int = 0
    loop: str = "train"
    step: int = 0
    batch_index: int = 0
    message: str
    fix: str
    sites: tuple[Site, ...] = ()
    evidence: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def is_advice(self) -> bool:
        """Advice never stops a run, raises or alerts."""
        return self.kind in ADVICE_KINDS

    @property
    def is_host_sync(self) -> bool:
        """Host syncs are shown together, as a table."""
        return self.kind == "host-sync"


def is_lenient(finding: Finding) -> bool:
    """It never stops a run, and fails `syncguard report` only when `--fail-on` names its kind."""
    return (
        finding.is_advice or finding.kind == "non-finite" or finding.evidence.get("silent") is True
    )


class SyncGuardError(RuntimeError):
    """A finding under `on_finding="raise"`, or a rollback that failed."""

    __module__ = "syncguard"

    def __init__(self, message: str, findings: tuple[Finding, ...] = ()) -> None:
        super().__init__(message)
        self.findings = findings
