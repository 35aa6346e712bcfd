"""Builds the finding for a race, whether a replay confirmed it or a recording proved it.

Each of the two describes the sides of its race, and adds its own evidence. The roles of the sites,
the names of the streams, the message and the fix are decided here.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from syncguard.base import stacks, torch_private
from syncguard.base.stacks import Stack, location
from syncguard.detectors.races.blame import Blame
from syncguard.findings import Finding, Site

HOST, DEFAULT_STREAM, HIDDEN_STREAM = "host", "default stream", "stream inside the operator"

_ROLES = {
    "stream-race": ("late", "overtook"),
    "early-host-read": ("copied", "read"),
    "early-host-write": ("uploaded", "written"),
}
_MESSAGES = {
    "stream-race": "One stream uses memory that another stream may still be working on.",
    "early-host-read": "The CPU reads a tensor before its non-blocking copy is known to be done.",
    "early-host-write": "The CPU overwrites pinned memory whose upload may still be queued.",
}
_REUSED = "Memory is freed and handed out again while another stream may still be using it."


def lane_of(number: int | None) -> str:
    """Return a site's `lane` for a stream.

    The number is 0 for the default stream, counts from 1 for side streams in the order of their
    first use, and is None for a stream that an operator hides.
    """
    if number is None:
        return HIDDEN_STREAM
    return f"side stream {number}" if number else DEFAULT_STREAM


@dataclass(frozen=True)
class RaceSide:
    """A `RaceSide` is one of the two accesses of a race: a launch, or host code."""

    stack: Stack = ()
    lane: str = HOST
    stream: Hashable = None
    """This key is equal for two sides that run on the same stream."""
    variable: str = ""
    """This is the expression by which the program names the stream, or "" if it is not known."""
    operation: str = ""
    layer: str = ""

    def site(self, role: str) -> Site:
        return stacks.site_of(role, self.stack, self.operation, self.lane, self.layer)

    @property
    def stream_name(self) -> str:
        """Return the Python expression that refers to this stream in a suggested fix."""
        if self.lane == DEFAULT_STREAM:
            return "torch.cuda.default_stream()"
        return self.variable or self.lane.replace(" ", "_")


@dataclass(frozen=True)
class LocatedRace:
    """A `LocatedRace` holds a race's kind, its two accesses, and the facts that select its fix."""

    kind: str
    late: RaceSide
    """This is the access that comes first in the program, and may run too late."""
    early: RaceSide
    """This is the access that comes second in the program, and may overtake the first."""
    reuses_memory: bool = False
    """The two sides use different tensors, to which the allocator gave the same memory."""
    is_fixed_by_wait: bool = False
    """A wait between the streams is known to fix the reuse of memory, as `record_stream` does."""
    is_graph: bool = False
    """The late side is a CUDA graph, which has no `non_blocking=True` to drop."""
    follows_event: bool = False
    """An event is recorded just before the late side, so waiting for it misses that side's work."""

    @property
    def sites(self) -> tuple[Site, Site]:
        late_role, early_role = _ROLES[self.kind]
        return self.late.site(late_role), self.early.site(early_role)

    @property
    def blame(self) -> Blame:
        return Blame.of(self.kind, self.sites)

    def finding(self, evidence: Mapping[str, Any]) -> Finding:
        """Return the finding, with the given evidence and the library at fault, if there is one."""
        blame = self.blame
        return Finding(
            kind=self.kind,
            message=_REUSED if self.reuses_memory else _MESSAGES[self.kind],
            fix=blame.preface + self._fix(*blame.sites),
            sites=self.sites,
            evidence={**evidence, **blame.evidence},
        )

    def _fix(self, late: Site, early: Site) -> str:
        if self.kind != "stream-race":
            return self._host_fix(late, early)
        first, second = location(late), location(early)
        if any(frame.file.endswith(torch_private.COLLECTIVES_FILE) for frame in late.stack):
            return f"Call wait() on the work that {first} returns, before {second}."
        awaited = self.late.stream_name
        wait = f"{first} and {second}:\n{self.early.stream_name}.wait_stream({awaited})"
        if self.reuses_memory:
            return (
                f"Before freeing a tensor that {first} uses, tell the allocator about that stream:"
                f"\ntensor.record_stream({awaited})"
            ) + (f"\nOr, between {wait}" if self.is_fixed_by_wait else "")
        if self.early.stream == self.late.stream or self.early.lane == HIDDEN_STREAM:
            return (
                f"The operator at {second} works on a stream of its own, which must first\n"
                "wait_stream for the current one. If it is not yours, call\n"
                "torch.cuda.current_stream().synchronize() just before it."
            )
        if self.late.lane == HIDDEN_STREAM:
            return f"The operator at {first} must make the current stream wait_stream for its own."
        if self.follows_event:
            return (
                f"Between {wait}\nAn event is recorded just before {first}. "
                "If that is the one waited for, record it after that line."
            )
        return f"Between {wait}"

    def _host_fix(self, copy: Site, access: Site) -> str:
        first, second = location(copy), location(access) if access.line else "writing there again"
        drop = "" if self.is_graph else f"Drop non_blocking=True at {first}.\n"
        if self.kind == "early-host-write":
            return (
                f"{drop}To keep the overlap, use a new pinned tensor, or "
                f"record an event after that upload\nand call event.synchronize() before {second}."
            )
        return (
            f"{drop}To keep the overlap, record an event after {first}\nand call "
            f"event.synchronize() before {second}."
        )
