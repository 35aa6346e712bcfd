"""Chooses how a check intercepts the step's CUDA work."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.base.patching import patched
from syncguard.base.process import is_replaying, own_work, replaying
from syncguard.cuda import cupti, driver
from syncguard.cuda.dispatch import OperatorInterceptor
from syncguard.replay.injector import Conductor, Interceptor
from syncguard.replay.plan import Plan

_callbacks_work: bool | None = None


def open_interceptor() -> Interceptor:
    global _callbacks_work
    interceptor = None if _callbacks_work is False else cupti.subscribe()
    if interceptor is None:
        return OperatorInterceptor()
    if _callbacks_work is None:
        _callbacks_work = _passes_self_test(interceptor)
    if _callbacks_work:
        return interceptor
    interceptor.close()
    return OperatorInterceptor()


def _passes_self_test(interceptor: Interceptor) -> bool:
    """NVIDIA does not promise that CUDA calls work inside a callback, so try the ones we need."""
    scratch = torch.zeros(1, device="cuda").fill_(1)
    conductor = Conductor(interceptor, Plan(delays={0: 1e-3}, end=1))
    try:
        with replaying(), conductor.conducting():
            scratch.fill_(2)
    except driver.DriverError:
        return False
    return len(conductor.trace.launches) == 1 and torch.cuda.current_stream().query()


@contextmanager
def polls_succeeding(conductor: Conductor) -> Iterator[None]:
    """Make `query()` wait and say yes. A step that polls is correct whatever the answer is,
    but its values would depend on the delays."""

    def waiting(poll: Callable[[Any], bool]) -> Any:
        @torch_private.never_compiled
        @own_work
        def answer(pollable: Any) -> bool:
            if is_replaying():
                with conductor.polling():
                    conductor.wait_until(lambda: poll(pollable))
            return bool(poll(pollable))

        return answer

    polls: list[tuple[Any, str]] = [(torch.cuda.Event, "query"), (torch.cuda.Stream, "query")]
    if torch.distributed.is_available():
        polls.append((torch.distributed.Work, "is_completed"))
    with ExitStack() as stack:
        for kind, name in polls:
            stack.enter_context(patched(kind, name, waiting(getattr(kind, name))))
        yield
