"""This module attaches a guard to each Ignite Engine and Hugging Face Trainer of a program.

Lightning needs no patch, since it has an entry point for callbacks. An adapter is imported only
when it is used, because the adapter itself may be what is importing its framework.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import wrapt

from syncguard import options, unwrapped
from syncguard.base import stacks
from syncguard.base.process import is_replaying
from syncguard.reporting.loggers import is_supported_logger

_of_this_thread = threading.local()


def install(_: ModuleType) -> None:
    """Start the automatic guard, and hook the imports of Ignite and of Hugging Face's Trainer.

    This is called once `syncguard` is imported. It does nothing if SYNCGUARD is off.
    """
    with _surviving():
        if options.switch() is not False:
            unwrapped.start()
            wrapt.register_post_import_hook(_on_ignite, "ignite.engine.engine")
            wrapt.register_post_import_hook(_on_transformers, "transformers.trainer")


@contextmanager
def _surviving() -> Iterator[None]:
    """Print an error in place of raising it, so that the program runs on without a guard."""
    try:
        yield
    except Exception as error:
        print(f"[syncguard] not started: {error}", file=sys.stderr)


def _on_ignite(module: ModuleType) -> None:
    run: Callable[..., Any] = module.Engine.run

    @functools.wraps(run)
    def guarded_run(engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_replaying():
            with _surviving():
                _guard_engine(engine)
        return run(engine, *args, **kwargs)

    module.Engine.run = guarded_run


def _guard_engine(engine: Any) -> None:
    """Attach this thread's guard to an engine that has none. Evaluators share their trainer's."""
    from ignite_syncguard import SyncGuard, handler, private

    code = getattr(getattr(engine, private.STEP), "__code__", None)
    is_wrapped = code is not None and stacks.is_guard(code.co_filename)
    if vars(engine).get(handler.ATTACHMENT) is None and not is_wrapped:
        if not hasattr(_of_this_thread, "guard"):
            _of_this_thread.guard = SyncGuard(**options.from_flags())
        loggers = list(filter(is_supported_logger, private.handlers_arguments(engine)))
        _of_this_thread.guard.attach(engine, logger=loggers)


def _on_transformers(module: ModuleType) -> None:
    initialize: Callable[..., None] = module.Trainer.__init__

    @functools.wraps(initialize)
    def guarded_init(trainer: Any, *args: Any, **kwargs: Any) -> None:
        initialize(trainer, *args, **kwargs)
        with _surviving():
            from transformers_syncguard import SyncGuard

            SyncGuard(**options.from_flags()).attach(trainer)

    module.Trainer.__init__ = guarded_init
