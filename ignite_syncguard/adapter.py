"""This module tells the guard how an engine runs a step, and what state the engine adds to it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

from ignite.engine import Engine, EventEnum, Events

from ignite_syncguard import private
from syncguard.base.patching import patched
from syncguard.findings import Finding
from syncguard.runtime.adapter import LoopAdapter, Step
from syncguard.state.frameworks import IGNITE


class SyncGuardEvents(EventEnum):
    """A guard fires these events on the engine that it is attached to.

    Attributes:
        FINDING: It fires for each new finding, which is in `engine.state.syncguard_finding` while
            the handlers run. A hang does not fire it.
        CHECK_COMPLETED: It fires after each check, before the real step.
    """

    FINDING = "syncguard_finding"
    CHECK_COMPLETED = "syncguard_check_completed"


class EngineAdapter(LoopAdapter):
    """An `EngineAdapter` describes one Ignite engine's loop and its state to the guard."""

    profile = IGNITE

    def __init__(self, engine: Engine, name: str, loggers: Sequence[object]) -> None:
        super().__init__(name, getattr(engine, private.STEP), loggers=loggers)
        self._engine = engine

    def roots(self) -> Mapping[str, object]:
        return {"step": self.function, "engine.state": self._engine.state, "engine": self._engine}

    @contextmanager
    def replay_context(self, batch: Any) -> Iterator[None]:
        with private.handlers_muted(self._engine), patched(self._engine.state, "batch", batch):
            yield

    def labelling_collectives(self) -> AbstractContextManager[object]:
        return private.labelling_metrics()

    def steps_so_far(self) -> int:
        return self._engine.state.iteration

    def loader(self) -> object:
        return private.loader_iterator(self._engine)

    def fetch_in(self, stack: list[FrameType]) -> object:
        return self._engine.last_event_name == Events.GET_BATCH_STARTED

    def stop(self) -> bool:
        self._engine.terminate()
        return True

    def on_check(self) -> None:
        self._fire(SyncGuardEvents.CHECK_COMPLETED)

    def on_finding(self, finding: Finding) -> None:
        with patched(self._engine.state, "syncguard_finding", finding):
            self._fire(SyncGuardEvents.FINDING)

    def _fire(self, event: SyncGuardEvents) -> None:
        """Fire an event on the engine, and then restore `last_event_name` for the user's step."""
        with patched(self._engine, "last_event_name", self._engine.last_event_name):
            self._engine.fire_event(event)

    def standalone_step(self, step: Step) -> Callable[[Any], Any]:
        return functools.partial(_run_at, self.function, self._engine, step.number)


def _run_at(function: Any, engine: Engine, iteration: int, batch: Any) -> Any:
    """Run an engine's step in a retry. Stored capsules call this function by its name."""
    engine.state.iteration, engine.state.batch = iteration, batch
    return function(engine, batch)
