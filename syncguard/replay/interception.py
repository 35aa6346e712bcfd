"""Chooses how a check intercepts the step's CUDA work."""

from __future__ import annotations

from contextlib import suppress

import torch

from syncguard.base.process import replaying
from syncguard.cuda import cupti, driver
from syncguard.cuda.dispatch import OperatorInterceptor
from syncguard.cuda.events import Interceptor
from syncguard.cuda.recorder import recorder
from syncguard.replay.injector import DelayInjector
from syncguard.replay.plan import Plan
from syncguard.replay.recorder import TraceRecorder

_callbacks_work: bool | None = None


def open_interceptor() -> Interceptor:
    """Return an interceptor of launches if CUPTI is free and works, or else one of operators."""
    global _callbacks_work
    if _callbacks_work is False or (source := recorder.calls_for_replays()) is None:
        return OperatorInterceptor()
    interceptor = cupti.LaunchInterceptor(source)
    with suppress(driver.DriverError):  # without it, a delay is one sleep
        driver.load_idle_kernel()
    if _callbacks_work is None:
        _callbacks_work = _passes_self_test(interceptor)
    if _callbacks_work:
        return interceptor
    interceptor.close()
    return OperatorInterceptor()


def _passes_self_test(interceptor: Interceptor) -> bool:
    """Return whether a launch can be delayed and waited for from inside a callback.

    NVIDIA does not promise that CUDA calls work there.
    """
    scratch = torch.zeros(1, device="cuda").fill_(1)
    seen, plan = TraceRecorder(), Plan(delays={0: 5e-3}, end=1)
    try:
        with replaying(), DelayInjector(interceptor, seen, plan).injecting():
            scratch.fill_(2)
    except driver.DriverError:
        return False
    return len(seen.trace.launches) == 1 and torch.cuda.current_stream().query()
