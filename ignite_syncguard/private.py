"""Every use of Ignite's private API. `tests/base/test_private_api.py` fails when one moves."""

from __future__ import annotations

from collections import defaultdict
from contextlib import AbstractContextManager
from types import FrameType

import ignite.distributed
from ignite.engine import Engine

from syncguard.base.patching import patched
from syncguard.distributed.labels import labelling

STEP = "_process_function"
ON_ERROR = "_handle_exception"
"""Wrapped in place of handling EXCEPTION_RAISED, which would make the engine swallow errors."""


def handlers_muted(engine: Engine) -> AbstractContextManager[None]:
    return patched(engine, "_event_handlers", defaultdict(list))


def knows_event(engine: Engine, event: object) -> bool:
    return event in engine._allowed_events


def loader_iterator(engine: Engine) -> object:
    return engine._dataloader_iter


def put_first(engine: Engine, event: object) -> None:
    """The handler that was added last is to run before the others."""
    handlers = engine._event_handlers[event]
    handlers.insert(0, handlers.pop())


def handler_count(engine: Engine, *events: object) -> int:
    return sum(len(engine._event_handlers.get(event, ())) for event in events)


def labelling_metrics() -> AbstractContextManager[None]:
    """A metric's state is reduced below its `completed` handler, which has its name."""

    def name_in(frame: FrameType) -> str:
        return str(frame.f_locals.get("name", "")) if frame.f_code.co_name == "completed" else ""

    return labelling(ignite.distributed, "all_reduce", name_in)


def handlers_arguments(engine: Engine) -> list[object]:
    """A logger that is attached to the engine is among them."""
    return [a for each in engine._event_handlers.values() for _, args, _ in each for a in args]
