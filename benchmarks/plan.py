"""Say what one run of the benchmark measures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.jobs import Job


@dataclass(frozen=True)
class Plan:
    """A `Plan` holds the choices of the command line that every section gets."""

    device: str
    jobs: Sequence[type[Job]]
    most_rounds: int
    """A comparison by turns ends after so many rounds, even if it has time left."""
