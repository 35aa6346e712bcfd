"""The records that the analysis of a recording works with."""

from __future__ import annotations

from typing import NamedTuple

from syncguard.cuda.kernel_arguments import Access
from syncguard.detectors.watching.clocks import Lane


class Touch(NamedTuple):
    """One access by one launch."""

    index: int  # type: ignore[assignment]
    """The index of the launch's entry."""
    lane: Lane
    tick: int
    access: Access


class Suspect(NamedTuple):
    """Two accesses that nothing orders. `late` and `early` are their entries, in program order."""

    kind: str
    late: int
    early: int
    address: int
    is_proven: bool
    is_reuse: bool = False
