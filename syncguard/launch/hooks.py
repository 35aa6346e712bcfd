"""Guards each Ignite Engine and Hugging Face Trainer. Lightning has an entry point for that.

An adapter is imported only when it is used, since it may be what is importing its framework.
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
    with _surviving():
        if options.switch() is not False:
            unwrapped.watch()
            wrapt.register_post_import_hook(_on_ignite, "ignite.engine.engine")
            wrapt.register_post_import_hook(_on_transformers, "transformers.trainer")


@contextmanager
def _surviving() -> Iterator[None]:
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
    """A trainer and its evaluators share one guard."""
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
