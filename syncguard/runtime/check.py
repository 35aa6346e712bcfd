"""One check: snapshot, the analyses' replays, rollback."""

from __future__ import annotations

import gc
import sys
import time
import traceback
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from syncguard.base import torch_private
from syncguard.base.errors import CannotReplay
from syncguard.cuda import health, zero_free_memory
from syncguard.cuda.recorder import recorder
from syncguard.distributed import collectives, wrappers
from syncguard.distributed.coordinator import StoreCoordinator
from syncguard.findings import Finding, SyncGuardError
from syncguard.options import Options
from syncguard.replay.operator_trace import OperatorTrace, trace_operators
from syncguard.replay.plan import NORMAL, Trace
from syncguard.replay.replayer import (
    OUT_OF_MEMORY,
    OUT_OF_MEMORY_WAY_OUT,
    Outcome,
    Replayer,
    Surroundings,
)
from syncguard.replay.signals import DeferredSignals
from syncguard.replay.threads import HeldThreads
from syncguard.runtime.adapter import Step
from syncguard.runtime.detector import AnalysisResult, ReplayAnalysis
from syncguard.runtime.loop_state import LoopState
from syncguard.state.batch import BatchCopy
from syncguard.state.object_graph import ObjectGraph
from syncguard.state.snapshot import Snapshot, graph_from

if TYPE_CHECKING:
    from syncguard.runtime.error_boundary import ErrorBoundary

_MAX_WATCH_S = 0.25
_PROFILING = ("a profiler is running", "Checks go on once it has stopped.")


@dataclass
class CheckResult:
    """What a check saw, for the observers and the report."""

    batch: Any
    """For the real step: the loader's, or the saved copy if someone has since written to that."""
    started_at: float
    skipped: CannotReplay | None = None
    may_wait_for_gpu: bool = False
    """False where it may be busy with another rank until the next step."""
    analyses: list[AnalysisResult] = field(default_factory=list)
    changed_fields: list[str] = field(default_factory=list)
    operator_trace: OperatorTrace | None = None
    trace: Trace = field(default_factory=Trace)
    method: str = ""
    values: int = 0
    snapshot_bytes: int = 0
    graph: ObjectGraph | None = None

    @property
    def findings(self) -> list[Finding]:
        return [finding for each in self.analyses for finding in each.findings]

    @property
    def may_pass_soon(self) -> bool:
        return self.skipped is not None and self.skipped.reason in wrappers.PASSING


@dataclass
class CheckContext:
    """What an analysis works with."""

    loop: LoopState
    options: Options
    replayer: Replayer
    batch_copy: BatchCopy
    results: list[AnalysisResult]
    """What is added here is kept even if the rest of the check is skipped."""
    latest_normal: Outcome | None = None
    """An analysis that runs a normal replay of its own leaves it here for the others."""
    reference: Outcome | None = None
    """This is the synchronized replay that the search for races compared the others with."""
    traced: list[OperatorTrace | None] = field(default_factory=list)

    def normal(self) -> Outcome:
        self.latest_normal = self.latest_normal or self.replayer.replay(NORMAL, compare=())
        return self.latest_normal

    def operator_trace(self, wanted: bool) -> OperatorTrace | None:
        """All ranks call this together. It costs one replay, once any of them wants it."""
        if not self.traced and any(self.loop.coordinator.share(wanted)):
            self.traced.append(trace_operators(self.replayer, self.batch_copy))
        return self.traced[0] if self.traced else None


