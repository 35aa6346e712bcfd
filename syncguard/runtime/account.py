"""Measures the time that the guard takes, and divides `budget` among the kinds of its work."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter


class Activity(str, enum.Enum):
    """An activity is a kind of work that costs the job time. Its value is its name in a summary."""

    CHECKS = "checks"
    RECORDINGS = "recordings"
    BREADCRUMBS = "breadcrumbs"
    MARKERS = "progress markers"
    JOURNAL = "the journal"
    NON_FINITE = "looking for NaNs"
    WEIGHTS = "copies of the weights"
    REPLICAS = "comparing replicas"
    BOOKKEEPING = "bookkeeping"

    __hash__ = str.__hash__  # an enum's own is written in Python, and every step needs many


_SHARES = {
    Activity.RECORDINGS: 0.3,
    Activity.MARKERS: 0.2,
    Activity.BREADCRUMBS: 0.1,
    Activity.CHECKS: 0.1,
    Activity.JOURNAL: 0.1,
    Activity.NON_FINITE: 0.1,
    Activity.WEIGHTS: 0.1,
}
"""Each activity is thinned to fit this share of the budget. Recordings get the most, since a race
is proven only in an iteration that was recorded. The other activities cannot be thinned, so their
time comes out of what these leave unspent."""

_FILLED_BY_CHECKS = 0.8
"""Checks also take what is unspent, up to this share of the budget. The rest is a margin for what
no timer sees, such as the caches that a check leaves cold."""


class Account:
    """An account holds how long one loop has run, and what each activity has cost it."""

    def __init__(self, budget: float) -> None:
        self._budget = budget
        self.restart()

    def restart(self) -> None:
        self.job_seconds = 0.0
        """The loop would have taken this long without the guard."""
        self.spent: dict[Activity, float] = defaultdict(float)

    def rate(self, activity: Activity) -> float:
        """Return how many seconds an activity may take for each second of the job."""
        return self._budget * _SHARES[activity]

    def balance(self, activity: Activity) -> float:
        """Return how many seconds an activity has left. It is negative if that has overspent."""
        return self.rate(activity) * self.job_seconds - self.spent[activity]

    def wait_for_check(self, seconds: float) -> float:
        """Return how much longer the job must run before a check of this length is paid for."""
        from_share = (self.spent[Activity.CHECKS] + seconds) / self.rate(Activity.CHECKS)
        from_unspent = (sum(self.spent.values()) + seconds) / (_FILLED_BY_CHECKS * self._budget)
        return max(0.0, min(from_share, from_unspent) - self.job_seconds)


class Meter:
    """A meter times one guard's work, and charges it to the account of the loop that is running.

    Timings may be nested. Each then counts only the time that no inner one has counted.
    """

    def __init__(self, account: Account) -> None:
        self.account = account
        self._unreported: dict[Activity, float] = defaultdict(float)
        self._timed = self._timed_as_work = 0.0

    def job_clock(self) -> float:
        """Return the time on a clock that leaves out all of the guard's finished work."""
        return perf_counter() - self._timed_as_work

    def start(self) -> float:
        """Begin a timing, and return what `stop` needs to end it."""
        return perf_counter() - self._timed

    def stop(self, started: float, activity: Activity | None) -> None:
        """End a timing. With no activity, the time was the job's own and costs nothing."""
        seconds = perf_counter() - self._timed - started
        self._timed += seconds
        if activity is not None:
            self._timed_as_work += seconds
            self.account.spent[activity] += seconds
            self._unreported[activity] += seconds

    @contextmanager
    def timing(self, activity: Activity | None) -> Iterator[None]:
        """Time a block of code. `start` and `stop` are quicker, for what runs in every step."""
        started = self.start()
        try:
            yield
        finally:
            self.stop(started, activity)

    def charge(self, activity: Activity, seconds: float) -> None:
        """Add a cost. Work that is done inside a real step reports its time in this way."""
        self.account.spent[activity] += seconds
        self._unreported[activity] += seconds

    def take_costs(self) -> dict[Activity, float]:
        """Return what has been charged since the last call."""
        costs, self._unreported = self._unreported, defaultdict(float)
        return costs
