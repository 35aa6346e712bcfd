"""Decides which iterations to record: all if the budget allows, and otherwise stretches of them."""

from __future__ import annotations

from syncguard.runtime.account import Account, Activity

WINDOW = 8
"""This many iterations are analysed together, which limits how long a ring of reused buffers can be
for its races to show.
"""
OPENING = 32
"""This many of a loop's first iterations are always recorded."""

_LENGTH = 12  # a stretch must be longer than a window, or no window in it would be full
_CALL_S, _HOST_OPERATOR_S = 4e-6, 15e-6
"""A recorded CUDA call, and a CPU operator that goes through Python, each add about this many
seconds. Most of that passes in CUPTI and in the dispatcher, where the guard can start no timer.
"""
_ANALYSIS_CREDIT_S = 3.0


class Stretches:
    """This object decides from the time budget whether to record a loop's next iteration.

    Recording slows only the host. While the host waits for the GPU anyway, that costs nothing.
    """

    def __init__(self, account: Account) -> None:
        self.records = True
        self.iterations = 0
        self._account, self._length = account, 0
        self._slack = self._cost = 0.0
        self._analysis_balance = _ANALYSIS_CREDIT_S

    def recorded(self, calls: int, exposed: int, host_operators: int, waited_s: float) -> float:
        """Return how many seconds recording has added to an iteration.

        Time that the host would have spent waiting for the GPU is deducted, except for the
        `exposed` calls, which had too little waiting around them to hide their cost.
        """
        cost = calls * _CALL_S + host_operators * _HOST_OPERATOR_S
        self._slack = min(self._slack + waited_s, WINDOW * cost)
        hidden = min(cost - min(exposed, calls) * _CALL_S, self._slack)
        self._slack -= hidden
        self._cost = cost - hidden
        return self._cost

    def analysed(self, seconds: float) -> None:
        """Charge an analysis's time to the budget, except in the loop's first `OPENING` iterations.

        Those are exempt because every pattern of CUDA calls is new in them.
        """
        if self.iterations >= OPENING:
            self._analysis_balance -= seconds

    def count(self, step_seconds: float) -> None:
        """Count a finished iteration, recorded or not, and decide whether to record the next."""
        self.iterations += 1
        self._length += 1
        account = self._account
        for_analyses = account.rate(Activity.CHECKS) * step_seconds
        self._analysis_balance = min(self._analysis_balance + for_analyses, _ANALYSIS_CREDIT_S)
        if self.iterations < OPENING or (self.records and self._length < _LENGTH):
            return
        is_paid = account.balance(Activity.RECORDINGS) >= (not self.records) * _LENGTH * self._cost
        pays_its_way = self._cost <= account.rate(Activity.RECORDINGS) * step_seconds
        records = self._analysis_balance > 0 and (is_paid or pays_its_way)
        if records != self.records:
            self.records, self._length = records, 0
