"""Runs the step under a plan, records its results and its trace, and undoes it."""

from __future__ import annotations

import functools
import gc
import time
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from syncguard.base import python_private, stacks
from syncguard.base.errors import GUARD_IT, CannotReplay, StepRaised, UsersError, add_note
from syncguard.base.process import is_replaying, replaying
from syncguard.cuda import health, zero_free_memory
from syncguard.cuda.bounds import RULES, Arguments
from syncguard.cuda.events import Interceptor
from syncguard.cuda.kernel_overrides import Kernel, Overrides
from syncguard.distributed import collectives, wrappers
from syncguard.distributed.collectives import RankMemory
from syncguard.distributed.coordinator import Coordinator, on_rank
from syncguard.findings import SyncGuardError
from syncguard.replay import interception
from syncguard.replay.deadline import Deadline
from syncguard.replay.fence import Fence
from syncguard.replay.injector import DelayInjector
from syncguard.replay.late_state import LateState
from syncguard.replay.plan import NORMAL, SYNCHRONIZED, Plan, Trace, Workaround
from syncguard.replay.recorder import TraceRecorder
from syncguard.replay.said_once import SaidOnce
from syncguard.replay.side_effects import Logged, isolated
from syncguard.replay.signals import DeferredSignals
from syncguard.replay.sketch import Values, sketch
from syncguard.replay.threads import HeldThreads
from syncguard.state.batch import BatchCopy
from syncguard.state.snapshot import Snapshot

ReplayObserver = Callable[[TraceRecorder], AbstractContextManager[Any]]
"""A `ReplayObserver` takes a replay's recorder, and returns a context that is entered around the
step to observe or alter it."""

Wanted = Collection[str] | None
"""These are the names of the values to keep of a replay, or None for all of them."""

OUT_OF_MEMORY = "there is not enough free GPU memory"
OUT_OF_MEMORY_WAY_OUT = "Later snapshots go to the host."
_TIMED_OUT = (
    "one of the guard's own waits for the GPU timed out",
    "Later checks do not wait for collectives.",
)
_MOST_ROLLBACKS = 4  # a finalizer may put a new object in the state, which has one too
_collect_young = functools.partial(gc.collect, 0)
_PROVOKED_CRASH = (
    "[syncguard] This error came from a replay in which a stream was delayed. The same step ran "
    "without it when it was not delayed, so it has a race. Pass provoke=False to train without "
    "delayed replays."
)


class ReplayedStep(Protocol):
    """A `ReplayedStep` is the interface through which replays run a training or evaluation step."""

    def run(self, batch: Any, /) -> Any: ...
    def logged_values(self) -> Mapping[str, object]: ...


@dataclass
class ReplayHistory:
    """A `ReplayHistory` keeps facts found by a loop's replays, from one check to the next."""

    pinned_blocks: Counter[int] = field(default_factory=Counter)
    """This maps a size in bytes to the most downloads that one replay made to pinned blocks of that
    size."""
    runs_under_a_mode: bool | None = None
    """This says whether the step can run under a dispatch mode. It is None until that is tried."""
    deferred_imports: set[str] = field(default_factory=set)
    """These are the libraries for which a check was skipped, so that a real step would be the first
    to import them."""
    ranks: RankMemory = field(default_factory=RankMemory)


@dataclass(frozen=True)
class Outcome:
    """An `Outcome` holds the sketched values and the trace of one replay."""

    values: Values
    trace: Trace


@dataclass(frozen=True)
class Surroundings:
    """`Surroundings` holds a check's deferred signals, paused threads and facts about its loop.

    Its `on_replay` is called with the plan before each replay.
    """

    signals: DeferredSignals
    threads: HeldThreads
    step_seconds: float
    on_replay: Callable[[Plan], object]
    has_real_steps: bool


class _Failure(NamedTuple):
    """A `_Failure` is the report that a rank whose replay has failed sends to the other ranks."""

    reason: str
    """This says why the replay failed. It is empty if the rank gave up only because another had."""
    way_out: str
    raised: bool
    interrupted_wrappers: Collection[int]


