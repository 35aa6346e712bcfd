"""Defines `Touch`, one memory access in a recording, and `Suspect`, an unordered pair of them."""

from __future__ import annotations

from typing import NamedTuple

from syncguard.cuda.kernel_arguments import Access
from syncguard.detectors.recordings.clocks import StreamLane


class Touch(NamedTuple):
    """A `Touch` is one access by one launch, with the launch's place in its stream."""

    index: int  # type: ignore[assignment]
    """This is the index of the launch's entry in the recording."""
    lane: StreamLane
    tick: int
    """This is the launch's number among the launches of its lane, counting from 1."""
    access: Access


class Suspect(NamedTuple):
    """A `Suspect` is a pair of accesses that nothing orders.

    `late` and `early` index their entries. The late one comes first in the program, and the early
    one may overtake it.
    """

    kind: str
    late: int
    early: int
    address: int
    is_proven: bool
    """One of the two accesses writes, and some byte is known to be touched by both."""
    is_reuse: bool = False
    """The two accesses are to different tensors, to which the allocator gave the same memory."""
