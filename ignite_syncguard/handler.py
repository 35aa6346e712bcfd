"""This module defines Ignite's `SyncGuard`, and the handlers and wrappers that it attaches."""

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
from syncguard.guard import BaseGuard, documents_options
from syncguard.reporting.loggers import as_loggers
from syncguard.runtime.adapter import Step
from syncguard.runtime.monitor import Monitor

ATTACHMENT = "_syncguard"
_running: weakref.WeakKeyDictionary[_Attachment, None] = weakref.WeakKeyDictionary()
"""These are the attachments of the running engines, in the order in which those started."""


@documents_options
class SyncGuard(BaseGuard):
    """Find CUDA races, and explain crashes, NaNs and hangs, while an Ignite engine runs.

    One guard can be attached to a trainer and to its evaluators, and leaves their results
    unchanged. Findings are printed, logged to the loggers given to `attach`, fired as
    `SyncGuardEvents.FINDING`, and kept in `report`. The files go to `syncguard` in the folder of a
    TensorBoard logger, or else to `syncguard_logs`.

    Example:
        guard = SyncGuard().attach(trainer)
        trainer.run(loader)
        print(guard.report)
    """

    _attached = 0
    _not_pickled = ("_attached",)

    def attach(
        self,
        engine: Engine,
        event: CallableEventWithFilter | EventsList | None = None,
        logger: Any = None,
    ) -> SyncGuard:
        """Guard an engine's steps, in place of any guard that it already has, and return this one.

        Args:
            engine: A trainer or an evaluator.
            event: A schedule in place of `every_n_steps`, such as
                `Events.ITERATION_STARTED(every=50)`. The first step after each firing is checked.
            logger: Ignite's logger for TensorBoard, W&B, MLflow or ClearML, or a list of them.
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
        """Take this guard off an engine. Do nothing if it is not attached to that one.

        Args:
            engine: The engine that was given to `attach`.
        """
        if self.is_attached(engine):
            vars(engine)[ATTACHMENT].remove()

    def is_attached(self, engine: Engine) -> bool:
        """Return whether this guard is attached to an engine.

        Args:
            engine: Any engine.
        """
        return getattr(vars(engine).get(ATTACHMENT), "monitor", None) is self._monitor

    def _check_event(self, engine: Engine, event: Any) -> None:
        events = list(event) if isinstance(event, EventsList) else [event]
        for part in events:
            known = isinstance(part, CallableEventWithFilter) and private.knows_event(engine, part)
            if not known or part == Events.EXCEPTION_RAISED:
                raise ValueError(
                    "SyncGuard: event must be one of the engine's events, such as "
                    f"Events.ITERATION_STARTED(every=50), but got {event!r}. "
                    "A logger goes in logger=."
                )
        if self._monitor.options.every_n_steps is not None:
            raise ValueError("SyncGuard: give an event or every_n_steps as the schedule, not both.")


def _beside_logs(loggers: list[object]) -> Path | None:
    """Return `syncguard` in the first local log folder that is not the working folder, or None."""
    for logger in loggers:
        writer = vars(logger).get("writer", logger)
        folder = vars(writer).get("log_dir") or vars(writer).get("logdir")
        if folder and "://" not in str(folder) and Path(folder).resolve() != Path.cwd().resolve():
            return Path(folder, "syncguard")
    return None


def _nothing() -> None:
    """Do nothing. In a copy of an engine, this takes the place of each of the guard's handlers."""


class _Attachment:
    """An `_Attachment` holds everything that `attach` adds to one engine."""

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
        self._follows_event, self._event_has_fired = event is not None, False
        self._batch_index = -1
        self._logging_engine = engine
        """This is the engine whose iteration count gives the loggers' steps. An evaluator uses its
        trainer's count."""
        self._undo = ExitStack()
        self._undo.enter_context(patched(engine, ATTACHMENT, self))
        if monitor.enabled:
            self._install(event)

    def _install(self, event: Any) -> None:
        """Wrap the engine's step and its handling of errors, and add the guard's handlers."""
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
        """Pickle as None, so that a copy of the engine, as in a spawned worker, is not guarded."""
        return type(None), ()

    def remove(self) -> None:
        self._undo.close()
        self._end()

    def _begin(self) -> None:
        _running[self] = None
        self._logging_engine = next(filter(self._logs_with, list(_running)))._engine
        self.monitor.start_loop(self._adapter, self._folder)

    def _logs_with(self, other: _Attachment) -> bool:
        """Return whether another attachment has the same guard as this one, or shares a logger."""
        ours, theirs = set(map(id, self._adapter.loggers())), map(id, other._adapter.loggers())
        return other.monitor is self.monitor or not ours.isdisjoint(theirs)

    def _new_epoch(self) -> None:
        """Start counting the epoch's batches. A resumed run may start in the middle of one."""
        state, is_first = self._engine.state, self._batch_index < 0
        done = state.iteration % state.epoch_length if is_first and state.epoch_length else 0
        self._batch_index = done - 1

    def _fetched(self) -> None:
        """Pass a new batch to the monitor, if other handlers will see it before the step does."""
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
        self._event_has_fired = True

    def _step(self, engine: Engine, batch: Any) -> Any:
        self.monitor.start_loop(self._adapter, self._folder)
        self._batch_index += 1
        due = self._event_has_fired if self._follows_event else None
        self._event_has_fired = False
        number, logger_step = engine.state.iteration, self._logging_engine.state.iteration
        step = Step(self._adapter, self._function, number, self._batch_index, logger_step, due)
        return self.monitor.run_step(step, batch)
