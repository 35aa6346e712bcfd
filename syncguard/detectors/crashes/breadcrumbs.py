"""Records breadcrumbs: the minimum and maximum of arguments that could trip a device-side assert.

The GPU writes them just before the operator runs.
"""

from __future__ import annotations

import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch

from syncguard.base import stacks, torch_private
from syncguard.cuda.bounds import RULES, Arguments, Limit
from syncguard.cuda.kernel_overrides import Kernel, Overrides
from syncguard.cuda.native import set_own_work
from syncguard.detectors.crashes.shared_memory import MappedRing

_CALL_S = 12e-6
"""An overridden operator takes about this many seconds to reach Python. The time is estimated,
since no timer can start before Python is reached.
"""
_FEWEST_CRUMBS, _FEWEST_CALLS = 4, 16
"""A step is allowed this many breadcrumbs and overridden calls whatever they cost, which is enough
for a model's embeddings and its loss.
"""
_LOSSES = ("nll_loss", "binary_cross_entropy")
_REVIEWS_BEFORE_GIVING_UP = 3
"""Breadcrumbs are turned off after this many reviews in a row find them over budget. They stay off
for good, so one review, which may follow a pause, is not enough.
"""
_UNMASKED_STEP_S = 4e-3
"""Ignored labels are masked out of a breadcrumb only in steps longer than this many seconds. Such a
label can hide a bad one, but masking takes two kernels, too many for a shorter step.
"""


class Breadcrumbs:
    """`Breadcrumbs` records the range of checked arguments, such as indices, in real steps.

    It limits how many calls it records, to stay within the budget.
    """

    def __init__(self, mapped: MappedRing, device: torch.device, layer: Callable[[], str]) -> None:
        self._mapped, self._device, self._running_layer = mapped, device, layer
        self._sites: dict[Hashable, int | None] = {}
        self._calls: Counter[str] = Counter()
        self._serial = self._costly_reviews = 0
        self._each_step: float = _FEWEST_CRUMBS
        self._left = self._spent = 0.0
        self._crumb_s = math.inf
        """This is the shortest time, in seconds, that writing one breadcrumb has taken. Longer
        times included loading kernels, or waiting.
        """
        self.thinned = self._masks_exempt = False
        self._dropped: set[str] = set()
        operators = [name for name, rule in RULES.items() if rule.leaves_crumbs]
        self._overrides = Overrides(self._handle, operators, in_real_steps=True)

    @property
    def left_out(self) -> str:
        """Return which operators leave no breadcrumbs and why, or "" if all do."""
        if obstacle := self._overrides.obstacle:
            return f"breadcrumbs, since {obstacle}"
        names = ", ".join(sorted(self._dropped))
        return names and f"breadcrumbs for {names}, which cost too much of a step"

    def fit(self, step_seconds: float, allowance: float) -> None:
        """Choose how many breadcrumbs a step gets, given the seconds that they may take."""
        self._each_step = max(_FEWEST_CRUMBS, allowance // self._crumb_s)
        self._masks_exempt = step_seconds > _UNMASKED_STEP_S

    def review(self, steps: int, allowance: float, may_end: bool) -> float:
        """Stop intercepting costly operators, and return the seconds spent since the last review.

        With `may_end`, all operators are dropped if they keep costing more than the allowance.
        """
        self._calls.update(self._overrides.take_other_backends_calls())
        spent, self._spent = self._spent + self._calls.total() * _CALL_S, 0.0
        is_costly = may_end and spent > allowance * steps
        self._costly_reviews = self._costly_reviews + 1 if is_costly else 0
        ends = self._costly_reviews >= _REVIEWS_BEFORE_GIVING_UP
        self._drop_the_busiest(0 if ends else max(_FEWEST_CALLS, allowance / _CALL_S) * steps)
        return spent

    def _drop_the_busiest(self, most_calls: float) -> None:
        while self._calls.total() > most_calls:
            operator = self._calls.most_common(1)[0][0]
            del self._calls[operator]
            self._overrides.drop(operator)
            self._dropped.add(RULES[operator].name)
        self._calls.clear()

    def close(self) -> None:
        self._overrides.close()

    def _handle(self, operator: str, args: Arguments, kernel: Kernel) -> Any:
        """Run an intercepted operator, first leaving a breadcrumb if the step has any to spare.

        A step's earliest calls get them, since bad data shows where it first enters the model.
        Labels enter last, so one more is kept for a loss.
        """
        self._calls[operator] += 1
        if (serial := self._mapped.ring.started) != self._serial:
            self._serial, self._left = serial, self._each_step
        if not torch_private.in_backward() and not torch.cuda.is_current_stream_capturing():
            spare = RULES[operator].name in _LOSSES
            if self._left + spare > 0 and not torch_private.is_profiling():
                self._left -= 1
                self._leave_crumbs(operator, args)
            else:
                self.thinned = True
        return kernel(*args)

    def _leave_crumbs(self, operator: str, args: Arguments) -> None:
        was_own, started = set_own_work(True), time.perf_counter()
        try:
            for limit in RULES[operator].limits(args):
                if limit.values.device == self._device and limit.values.numel():
                    self._leave(operator, limit)
                    self._crumb_s = min(self._crumb_s, time.perf_counter() - started)
        except (IndexError, RuntimeError, TypeError):
            pass  # the operator itself has the better error for bad arguments, or for a dead GPU
        finally:
            self._spent += time.perf_counter() - started
            set_own_work(was_own)

    def _leave(self, operator: str, limit: Limit) -> None:
        values = limit.checked() if self._masks_exempt else limit.values
        layer = self._running_layer()
        key = (operator, limit.noun, values.dtype, layer, stacks.fingerprint(sys._getframe(3)))
        if key not in self._sites:
            self._sites[key] = self._mapped.ring.add_site(_describe(operator, limit, layer))
        if (site := self._sites[key]) is not None:
            slot = self._mapped.ring.add_crumb(self._serial, site, limit.low, limit.high)
            cells = self._mapped.cells(values.dtype)[slot]
            torch.aminmax(values.detach() if values.requires_grad else values, out=cells)


def _describe(operator: str, limit: Limit, layer: str) -> dict[str, Any]:
    stack = stacks.capture()
    return {
        "operator": RULES[operator].name,
        "noun": limit.noun,
        "layer": layer,
        "exempt": limit.exempt,
        "dtype": str(limit.values.dtype).removeprefix("torch."),
        "stack": stacks.to_rows(stack),
        "source": stacks.site_of("", stack).source,
    }
