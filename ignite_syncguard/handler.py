"""The handler."""

from __future__ import annotations

import functools
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ignite.engine import CallableEventWithFilter, Engine, Events, EventsList

from ignite_syncguard import private
from ignite_syncguard.adapter import EngineAdapter, SyncGuardEvents
from syncguard.base import stacks
from syncguard.base.patching import Wrapper, patched
from syncguard.guard import BaseGuard
from syncguard.reporting.loggers import as_loggers
from syncguard.runtime.adapter import Step
from syncguard.runtime.monitor import Monitor

ATTACHMENT = "_syncguard"
_running: weakref.WeakKeyDictionary[_Attachment, None] = weakref.WeakKeyDictionary()
"""In the order in which their engines started."""


class SyncGuard(BaseGuard):
    """`SyncGuard().attach(engine)`, for trainers and evaluators alike."""

    _attached = 0
    _not_pickled = ("_attached",)

    def attach(
        self,
        engine: Engine,
        event: CallableEventWithFilter | EventsList | None = None,
        logger: Any = None,
    ) -> SyncGuard:
        """Guard an engine's steps, in place of any guard that it already has.

        Args:
            engine: The engine.
            event: The schedule, such as `Events.ITERATION_STARTED(every=50)`. The first step
                after each time it fires is checked.
            logger: A TensorBoard, W&B, MLflow or ClearML logger, or several.
        """
        if not isinstance(engine, Engine):
            raise TypeError(f"SyncGuard: attach needs an Engine, but got {type(engine).__name__}.")
        loggers = as_loggers(logger)
        if event is not None:
            self._check_event(engine, event)
        if (earlier := vars(engine).get(ATTACHMENT)) is not None:
            earlier.remove()
        if not private.knows_event(engine, SyncGuardEvents.FINDING):
            engine.register_events(*SyncGuardEvents)
        self._attached += 1
        folder = self._folder(_beside_logs(loggers)).absolute()
        _Attachment(self._monitor, engine, self._attached, event, loggers, folder)
        return self

    def detach(self, engine: Engine) -> None:
        if self.is_attached(engine):
            vars(engine)[ATTACHMENT].remove()

    def is_attached(self, engine: Engine) -> bool:
        return getattr(vars(engine).get(ATTACHMENT), "monitor", None) is self._monitor

    def _check_event(self, engine: Engine, event: Any) -> None:
        events = list(event) if isinstance(event, EventsList) else [event]
        for each in events:
            known = isinstance(each, CallableEventWithFilter) and private.knows_event(engine, each)
            if not known or each == Events.EXCEPTION_RAISED:
                raise ValueError(
                    "SyncGuard: event must be one of the engine's events, such as "
                    f"Events.ITERATION_STARTED(every=50), but got {event!r}. "
                    "A logger goes in logger=."
                )
        if self._monitor.options.every_n_steps is not None:
            raise ValueError("SyncGuard: give an event or every_n_steps as the schedule, not both.")


def _beside_logs(loggers: list[object]) -> Path | None:
    for logger in loggers:
        writer = vars(logger).get("writer", logger)
        folder = vars(writer).get("log_dir") or vars(writer).get("logdir")
        if folder and "://" not in str(folder) and Path(folder).resolve() != Path.cwd().resolve():
            return Path(folder, "syncguard")
    return None


def _nothing() -> None:
    """Takes the place of the guard's handlers in a copy of an engine."""


class _Attachment:
    """Everything that attaching adds to one engine."""

    def __init__(
        self,
        monitor: Monitor,
        engine: Engine,
        number: int,
        event: Any,
        loggers: list[object],
        folder: Path,
    ) -> None:
        self.monitor, self._engine, self._folder = monitor, engine, folder
        function = getattr(engine, private.STEP)
        stacks.claim(function)
        name = getattr(function, "__qualname__", type(function).__qualname__)
        self._adapter = EngineAdapter(engine, f"{name}/{number}", loggers)
        self._function = functools.partial(function, engine)
        self._due: bool | None = None if event is None else False
        self._batch_index = -1
        self._axis = engine
        """The engine whose iterations are the loggers' steps: an evaluator uses its trainer's."""
        self._undo = ExitStack()
        self._undo.enter_context(patched(engine, ATTACHMENT, self))
        if monitor.enabled:
            self._install(event)

    def _install(self, event: Any) -> None:
        engine, on_error = self._engine, getattr(self._engine, private.ON_ERROR)

        def failing(error: BaseException) -> None:
            _running.pop(self, None)
            self.monitor.end_loop(self._adapter, error)
            on_error(error)

        self._undo.enter_context(
            patched(engine, private.STEP, Wrapper.of(self._adapter.function, self._step))
        )
        self._undo.enter_context(patched(engine, private.ON_ERROR, Wrapper.of(on_error, failing)))
        handlers = [
            (Events.STARTED, self._begin),
            (Events.EPOCH_STARTED, self._new_epoch),
            (Events.COMPLETED | Events.TERMINATE | Events.INTERRUPT, self._end),
            *([] if event is None else [(event, self._make_due)]),
        ]
        for name, handler in handlers:
            self._undo.enter_context(engine.add_event_handler(name, Wrapper.of(_nothing, handler)))
        for name, handler in (
            (Events.GET_BATCH_COMPLETED, self._fetched),
            (Events.EPOCH_COMPLETED, self._after_batches),
        ):
            self._undo.enter_context(engine.add_event_handler(name, Wrapper.of(_nothing, handler)))
            private.put_first(engine, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the engine, such as a spawned worker gets, is not guarded."""
        return type(None), ()

    def remove(self) -> None:
        self._undo.close()
        self._end()

    def _begin(self) -> None:
        _running[self] = None
        self._axis = next(each for each in list(_running) if self._logs_with(each))._engine
        self.monitor.start_loop(self._adapter, self._folder)

    def _logs_with(self, other: _Attachment) -> bool:
        theirs = set(map(id, other._adapter.loggers()))
        return other.monitor is self.monitor or not theirs.isdisjoint(
            map(id, self._adapter.loggers())
        )

    def _new_epoch(self) -> None:
        """A resumed run may start in the middle of an epoch."""
        state, is_first = self._engine.state, self._batch_index < 0
        done = state.iteration % state.epoch_length if is_first and state.epoch_length else 0
        self._batch_index = done - 1

    def _fetched(self) -> None:
        """Only other handlers need the batch's turn to begin before its step."""
        engine = self._engine
        if private.handler_count(engine, Events.GET_BATCH_COMPLETED, Events.ITERATION_STARTED) > 1:
            number = engine.state.iteration + 1
            step = Step(self._adapter, self._function, number, self._batch_index + 1, 0)
            self.monitor.batch_fetched(step, engine.state.batch)

    def _after_batches(self) -> None:
        self.monitor.between_batches(self._adapter)

    def _end(self) -> None:
        self._batch_index = -1
        _running.pop(self, None)
        self.monitor.end_loop(self._adapter)

    def _make_due(self) -> None:
        self._due = True

    def _step(self, engine: Engine, batch: Any) -> Any:
        self.monitor.start_loop(self._adapter, self._folder)
        self._batch_index += 1
        number, due = engine.state.iteration, self._due
        self._due = due and False
        logger_step = self._axis.state.iteration
        step = Step(self._adapter, self._function, number, self._batch_index, logger_step, due)
        return self.monitor.run_step(step, batch)
