"""This module holds every use of the private API of Ignite.

`tests/base/test_private_api_of_frameworks.py` fails when one of these names moves.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import AbstractContextManager
from types import FrameType

import ignite.distributed
from ignite.engine import Engine

from syncguard.base.patching import patched
from syncguard.distributed.labels import labelling

STEP = "_process_function"
"""An engine keeps the user's step in this attribute."""
ON_ERROR = "_handle_exception"
"""An engine passes a run's errors to this method. The guard wraps it, since a handler of
EXCEPTION_RAISED would swallow the error."""


def handlers_muted(engine: Engine) -> AbstractContextManager[None]:
    """Keep the engine from calling any handler, until the block ends."""
    return patched(engine, "_event_handlers", defaultdict(list))


def knows_event(engine: Engine, event: object) -> bool:
    return event in engine._allowed_events


def loader_iterator(engine: Engine) -> object:
    return engine._dataloader_iter


def put_first(engine: Engine, event: object) -> None:
    """Make the handler that was added last run before the event's other handlers."""
    handlers = engine._event_handlers[event]
    handlers.insert(0, handlers.pop())


def handler_count(engine: Engine, *events: object) -> int:
    return sum(len(engine._event_handlers.get(event, ())) for event in events)


def labelling_metrics() -> AbstractContextManager[None]:
    """Return a context manager that labels each Ignite metric's reductions with its name.

    A metric's state is reduced below its `completed` handler, which has the name as an argument.
    """

    def name_in(frame: FrameType) -> str:
        return str(frame.f_locals.get("name", "")) if frame.f_code.co_name == "completed" else ""

    return labelling(ignite.distributed, "all_reduce", name_in)


def handlers_arguments(engine: Engine) -> list[object]:
    """Return the extra arguments of all handlers. A logger that is attached is among them."""
    handlers = [handler for group in engine._event_handlers.values() for handler in group]
    return [argument for _, arguments, _ in handlers for argument in arguments]
