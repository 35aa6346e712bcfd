"""This module defines the finding, which every detector produces and every output shows."""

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
"""This is the `batch_index` of an event outside any batch, such as at an epoch's end."""


@dataclass(frozen=True)
class Frame:
    """A `Frame` is one call in a Python stack.

    Attributes:
        file: The path of the source file.
        line: The number of the line that was running, from 1.
        function: The name of the function.
    """

    file: str
    line: int
    function: str


@dataclass(frozen=True)
class LibraryLine(Frame):
    """A `LibraryLine` is the line inside a library or a framework at which an operation lies.

    Attributes:
        source: The text of the line.
        package: The name under which the library is imported.
        version: The library's version, or "" if it is not known.
    """

    source: str = ""
    package: str = ""
    version: str = ""

    @property
    def release(self) -> str:
        """Return the package with its version, as in "timm 1.0.9"."""
        return f"{self.package} {self.version}".strip()


@dataclass(frozen=True)
class Site:
    """A `Site` is a place in the code that a finding points to.

    It is the innermost frame of the user's own code, if the stack has one.

    Attributes:
        role: The part that this place plays in the finding, such as "late" or "overtook".
        file: The path of the source file.
        line: The number of the line, or 0 if no Python line is known.
        function: The name of the function.
        stack: The whole stack, with the innermost call first.
        source: The text of the line. It is kept here because a notebook cell has no file.
        operation: The operator or the autograd node, where it is known.
        lane: Where the operation ran: "host", "default stream", "side stream 1" and so on.
        layer: The path of the module that was running, where it is known.
        library: The operation's own line, if that is in neither the user's code nor torch's layers.
    """

    role: str
    file: str
    line: int
    function: str
    stack: tuple[Frame, ...] = ()
    source: str = ""
    operation: str = ""
    lane: str = ""
    layer: str = ""
    library: LibraryLine | None = None

    @property
    def innermost_line(self) -> tuple[str, int]:
        """Return the file and the line of the operation itself, which may be in a library."""
        place = self.library or self
        return place.file, place.line


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A `Finding` describes one bug, or one piece of advice. It holds plain values only.

    Attributes:
        format: The version of this record's layout in stored files.
        kind: What was found, such as "stream-race", "device-assert" or "host-sync".
        rank: The rank on which it was found.
        loop: The loop that was running: "train", "validate", "test" or "predict".
        step: The framework's own number of the step.
        batch_index: The index of the batch in its epoch, or -1 between batches.
        message: What is wrong, in a sentence or two.
        fix: What to change.
        sites: The places in the code that are involved.
        evidence: The facts behind the finding. Its keys depend on the kind.
    """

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
        """Return whether this is only advice, which never stops a run, raises or alerts."""
        return self.kind in ADVICE_KINDS

    @property
    def is_host_sync(self) -> bool:
        """Return whether this is a host sync. Those are shown together, as one table."""
        return self.kind == "host-sync"


def is_lenient(finding: Finding) -> bool:
    """Return whether a finding lets a run go on, whatever `on_finding` says.

    Such a finding fails `syncguard report` only when `--fail-on` names its kind.
    """
    is_silent_mismatch = finding.evidence.get("silent") is True
    return finding.is_advice or finding.kind == "non-finite" or is_silent_mismatch


class SyncGuardError(RuntimeError):
    """A guard raises this for a bug under `on_finding="raise"`, or if it cannot undo a replay.

    It is also raised under `on_finding="stop"`, in a loop that cannot be asked to stop.

    Args:
        message: The findings as the console shows them, or what could not be restored.
        findings: The bugs that were found. They are kept in the attribute `findings`.
    """

    __module__ = "syncguard"

    def __init__(self, message: str, findings: tuple[Finding, ...] = ()) -> None:
        super().__init__(message)
        self.findings = findings
