"""When to check one loop: every n-th step, or early and then as the budget allows."""

from __future__ import annotations

import math
import statistics
from collections import deque

_EARLY_STEPS = (2, 5, 10)  # the first step compiles, tunes and builds lazy state undisturbed
_MAX_RETRIES = 16
_RECENT_STEPS, _SETTLING_STEPS = 9, 32
_LONGEST_PAUSE = 1000
_OVERDRAFT_S = 5.0


class Schedule:
    """Counts steps and seconds that it is told of. It reads no clock."""

    def __init__(self, every_n_steps: int | None, budget: float) -> None:
        self._every, self.budget = every_n_steps, budget
        self.restart()

    def restart(self) -> None:
        self.steps, self.step_seconds = 0, 0.0
        self._next = self._every or _EARLY_STEPS[0]
        self._early = len(_EARLY_STEPS)
        self._retries = 0
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._own_seconds = 0.0
        """What the loop would have taken without the guard."""
        self._spent = self._last_check = 0.0

    def count(self, seconds: float | None) -> None:
        """A step has arrived. The time is of the one before, without the guard's own work."""
        self.steps += 1
        if seconds is not None:
            self._own_seconds += seconds
            self._recent.append(seconds)
            if self.steps < _SETTLING_STEPS or not self.steps % _RECENT_STEPS:
                self.step_seconds = statistics.median_low(self._recent)

    @property
    def is_due(self) -> bool:
        return self.steps >= self._next

    def steps_to_wait(self) -> int:
        """How long a check that is due should wait so that it too stays within the budget.

        Never more than the steps so far, because early estimates of a step's time are poor.
        """
        if self._every or self._early:
            return 0
        debt = (self._spent + self._last_check) / self.budget - self._own_seconds
        if debt <= 0:
            return 0
        return min(self.steps, math.ceil(debt / max(self.step_seconds, 1e-6)))

    def postpone(self, steps: int) -> None:
        self._next = self.steps + steps

    def rest(self) -> None:
        """Pass over a check that was due and did not start. Without a fixed schedule, the pauses
        between such checks double."""
        every = self._every
        self.postpone(every - self.steps % every if every else min(self.steps, _LONGEST_PAUSE))

    def checked(self, seconds: float, retry: bool = False) -> None:
        """`retry`: the check was skipped for a reason that may be gone by the next step."""
        self._spent += seconds
        self._retries = self._retries + 1 if retry else 0
        if self._every:
            self._next = (self.steps // self._every + 1) * self._every
        elif 0 < self._retries <= _MAX_RETRIES:
            self._next = self.steps + 1
        else:
            # A check that diagnosed is no guide to what the next will cost.
            self._last_check = min(seconds, 2 * self._last_check or seconds)
            self._early = max(0, self._early - 1)
            planned = _EARLY_STEPS[-self._early] if self._early else 0
            self._next = max(planned, self.steps + 1)

    def charge(self, seconds: float) -> None:
        self._spent += seconds

    @property
    def may_add_check(self) -> bool:
        """Whether a check out of turn is welcome: the budget decides, and is not far overdrawn."""
        return not self._every and self._spent <= self.budget * self._own_seconds + _OVERDRAFT_S

    def steps_to_rest(self) -> int:
        """How long to wait if a recording has cleared the check that is due. 0: none may."""
        return 0 if self._every or self._early else min(self.steps, _LONGEST_PAUSE)
