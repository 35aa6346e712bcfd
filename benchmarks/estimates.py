"""Estimate how much longer one run takes than another, from turns that alternate."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Estimate(NamedTuple):
    """An `Estimate` is a mean with its standard error."""

    mean: float
    error: float


def mean_of(values: Sequence[float]) -> Estimate:
    """Return the mean of two or more values, and its standard error."""
    return Estimate(statistics.fmean(values), statistics.stdev(values) / math.sqrt(len(values)))


def added_share(turns: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """Return the time that `turns` add to `baseline` in all, as a share of the baseline's.

    It is a ratio of totals, so a rare slow turn counts in full, as it does for a user. The error
    comes from the differences within each round, which the machine's drift hardly reaches.
    """
    added = mean_of([ours - theirs for ours, theirs in zip(turns, baseline, strict=True)])
    usual = statistics.fmean(baseline)
    return Estimate(added.mean / usual, added.error / usual)


def midpoints(before: Sequence[float], after: Sequence[float]) -> list[float]:
    """Return the mean of each pair of times, which cancels a steady drift of the machine."""
    return [(first + second) / 2 for first, second in zip(before, after, strict=True)]
