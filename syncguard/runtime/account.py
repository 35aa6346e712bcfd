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
"""This maps an activity to the share of the budget that it is thinned to fit. Recordings get the
most, since a race is proven only in an iteration that was recorded. Activities that are not listed
cannot be thinned, so their time comes out of the unspent part of these shares."""

_FILLED_BY_CHECKS = 0.8
"""Checks may exceed their own share while all activities together use less than this share of the
budget. The rest is a margin for costs that no timer sees, such as the caches that a check leaves
cold."""


class Account:
    """An account holds the seconds that one loop has run, and those spent on each activity."""

    def __init__(self, budget: float) -> None:
        self._budget = budget
        self.restart()

    def restart(self) -> None:
        self.job_seconds = 0.0
        """This is the time, in seconds, that the loop would have taken so far without the guard."""
        self.spent: dict[Activity, float] = defaultdict(float)

    def rate(self, activity: Activity) -> float:
        """Return how many seconds an activity may take for each second of the job."""
        return self._budget * _SHARES[activity]

    def balance(self, activity: Activity) -> float:
        """Return how many seconds of budget an activity has left, negative if it has overspent."""
        return self.rate(activity) * self.job_seconds - self.spent[activity]

    def wait_for_check(self, seconds: float) -> float:
        """Return how many more seconds the job must run until the budget allows a check.

        `seconds` is the time that the check is expected to take.
        """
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
        """Return the time, in seconds, on a clock that leaves out the guard's finished work."""
        return perf_counter() - self._timed_as_work

    def start(self) -> float:
        """Begin a timing, and return the start time to pass to `stop`."""
        return perf_counter() - self._timed

    def stop(self, started: float, activity: Activity | None) -> None:
        """End a timing, and charge its seconds to an activity. None means the job's own time."""
        seconds = perf_counter() - self._timed - started
        self._timed += seconds
        if activity is not None:
            self._timed_as_work += seconds
            self.account.spent[activity] += seconds
            self._unreported[activity] += seconds

    @contextmanager
    def timing(self, activity: Activity | None) -> Iterator[None]:
        """Time a block of code, and charge it to an activity.

        `start` and `stop` are quicker, for code that runs in every step.
        """
        started = self.start()
        try:
            yield
        finally:
            self.stop(started, activity)

    def charge(self, activity: Activity, seconds: float) -> None:
        """Add seconds to an activity's cost. Work inside a real step reports its time this way."""
        self.account.spent[activity] += seconds
        self._unreported[activity] += seconds

    def take_costs(self) -> dict[Activity, float]:
        """Return the seconds charged to each activity since the last call, and reset them."""
        costs, self._unreported = self._unreported, defaultdict(float)
        return costs
