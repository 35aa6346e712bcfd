"""Which iterations to record: all where that fits the budget, and otherwise stretches of them."""

from __future__ import annotations

WINDOW = 8
"""How many iterations are analysed together, and so how deep a ring of buffers is seen into."""
OPENING = 32
"""So many of a loop's first iterations are always recorded."""

_LENGTH = 12
_SHARE = 0.4  # of the budget
_CALL_S, _HOST_OPERATOR_S = 4e-6, 15e-6
_ANALYSIS_CREDIT_S = 3.0


class Stretches:
    """One loop's account. It reads no clock.

    Recording slows only the host. While the host waits for the GPU anyway, that costs nothing.
    """

    def __init__(self, budget: float) -> None:
        self.records = True
        self.iterations = 0
        self._share = _SHARE * budget
        self._length = 0
        self._balance = self._slack = self._cost = 0.0
        self._analysis_balance = _ANALYSIS_CREDIT_S

    def recorded(self, calls: int, exposed: int, host_operators: int, waited_s: float) -> float:
        """Returns what the iteration cost. `exposed`: the calls that no wait can make up for."""
        cost = calls * _CALL_S + host_operators * _HOST_OPERATOR_S
        self._slack = min(self._slack + waited_s, WINDOW * cost)
        hidden = min(cost - min(exposed, calls) * _CALL_S, self._slack)
        self._slack -= hidden
        self._cost = cost - hidden
        self._balance -= self._cost
        return self._cost

    def analysed(self, seconds: float) -> None:
        """Every pattern is new in a loop's opening, which says nothing of what follows."""
        if self.iterations >= OPENING:
            self._analysis_balance -= seconds

    def count(self, step_seconds: float) -> None:
        """An iteration has ended, recorded or not. Decides about the next."""
        self.iterations += 1
        self._length += 1
        earned = self._share * step_seconds
        self._balance += earned
        self._analysis_balance = min(self._analysis_balance + earned / 2, _ANALYSIS_CREDIT_S)
        if self.iterations < OPENING or (self.records and self._length < _LENGTH):
            return
        needed = 0.0 if self.records else _LENGTH * self._cost
        records = self._analysis_balance > 0 and (self._balance >= needed or self._cost <= earned)
        if records != self.records:
            self.records, self._length = records, 0
