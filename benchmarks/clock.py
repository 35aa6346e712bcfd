"""Stop the guard's clock while its process waits for the other processes to train.

The guard's budget is a share of the time that it sees pass. If it saw the turns of the other two
processes, it would allow itself three times as much.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
import time
from collections.abc import Iterator

_real_clock = time.perf_counter
_lag = {"seconds": 0.0}


@functools.cache
def _replace_perf_counter() -> None:
    """Make `perf_counter` skip the time spent in `stopped`, also where the guard imported it.

    The new clock is made of built-ins, since a replay would trace a Python function as user code.
    """
    readings, lags = iter(_real_clock, None), map(_lag.get, itertools.repeat("seconds"))
    lagging_clock = map(operator.sub, readings, lags).__next__
    guards_modules = [module for name, module in sys.modules.items() if "syncguard" in name]
    for module in (time, *guards_modules):
        if vars(module).get("perf_counter") is _real_clock:
            module.perf_counter = lagging_clock


@contextlib.contextmanager
def stopped() -> Iterator[None]:
    """Leave the time of this block out of all later readings of `time.perf_counter`."""
    started = _real_clock()
    _replace_perf_counter()
    yield
    _lag["seconds"] += _real_clock() - started
