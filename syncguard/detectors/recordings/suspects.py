"""Finds the pairs of accesses in a recording that nothing orders, and says which are proven."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from syncguard.cuda.recording import Recording
from syncguard.detectors.recordings import gradients
from syncguard.detectors.recordings.alignment import aligned
from syncguard.detectors.recordings.ordering import Ordering
from syncguard.detectors.recordings.signals import Signals
from syncguard.detectors.recordings.touches import Suspect

_MOST_STRAYS = 0.005
"""A history is trusted if at most this share of the writes seem to go to freed memory.

It is not zero, since the two clocks never agree exactly, and a write close to an allocation or a
free can fall on the wrong side. A higher share would let a history that is out of step prove races.
"""


class Suspects(NamedTuple):
    """`Suspects` are all the unordered pairs that one recording shows."""

    pairs: list[Suspect]
    fits_history: bool
    """The allocator's history agrees with the launches. If not, no stream race is proven."""

    @property
    def needs_layouts(self) -> bool:
        """Return whether some race's proof may depend on the layout of a kernel's arguments."""
        return any(
            pair.is_proven and pair.kind in ("stream-race", gradients.KIND) for pair in self.pairs
        )


def find_suspects(recording: Recording, reads_kernels: bool = True) -> Suspects:
    """Return the suspects of a recording.

    `reads_kernels` may be False where all work is on one stream, to save most of the time.
    """
    ordering = Ordering(recording, reads_kernels)
    if ordering.strays and recording.memory is not None:
        corrected = replace(recording, memory=aligned(recording.memory, ordering.writes))
        if (again := Ordering(corrected, reads_kernels)).strays < ordering.strays:
            recording, ordering = corrected, again
    fits_history = ordering.strays <= _MOST_STRAYS * len(ordering.writes)
    signals = Signals(recording)

    def holds(suspect: Suspect) -> bool:
        """Return whether a suspect is still proven after two more tests of a race between streams.

        The allocator's history must agree with the launches, and no flag in GPU memory may order
        the two accesses.
        """
        if not suspect.is_proven or suspect.kind != "stream-race":
            return suspect.is_proven
        return fits_history and not signals.may_order(suspect.late, suspect.early, suspect.address)

    pairs = [suspect._replace(is_proven=holds(suspect)) for suspect in ordering.suspects]
    if ordering.clocks.has_guessed:
        known = {(pair.late, pair.early) for pair in pairs}
        strict = Ordering(recording, reads_kernels, is_generous=False).suspects
        pairs += [
            pair._replace(is_proven=False)
            for pair in strict
            if (pair.late, pair.early) not in known
        ]
    return Suspects(pairs + gradients.overwritten_gradients(recording), fits_history)
