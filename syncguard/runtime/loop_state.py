"""What the guard keeps for each loop that it watches, and how it decides to check a step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from syncguard.base.errors import CannotReplay
from syncguard.detectors.dataloader.prober import Prober
from syncguard.distributed.coordinator import Coordinator, current
from syncguard.findings import Finding
from syncguard.options import Options
from syncguard.runtime.adapter import LoopAdapter, Step
from syncguard.runtime.check import LoopMemory
from syncguard.runtime.schedule import Schedule

APART = CannotReplay(
    "the ranks did not reach the step together", "A loop is checked only if all ranks run it."
)
_MAX_MISSES = 2
_made: Counter[str] = Counter()


class LoopState:
    def __init__(
        self, adapter: LoopAdapter, options: Options, guard: str, settle: Callable[[], None]
    ):
        self._options, self._settle = options, settle
        self.memory = LoopMemory()
        self._plan(adapter)
        self._restarts = 0
        self.coordinator = Coordinator()
        self.unshared: list[Finding] = []
        """Found between meetings of the ranks."""
        self.has_met = False
        self._misses, self._overdue, self._follows_on = 0, False, False
        self.started_at: float | None = None
        """Of the latest real step, after any check of it."""
        self._in_step = 0.0
        name = f"{guard}/{adapter.name}"
        _made[name] += 1
        self._name = f"{name}/{_made[name]}"

    def _plan(self, adapter: LoopAdapter) -> None:
        self.schedule = Schedule(self._options.every_n_steps, self._options.budget)
        self.prober = Prober(adapter, self.schedule, self._settle)
        self.prober.silenced = not self._options.provoke

    def restart(self, same_model: bool) -> None:
        silenced, probes = same_model and self.prober.silenced, self.prober.completed
        self._plan(self.prober.adapter)
        self.prober.silenced |= silenced
        self.prober.completed = probes
        self.memory = self.memory if same_model else LoopMemory()
        self._restarts, self._misses = self._restarts + 1, 0

    def begin(self, adapter: LoopAdapter) -> None:
        self.prober.adapter = adapter
        if not self.coordinator.is_current:
            self.coordinator = current(self._name)
        self.has_met, self.started_at = False, None

    def arrived(self, now: float, follows_on: bool) -> None:
        """`follows_on`: the time since the last step belongs to this loop, not to another."""
        self._follows_on = follows_on
        if follows_on and self.started_at is not None:
            self.schedule.count((now - self.started_at) / self.schedule.untimed_steps)
        else:
            self.schedule.count(self._in_step or None)

    def finished(self, now: float) -> None:
        self._in_step = (now - (self.started_at or now)) / self.schedule.untimed_steps
        self.memory.has_run = True

    def is_due(self, step: Step) -> bool:
        due = self.schedule.is_due if step.due is None else step.due
        alone = self.coordinator.size == 1  # one rank's probe must not keep the others waiting
        due = due or (alone and (self._overdue or self.prober.wants_check))
        if not due or step.adapter.is_sanity_checking or self._misses >= _MAX_MISSES:
            return False
        self._overdue = alone and self.prober.is_delaying
        return not self._overdue

    def routine_steps(self, step: Step) -> int:
        """How many steps after this one need nothing but recording."""
        busy = self._overdue or self.prober.wants_check or self.prober.is_active
        return 0 if busy or not self._follows_on else self.schedule.routine_steps(step.due is None)

    def rendezvous(self, occasion: str = "") -> bool:
        met = self.coordinator.rendezvous(f"{self._restarts}/{self.schedule.steps}{occasion}")
        self._misses, self.has_met = 0 if met else self._misses + 1, met
        return met