@dataclass
class Check:
    """Prepares a step for replays, has each analysis run them, and puts everything back."""

    step: Step
    loop: LoopState
    options: Options
    boundary: ErrorBoundary
    _device: torch.device | None = None

    def run(self, batch: Any, signals: DeferredSignals) -> CheckResult:
        result = CheckResult(batch, time.perf_counter())
        self.loop.checks += 1
        self.boundary.notify("before_check", self.loop, self.step, batch)
        try:
            self._run(result, signals)
        except Exception:
            result.may_wait_for_gpu, result.graph = False, None
            self.boundary.notify("after_check", self.loop, self.step, result)
            raise
        self.boundary.notify("after_check", self.loop, self.step, result)
        result.graph = None
        return result

    def _run(self, result: CheckResult, signals: DeferredSignals) -> None:
        adapter, step_seconds = self.step.adapter, self.loop.schedule.step_seconds
        threads = HeldThreads(self.options.exclude)
        batch_copy = None
        try:
            self._wait_for_earlier_steps(result)
            if _is_profiling():
                raise CannotReplay(*_PROFILING)
            batch_copy = BatchCopy(result.batch)
            if reason := adapter.skip_reason():
                raise CannotReplay(reason)
            if threads.are_at_work:  # once they are held, they cannot refill the batch
                self._let_a_writer_show(batch_copy, result)
            gc.collect(0)  # or the finalizer of a real object would be taken for a replay's
            threads.hold()
            with adapter.replay_context(batch_copy.batch):
                on_replay = partial(self.boundary.notify, "before_replay")
                around = Surroundings(signals, threads, step_seconds, on_replay)
                self._replay(batch_copy, around, result)
            self.loop.coordinator.share(True)  # or a rank that skips at the very end is alone
        except CannotReplay as skip:
            result.skipped = CannotReplay(skip.reason, skip.way_out)
            traceback.clear_frames(skip.__traceback__)  # they would keep the snapshot in a cycle
            skip.__traceback__ = None
        except torch.OutOfMemoryError:
            result.skipped = CannotReplay(OUT_OF_MEMORY, OUT_OF_MEMORY_WAY_OUT)
        finally:
            try:
                self._leave_nothing_behind(result)
            finally:
                threads.release()
        if result.skipped:
            self.loop.coordinator.skip(result.skipped)
        if batch_copy is not None:
            self._look_at_batch(batch_copy, result)

    def _wait_for_earlier_steps(self, result: CheckResult) -> None:
        coordinator, ranks = self.loop.coordinator, self.loop.replays.ranks
        if isinstance(coordinator, StoreCoordinator) and not ranks.has_counted_hosts:
            ranks.has_counted_hosts = True
            coordinator.count_neighbours()
        if collectives.are_in_flight(coordinator, ranks):
            raise CannotReplay(collectives.IN_FLIGHT, collectives.IN_FLIGHT_WAY_OUT)
        if not health.becomes_idle():
            raise CannotReplay(health.NOT_IDLE, health.NOT_IDLE_WAY_OUT)
        result.may_wait_for_gpu = True
        self.boundary.notify("wait_for_gpu")
        result.started_at = time.perf_counter()  # until now, that was the real steps' time

    def _let_a_writer_show(self, batch_copy: BatchCopy, result: CheckResult) -> None:
        until = result.started_at + min(0.02 + self.loop.schedule.step_seconds, _MAX_WATCH_S)
        if batch_copy.fields and not batch_copy.has_signals:
            time.sleep(max(0.0, until - time.perf_counter()))

    def _look_at_batch(self, batch_copy: BatchCopy, result: CheckResult) -> None:
        if result.skipped and self.options.provoke and self.step.adapter.has_real_steps:
            self._let_a_writer_show(batch_copy, result)
        with suppress(torch.OutOfMemoryError):
            changed = result.changed_fields or batch_copy.changed_fields()
            result.changed_fields = [] if batch_copy.has_signals else changed
            result.batch = batch_copy.batch if result.changed_fields else result.batch

    def _find_state(self, batch_copy: BatchCopy, threads: HeldThreads) -> ObjectGraph:
        adapter, options = self.step.adapter, self.options
        roots = {**adapter.roots(), "loggers": adapter.loggers(), "batch": batch_copy.batch}
        graph = graph_from(roots, options.watch, options.exclude)
        if threads.have_any_of(graph.locks):
            threads.hold_again_without(graph.locks)
            graph = graph_from(roots, options.watch, options.exclude)
        return graph

    def _replay(self, batch_copy: BatchCopy, around: Surroundings, result: CheckResult) -> None:
        adapter, loop = self.step.adapter, self.loop
        result.graph = graph = self._find_state(batch_copy, around.threads)
        trains = adapter.loop == "train" or (adapter.guesses_loop and not loop.has_run)
        if reason := wrappers.skip_reason(graph.modules, trains, loop.schedule.steps - 1):
            raise CannotReplay(reason)
        collectives.wait_for_earlier(graph.collectives)
        with (
            wrappers.first_reductions_refused(graph.modules),
            closing(Snapshot(graph, batch_copy, loop.placer)) as snapshot,
        ):
            self._replay_from(snapshot, batch_copy, around, result)

    def _replay_from(
        self, snapshot: Snapshot, batch_copy: BatchCopy, around: Surroundings, result: CheckResult
    ) -> None:
        loop = self.loop
        replayer = Replayer(self.step, batch_copy, snapshot, loop.coordinator, loop.replays, around)
        try:
            replayer.start(warm_up=any(loop.coordinator.share(not loop.has_run)))
            self._device, result.method = replayer.device, replayer.method
            self._analyze(
                CheckContext(loop, self.options, replayer, batch_copy, result.analyses), result
            )
            result.snapshot_bytes = snapshot.device_bytes
        finally:
            replayer.close()
            wrappers.recover(snapshot.graph.modules, replayer.cut_short)

    def _analyze(self, check: CheckContext, result: CheckResult) -> None:
        for analysis in self.boundary.enabled(ReplayAnalysis):
            try:
                result.analyses.append(analysis.run(check))
            except (torch.OutOfMemoryError, SyncGuardError):
                raise
            except Exception as error:
                if check.replayer.has_failed or self.loop.coordinator.size > 1:
                    raise  # no other analysis could go on, or the ranks would be out of step
                self.boundary.disable(analysis.name, error)
        result.trace, result.values = check.normal().trace, len(check.normal().values.names)
        result.changed_fields = check.batch_copy.changed_fields()
        result.operator_trace = check.operator_trace(bool(result.changed_fields))

    def _leave_nothing_behind(self, result: CheckResult) -> None:
        """The snapshot is gone by now, so that its memory is zeroed with the rest."""
        ran_out = result.skipped is not None and result.skipped.reason == OUT_OF_MEMORY
        self.loop.placer.gpu_is_full |= ran_out
        if not result.may_wait_for_gpu or health.crash(self._device) is not None:
            return
        if ran_out:
            gc.collect()
            torch.cuda.empty_cache()
        elif self._device is not None:
            with suppress(torch.OutOfMemoryError):
                zero_free_memory.zero(self._device, self.loop.replays.pinned_blocks)
            zero_free_memory.release_growth(self._device)


def _is_profiling() -> bool:
    """Its profile would count the replays, and the fence needs the place of a profile function."""
    monitoring = getattr(sys, "monitoring", None)
    is_monitored = monitoring is not None and monitoring.get_tool(monitoring.PROFILER_ID)
    in_python = is_monitored or sys.getprofile() is not None
    return bool(in_python or torch_private.is_profiling() or recorder.is_lent_to_proton)
