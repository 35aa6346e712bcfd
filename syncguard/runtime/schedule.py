"""Decides when to check a loop: at every n-th step, or early and then as the budget allows."""

from __future__ import annotations

import math
import statistics
from collections import deque

from syncguard.runtime.account import Account

_EARLY_STEPS = (2, 5, 10)  # the first step compiles, tunes and builds lazy state undisturbed
_MAX_RETRIES = 16
_RECENT_STEPS, _SETTLING_STEPS = 9, 32
_LONGEST_PAUSE = 1000
_OVERDRAFT_S = 5.0
"""A check that a detector asks for may exceed the budget by this many seconds, so that a suspect in
a recording is confirmed soon."""


class Schedule:
    """A schedule decides which of a loop's steps are checked.

    It counts the steps and the seconds that it is told of, and reads no clock.
    """

    def __init__(self, every_n_steps: int | None, account: Account) -> None:
        self._every, self._account = every_n_steps, account
        self.restart()

    def restart(self) -> None:
        self.steps, self.step_seconds = 0, 0.0
        self._next = self._every or _EARLY_STEPS[0]
        self._early_checks_left = len(_EARLY_STEPS)
        self._retries = 0
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._check_seconds = 0.0
        self._account.restart()

    def count(self, seconds: float | None) -> None:
        """Count a new step. `seconds` is the previous step's time without the guard's own work."""
        self.steps += 1
        if seconds is not None:
            self._account.job_seconds += seconds
            self._recent.append(seconds)
            if self.steps < _SETTLING_STEPS or not self.steps % _RECENT_STEPS:
                self.step_seconds = statistics.median_low(self._recent)

    @property
    def is_due(self) -> bool:
        return self.steps >= self._next

    @property
    def _goes_by_budget(self) -> bool:
        return not (self._every or self._early_checks_left)

    def steps_to_wait(self) -> int:
        """Return how many steps a check that is due must wait to stay within the budget.

        The wait is never longer than the loop so far, because early estimates of a step are poor.
        """
        seconds = self._account.wait_for_check(self._check_seconds) * self._goes_by_budget
        return min(self.steps, math.ceil(seconds / max(self.step_seconds, 1e-6)))

    def steps_to_rest(self) -> int:
        """Return how many steps to pass over if a recording has made the due check needless."""
        return min(self.steps, _LONGEST_PAUSE) * self._goes_by_budget

    def postpone(self, steps: int) -> None:
        self._next = self.steps + steps

    def rest(self) -> None:
        """Skip a due check, and schedule the next. Without `every_n_steps`, such pauses double."""
        every = self._every
        self.postpone(every - self.steps % every if every else min(self.steps, _LONGEST_PAUSE))

    def checked(self, seconds: float, retry: bool = False) -> None:
        """Schedule the next check, after a check that took `seconds`.

        With `retry`, the check was skipped for a reason that may be gone by the next step.
        """
        self._retries = self._retries + 1 if retry else 0
        if self._every:
            self._next = (self.steps // self._every + 1) * self._every
        elif 0 < self._retries <= _MAX_RETRIES:
            self._next = self.steps + 1
        else:
            # A check that located a race is no guide to what the next will cost.
            self._check_seconds = min(seconds, 2 * self._check_seconds or seconds)
            left = self._early_checks_left = max(0, self._early_checks_left - 1)
            self._next = max(_EARLY_STEPS[-left] if left else 0, self.steps + 1)

    @property
    def may_add_check(self) -> bool:
        """Return whether a detector may ask for a check that the schedule has not planned."""
        return not self._every and not self._account.wait_for_check(-_OVERDRAFT_S)
