"""What the guard keeps for each loop that it watches, and how it decides to check a step."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, TypeVar

from syncguard.base.errors import CannotReplay
from syncguard.base.process import process
from syncguard.distributed import coordinator
from syncguard.findings import Finding
from syncguard.options import Options
from syncguard.replay.replayer import ReplayHistory
from syncguard.replay.tolerance import Noise
from syncguard.runtime.adapter import LoopAdapter, Step
from syncguard.runtime.model import Model
from syncguard.runtime.schedule import Schedule
from syncguard.state import frameworks
from syncguard.state.object_graph import ObjectGraph
from syncguard.state.placement import Placer
from syncguard.state.snapshot import graph_from

_T = TypeVar("_T")
_MOST_LONG_WAITS = 2


class CheckRequest(enum.Enum):
    """What an observer asks of this step. With several ranks the schedule alone decides."""

    NONE = enum.auto()
    NOW = enum.auto()


class LoopState:
    """Outlives a run, so that an evaluator keeps its schedule from epoch to epoch."""

    def __init__(self, adapter: LoopAdapter, options: Options, guard: str) -> None:
        self.adapter = adapter
        self.schedule = Schedule(options.every_n_steps, options.budget)
        self.coordinator = coordinator.Coordinator()
        self.check_request = CheckRequest.NONE
        self.is_checked = True
        self.checks = 0
        """How many have run or been skipped."""
        self.is_cleared = False
        """A recording of the latest iterations shows nothing that a replay could confirm."""
        self.real_waits: dict[Hashable, float] = {}
        """How long each line of the latest real step waited for the GPU, where that is known."""
        self.unshared: list[Finding] = []
        """Found since the ranks last met."""
        self.has_met = False
        self.started_at: float | None = None
        """Of the latest real step, after any check of it."""
        self._in_step = 0.0
        self._restarts = 0
        name = f"{guard}/{adapter.name}"
        process.loops_made[name] += 1
        self.name = f"{name}/{process.loops_made[name]}"
        """This is the same on every rank, and no other loop of the process has it."""
        self.epoch_orders: dict[int, int] = {}
        """These are digests of the indices that each epoch began with, by its first step."""
        self._exclude = options.exclude
        self._forget_model()

    def _forget_model(self) -> None:
        self.noise = Noise()
        self.replays = ReplayHistory()
        self.placer = Placer()
        self.has_run = self.has_race = False
        self.late_lines: set[Hashable] = set()
        """Where recordings show that the step's work may be overtaken."""
        self._memory: dict[object, Any] = {}

    def memory(self, make: Callable[[LoopState], _T]) -> _T:
        """What a detector keeps for this loop. `make` is its key, and makes it on first use."""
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
        """Let go of the adapter, which holds the user's model, until the loop starts again."""
        self.adapter = LoopAdapter(self.adapter.name, loop=self.adapter.loop)
        vars(self).pop("model", None)

    @functools.cached_property
    def model(self) -> Model:
        """This is what the step reached when it was first asked for in this run."""
        try:
            roots = self.adapter.model_roots()
            return Model(graph_from(roots, exclude=self._exclude, parks_tensors=False))
        except CannotReplay:  # there is too much of it
            return Model(ObjectGraph())

    @property
    def may_train(self) -> bool:
        """A loop that guesses its kind is known not to train only after its first step."""
        adapter = self.adapter
        is_unknown = adapter.guesses_loop and not self.has_run
        return adapter.has_real_steps and (adapter.loop == "train" or is_unknown)

    @property
    def _place(self) -> coordinator.Place:
        return self._restarts, self.schedule.steps

    def arrived(self, now: float, follows_on: bool) -> None:
        """`follows_on`: the time since the last step belongs to this loop, not to another."""
        self.check_request = CheckRequest.NONE
        if follows_on and self.started_at is not None:
            self.schedule.count(now - self.started_at)
        else:
            self.schedule.count(self._in_step or None)

    def finished(self, now: float) -> None:
        self._in_step = now - (self.started_at or now)
        self.has_run = True

    def is_scheduled(self, step: Step) -> bool:
        return self.schedule.is_due if step.due is None else step.due

    def is_due(self, step: Step) -> bool:
        is_wanted = self.coordinator.size == 1 and self.check_request is CheckRequest.NOW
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
        """On every rank."""
        if self.is_checked:
            self.is_checked = False
            with suppress(Exception):
                self.coordinator.disable(reason)