class Replayer:
    """A `Replayer` runs the replays of one check, and restores the snapshot after each."""

    def __init__(
        self,
        step: ReplayedStep,
        batch_copy: BatchCopy,
        snapshot: Snapshot,
        coordinator: Coordinator,
        history: ReplayHistory,
        around: Surroundings,
    ) -> None:
        self.snapshot, self.coordinator, self.history = snapshot, coordinator, history
        self.has_failed = False
        """This says whether an error of the guard's own has ended a replay."""
        self.workarounds: Sequence[Workaround] = ()
        self.alteration: ReplayObserver | None = None
        """This is an observer that every replay runs under, or None."""
        self.cut_short: set[int] = set()
        """This has the index of each DDP wrapper whose backward pass some rank did not finish."""
        self._step, self._batch, self._batch_copy = step, batch_copy.batch, batch_copy
        self._around = around
        self._interceptor: Interceptor | None = None
        self._overrides: Overrides | None = None
        self._last_streams: list[int | None] = []
        self.device: torch.device | None = None
        self._late = LateState(snapshot, around.threads)
        deferred_imports = history.deferred_imports if around.has_real_steps else None
        self.fence = fence = Fence(self._late, deferred_imports)
        self._collectives = collectives.for_check(coordinator, history.ranks)
        self._said_once, self._whole_replays = SaidOnce(), 0

        def may_be_waiting() -> bool:
            is_held = (
                around.threads.threads or around.signals.pending or snapshot.has_private_copies
            )
            return bool(fence.may_wait_in_vain or is_held) and not fence.is_in_own_work

        self._deadline = Deadline(around.step_seconds, around.threads, may_be_waiting)

    @property
    def method(self) -> str:
        """Return how launches are intercepted, or "" if the step has not used CUDA."""
        return self._interceptor.method if self._interceptor else ""

    @property
    def survives_errors(self) -> bool:
        """Return whether more replays may follow one that has just raised."""
        return self.coordinator.size == 1 and not self.cut_short

    @property
    def holds_messages(self) -> bool:
        """Return whether a warning or a log message has come in the first replay and no other."""
        return self._said_once.holds_messages

    def is_batch(self, address: int) -> bool:
        """Return whether a host address lies in a part of the batch that replays only read."""
        return bool(address) and self._batch_copy.only_reads(address, self.snapshot.written_on_host)

    def start(self, warm_up: bool) -> None:
        """Prepare to intercept launches.

        Args:
            warm_up: Whether to run one replay before that. Compilation and autotuning are best left
                to a replay that nothing slows down.
        """
        if warm_up:
            self._install_clamps()
            self.replay(NORMAL, compare=())
        if torch.cuda.is_initialized():
            self.device = self.snapshot.device or torch.device("cuda", torch.cuda.current_device())
            self._install_clamps()
            with torch.cuda.device(self.device):
                self._interceptor = interception.open_interceptor()

    def _install_clamps(self) -> None:
        if self._overrides is None and torch.cuda.is_initialized():
            self._overrides = Overrides(_clamped)

    def close(self) -> None:
        self._deadline.close()
        self._late.breakpoints.clear()  # they refer back to it, and would keep the snapshot alive
        self._collectives.close()
        if self._overrides is not None:
            self._overrides.close()
        if self._interceptor is not None:
            self._interceptor.close()
        self._said_once.say(has_repeated=self._whole_replays > 1)

    def replay(
        self, plan: Plan, observer: ReplayObserver | None = None, compare: Wanted = None
    ) -> Outcome:
        """Run the step once and undo it. Every rank runs a replay at the same time.

        Args:
            plan: Where to delay streams, and where to synchronize.
            observer: The function that returns a context to enter around the step, if any.
            compare: The names of the values to keep, or None for all of them.
        """
        if self._around.signals.is_urgent:
            raise CannotReplay("a signal arrived during the check")
        self._around.threads.check_patience()
        self.coordinator.share(True)
        return self._run(plan, observer, compare)

    @contextmanager
    def phase(self) -> Iterator[None]:
        """Enclose a series of replays whose length may differ between ranks.

        Each replay needs all the ranks, so a rank that has finished its series runs synchronized
        replays until all have.
        """
        yield
        while any(self.coordinator.share(False)):
            self._run(SYNCHRONIZED, None, ())

    def _run(self, plan: Plan, observer: ReplayObserver | None, compare: Wanted) -> Outcome:
        try:
            return self._run_and_undo(plan, observer, compare)
        except Exception as error:  # CannotReplay and UsersError are not among them
            self.has_failed |= not isinstance(error, torch.OutOfMemoryError)
            raise

    def _run_and_undo(
        self, plan: Plan, observer: ReplayObserver | None, compare: Wanted
    ) -> Outcome:
        self._around.on_replay(plan)
        with isolated(self.snapshot, self.fence) as logged, self._said_once.holding_back():
            try:
                return self._outcome(plan, observer, compare, logged)
            finally:
                self._undo(logged)

    def _outcome(
        self, plan: Plan, observer: ReplayObserver | None, compare: Wanted, logged: Logged
    ) -> Outcome:
        results, trace = self._execute(plan, observer, logged)
        self._whole_replays += not trace.raised
        self._last_streams = trace.handles
        self.history.pinned_blocks |= trace.pinned_blocks
        self.snapshot.settle()
        observed = self.snapshot.observe(results) if compare is None or compare else ()
        return Outcome(sketch(observed, compare), trace)

    def _execute(
        self, plan: Plan, observer: ReplayObserver | None, logged: Logged
    ) -> tuple[dict[str, Any], Trace]:
        """Run the step and return its results and its trace, or raise the reason that it failed."""
        recorder, injector = TraceRecorder(plan.describe, bool(self.workarounds)), None
        if self._interceptor is not None:
            injector = DelayInjector(
                self._interceptor, recorder, plan, self.workarounds, self._may_wait_for_collective
            )
        results, error, own_error, started = {}, None, None, 0.0
        try:
            used, self._last_streams = self._last_streams, []
            if self.device is not None:
                zero_free_memory.zero(self.device, self.history.pinned_blocks, used)
            with replaying():
                output, error, started = self._run_step(recorder, injector, observer, plan)
            results = {"output": output, "logger": logged}
            self.snapshot.displaced.append(output)
        except (CannotReplay, torch.OutOfMemoryError) as refusal:
            error = refusal
        except Exception as own:  # the guard's own syncs are often the first to see a crash
            own_error = own
        error = self.fence.refusal or error
        if injector and injector.timed_out:
            error = CannotReplay(*_TIMED_OUT)
        failure = self._agree(own_error or error, plan, results)
        recorder.trace.seconds = time.perf_counter() - started - self._late.seconds
        if own_error is not None:
            raise own_error
        if failure is None:
            return {**results, **self._step.logged_values()}, recorder.trace
        recorder.trace.raised = True
        counts = isinstance(failure, StepRaised) and plan.end and self._interceptor is not None
        if counts and self.survives_errors:  # a synchronized replay does not raise it
            return {"exception": type(error).__name__}, recorder.trace
        raise failure

    def _may_wait_for_collective(self) -> bool:
        return self.history.ranks.waits_for_collectives and not self._collectives.latest_is_pairwise

    def _run_step(
        self,
        recorder: TraceRecorder,
        injector: DelayInjector | None,
        observer: ReplayObserver | None,
        plan: Plan,
    ) -> tuple[Any, Any, float]:
        """Return the step's output, its error, and the time at which it started."""
        with ExitStack() as stack:
            if injector is not None:
                stack.enter_context(injector.injecting())
            for context in filter(None, (self.alteration, observer)):
                stack.enter_context(context(recorder))
            started = time.perf_counter()
            try:
                with self._deadline.counting(sum(plan.delays.values()) + plan.idle_s):
                    return self.fence.run(self._step.run, self._batch), None, started
            except (Exception, CannotReplay) as error:
                return None, error, started
            finally:
                waited = sum(wait.seconds for wait in recorder.trace.waits) + self._late.seconds
                recorder.trace.host_seconds = time.perf_counter() - started - waited

    def _agree(self, error: Any, plan: Plan, results: object) -> CannotReplay | None:
        """Match the other ranks' collectives, wait for the GPU, and return any rank's failure."""
        self._raise_if_crashed(error, plan, results, waits=self.coordinator.size == 1)
        own, report = None, None
        if error is not None:
            own, modules = _refusal_for(error), self.snapshot.graph.modules
            self._dispose(functools.partial(traceback.clear_frames, error.__traceback__))
            raised = isinstance(own, StepRaised)
            report = _Failure(own.reason, own.way_out, raised, wrappers.interrupted(modules))
        try:
            reports = self._collectives.finish(report)
        finally:
            if self.coordinator.size > 1:
                self._raise_if_crashed(error, plan, results, waits=True)
        failures = {rank: _Failure(*sent) for rank, sent in enumerate(reports) if sent is not None}
        for failure in failures.values():
            self.cut_short.update(failure.interrupted_wrappers)
            if failure.reason == _TIMED_OUT[0]:
                self.history.ranks.waits_for_collectives = False
        if not failures or self.coordinator.size == 1:
            return own
        # The others' errors may come from the zeros of a rank that gave up.
        rank = min(failures, key=lambda rank: (not failures[rank].reason, failures[rank].raised))
        first = failures[rank]
        kind = StepRaised if first.raised else CannotReplay
        return kind(*on_rank(rank, first.reason, first.way_out))

    def _raise_if_crashed(self, error: Any, plan: Plan, results: object, waits: bool) -> None:
        """Raise a `UsersError` if CUDA has crashed.

        Without `waits`, the GPU is not waited for, and only a crash that is already known counts.
        """
        stream = torch.cuda.current_stream(self.device) if self.device is not None else None
        if not (waits or health.known_crash(stream)) or not (crash := health.crash(self.device)):
            return
        python_private.leak((results, error))
        error = error if isinstance(error, Exception) else crash
        if plan.delays:
            add_note(error, _PROVOKED_CRASH)
        raise UsersError(error)

    def _undo(self, logged: Logged) -> None:
        """Roll a replay back, and free the objects that it made.

        Their finalizers count as part of the replay, and are rolled back too.
        """
        if health.crash(self.device) is not None:
            python_private.leak((self, logged, self.snapshot.restore_python()))
            return
        self.snapshot.displaced.append(logged.copy())
        logged.clear()
        for _ in range(_MOST_ROLLBACKS):
            self._restore()
            # Collections are off during a check, and the step may leave cycles.
            if not self._dispose(self.snapshot.displaced.clear, _collect_young):
                break

    def _dispose(self, *releases: Callable[[], object]) -> bool:
        """Free objects under the fence, and return whether a finalizer ran.

        A finalizer that waits for too long is ended.
        """
        with suppress(CannotReplay), self._deadline.counting(0):
            return self.fence.dispose(*releases)
        return True

    def _restore(self) -> None:
        try:
            self.snapshot.restore()
        except Exception as error:
            raise SyncGuardError(
                f"SyncGuard could not undo a replay ({type(error).__name__}: {error}). Training "
                "must not go on from this state: resume from a checkpoint, with SYNCGUARD=off."
            ) from error


def _refusal_for(error: BaseException) -> CannotReplay:
    """Convert an error that a replay raised to the `CannotReplay` that skips the check."""
    if isinstance(error, CannotReplay):
        return error
    if isinstance(error, torch.OutOfMemoryError):
        return CannotReplay(OUT_OF_MEMORY, OUT_OF_MEMORY_WAY_OUT)
    places = [
        f" at {stacks.location(stacks.frame_at(frame, line))}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if stacks.runs_users_code(frame)
    ]
    said = str(error).strip().partition("\n")[0]
    way_out = f"It said{''.join(places[-1:])}: {said!r}. If real steps do not raise it: {GUARD_IT}"
    return StepRaised(f"the step raised {type(error).__name__} in a replay", way_out)


def _clamped(operator: str, args: Arguments, kernel: Kernel) -> Any:
    return kernel(*(RULES[operator].clamp(args) if is_replaying() else args))
