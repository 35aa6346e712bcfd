"""Holds the guard's state for each loop, and decides whether to check one of the loop's steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from syncguard.base.errors import CannotReplay
from syncguard.base.process import process
from syncguard.distributed import coordinator
from syncguard.findings import Finding
from syncguard.options import Options
from syncguard.replay.replayer import ReplayHistory
from syncguard.replay.tolerance import Noise
from syncguard.runtime.account import Account, Activity
from syncguard.runtime.adapter import LoopAdapter, Step
from syncguard.runtime.model import Model
from syncguard.runtime.schedule import Schedule
from syncguard.state import frameworks
from syncguard.state.object_graph import ObjectGraph
from syncguard.state.placement import Placer
from syncguard.state.snapshot import graph_from

_T = TypeVar("_T")
_MOST_LONG_WAITS = 2
"""A loop stops trying to check after this many long waits for ranks that never came."""


class LoopState:
    """A `LoopState` holds the guard's schedule, time account and measurements for one loop.

    It outlives a run, so that an evaluator keeps its schedule between epochs.
    """

    def __init__(self, adapter: LoopAdapter, options: Options, guard: str) -> None:
        self.adapter = adapter
        self.account = Account(options.budget)
        self.schedule = Schedule(options.every_n_steps, self.account)
        self.coordinator = coordinator.Coordinator()
        self.is_checked = True
        """Checks are on while this is true. It turns false for good when they fail on any rank."""
        self.checks = 0
        """This counts the loop's checks, skipped ones included."""
        self.unshared: list[Finding] = []
        """These are this rank's findings that have not yet been exchanged with the other ranks."""
        self.has_met = False
        self.started_at: float | None = None
        """This is the latest real step's start time, in seconds on `Meter.job_clock`."""
        self._in_step = 0.0
        self._restarts = 0
        name = f"{guard}/{adapter.name}"
        process.loops_made[name] += 1
        self.name = f"{name}/{process.loops_made[name]}"
        """This is the loop's name. It is the same on every rank, and unique within the process."""
        self.epoch_orders: dict[int, int] = {}
        """This maps each epoch's first step to a digest of the dataset indices that it began with.
        """
        self._exclude = options.exclude
        self._forget_model()

    def _forget_model(self) -> None:
        self.noise = Noise()
        self.replays = ReplayHistory()
        self.placer = Placer()
        self.has_run = False
        self.has_race = False
        """This is true once the replays of a check have found a race in this loop."""
        self._memory: dict[object, Any] = {}

    def memory(self, make: Callable[[LoopState], _T]) -> _T:
        """Return a detector's state for this loop.

        `make` builds it on first use, and is its key.
        """
        if make not in self._memory:
            self._memory[make] = make(self)
        return self._memory[make]

    def restart(self, same_model: bool) -> None:
        self.schedule.restart()
        self._restarts += 1
        self.coordinator.long_waits = 0
        if not same_model:
            self._forget_model()

    def start(self, adapter: LoopAdapter) -> None:
        frameworks.register(adapter.profile)
        self.adapter = adapter
        if not self.coordinator.is_current:
            self.coordinator = coordinator.current(self.name)
        self.coordinator.announce(self._place)
        self.has_met = False
        self.started_at = None

    def forget_step(self) -> None:
        """Drop the references to the adapter and the user's model, until the loop starts again."""
        self.adapter = LoopAdapter(self.adapter.name, loop=self.adapter.loop)
        vars(self).pop("model", None)

    @functools.cached_property
    def model(self) -> Model:
        """Return the modules and optimizers reachable from the step. They are found once a run."""
        return Model(self.find_objects(self.adapter.model_roots()))

    def find_objects(self, roots: Mapping[str, object]) -> ObjectGraph:
        """Return the graph of objects reachable from `roots`, or an empty one if too large."""
        try:
            return graph_from(roots, exclude=self._exclude, parks_tensors=False)
        except CannotReplay:
            return ObjectGraph()

    @property
    def may_train(self) -> bool:
        """Return whether the loop trains, or is a plain loop whose first step has not run yet."""
        adapter = self.adapter
        is_unknown = adapter.guesses_loop and not self.has_run
        return adapter.has_real_steps and (adapter.loop == "train" or is_unknown)

    def allowance(self, activity: Activity) -> float:
        """Return how many seconds an activity may take in each step."""
        return self.account.rate(activity) * self.schedule.step_seconds

    @property
    def _place(self) -> coordinator.Place:
        return self._restarts, self.schedule.steps

    def arrived(self, now: float, follows_on: bool) -> None:
        """Count a step that starts at `now`, and give the schedule the previous step's duration.

        `follows_on` says that no other loop has run since this loop's previous step.
        """
        if follows_on and self.started_at is not None:
            self.schedule.count(now - self.started_at)
        else:
            self.schedule.count(self._in_step or None)

    def finished(self, now: float) -> None:
        self._in_step = now - (self.started_at or now)
        self.has_run = True

    def is_scheduled(self, step: Step) -> bool:
        return self.schedule.is_due if step.due is None else step.due

    def is_due(self, step: Step, is_requested: bool) -> bool:
        """Return whether to check this step. `is_requested` says that a detector asked for it."""
        is_wanted = self.coordinator.size == 1 and is_requested
        if not (is_wanted or self.is_scheduled(step)) or step.adapter.is_sanity_checking:
            return False
        may_wait = self.coordinator.long_waits < _MOST_LONG_WAITS
        return step.adapter.has_step_function and self.is_checked and may_wait

    def rendezvous(self, at_the_end: bool = False) -> bool:
        self.has_met = self.coordinator.rendezvous(
            coordinator.LOOP_END if at_the_end else self._place
        )
        return self.has_met

    def disable_checks(self, reason: str) -> None:
        """Turn this loop's checks off, on every rank."""
        if self.is_checked:
            self.is_checked = False
            with suppress(Exception):
                self.coordinator.disable(reason)
