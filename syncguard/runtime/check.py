"""One check: snapshot, replays, rollback."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.base.errors import CannotReplay
from syncguard.cuda import health, zero_free_memory
from syncguard.detectors.host_syncs.detector import HostSyncDetector
from syncguard.detectors.races.search import RaceHistory, Search
from syncguard.distributed import collectives, wrappers
from syncguard.distributed.collectives import RankMemory
from syncguard.distributed.coordinator import Coordinator, StoreCoordinator
from syncguard.findings import Finding
from syncguard.options import Options
from syncguard.replay.operator_trace import OperatorTrace, trace_operators
from syncguard.replay.plan import Plan, Trace
from syncguard.replay.replayer import OUT_OF_MEMORY, Replayer, Surroundings
from syncguard.replay.signals import DeferredSignals
from syncguard.replay.threads import HeldThreads
from syncguard.runtime.adapter import Step
from syncguard.state.batch import BatchCopy
from syncguard.state.object_graph import ObjectGraph
from syncguard.state.placement import Placer
from syncguard.state.snapshot import Snapshot, graph_from

_LONGEST_WATCH_S = 0.25
_PROFILING = ("a profiler is running", "Checks go on once it has stopped.")


@dataclass
class LoopMemory:
    """What one loop's checks hand on to the next."""

    history: RaceHistory = field(default_factory=RaceHistory)
    syncs: HostSyncDetector = field(default_factory=HostSyncDetector)
    ranks: RankMemory = field(default_factory=RankMemory)
    has_run: bool = False
    placer: Placer = field(default_factory=Placer)
    races_per_check: int = 1
    """A loop leaves a second race to its next check."""


@dataclass
class Result:
    batch: Any
    """For the real step: the loader's, or the saved copy if someone has since written to that."""
    skipped: CannotReplay | None = None
    may_wait_for_gpu: bool = True
    """False where it may be busy with another rank until the next step."""
    findings: list[Finding] = field(default_factory=list)
    changed_fields: list[str] = field(default_factory=list)
    operator_trace: OperatorTrace | None = None
    trace: Trace = field(default_factory=Trace)
    method: str = ""
    values: int = 0
    snapshot_bytes: int = 0
    graph: ObjectGraph | None = None


@dataclass
class Check:
    step: Step
    options: Options
    memory: LoopMemory
    coordinator: Coordinator
    wants_operator_trace: bool
    on_replay: Callable[[Plan], None]
    on_idle: Callable[[], None]
    step_seconds: float
    probes_loader: bool
    _device: torch.device | None = None

    def run(self, batch: Any, signals: DeferredSignals) -> Result:
        result, batch_copy, threads = Result(batch), None, HeldThreads(self.options.exclude)
        watched_until = 0.0
        try:
            self._wait_for_earlier_steps(result)
            if _is_profiling():
                raise CannotReplay(*_PROFILING)
            watched_until = time.perf_counter() + min(0.02 + self.step_seconds, _LONGEST_WATCH_S)
            batch_copy = BatchCopy(batch)
            if reason := self.step.adapter.skip_reason():
                raise CannotReplay(reason)
            if threads.are_at_work:  # once they are held, they cannot refill the batch
                _let_a_writer_show(batch_copy, watched_until)
            threads.hold()
            with self.step.adapter.replay_context(batch_copy.batch):
                around = Surroundings(signals, threads, self.step_seconds, self.on_replay)
                self._replay(batch_copy, around, result)
            self.coordinator.share(
                True
            )  # or a rank that skips after its last replay would be alone
        except CannotReplay as skip:
            result.skipped = CannotReplay(skip.reason, skip.way_out)  # without its traceback
        except torch.OutOfMemoryError:
            result.skipped = CannotReplay(OUT_OF_MEMORY, "Later snapshots go to the host.")
        finally:
            ran_out = result.skipped is not None and result.skipped.reason == OUT_OF_MEMORY
            self.memory.placer.gpu_is_full |= ran_out
            try:
                if result.may_wait_for_gpu:
                    self._leave_nothing_behind(ran_out)
            finally:
                threads.release()
        if result.skipped:
            self.coordinator.skip(result.skipped)
        if batch_copy is not None:
            if result.skipped and self.probes_loader:
                _let_a_writer_show(batch_copy, watched_until)
            self._look_at_batch(batch_copy, result)
        return result

    def _wait_for_earlier_steps(self, result: Result) -> None:
        if (
            isinstance(self.coordinator, StoreCoordinator)
            and not self.memory.ranks.has_counted_hosts
        ):
            self.memory.ranks.has_counted_hosts = True
            self.coordinator.count_neighbours()
        result.may_wait_for_gpu = False
        if collectives.are_in_flight(self.coordinator, self.memory.ranks):
            raise CannotReplay(collectives.IN_FLIGHT, collectives.IN_FLIGHT_WAY_OUT)
        if not health.becomes_idle():
            raise CannotReplay(health.NOT_IDLE, health.NOT_IDLE_WAY_OUT)
        result.may_wait_for_gpu = True
        self.on_idle()

    def _look_at_batch(self, batch_copy: BatchCopy, result: Result) -> None:
        with suppress(torch.OutOfMemoryError):
            changed = result.changed_fields or batch_copy.changed_fields()
            result.batch = (
                batch_copy.batch if changed and not batch_copy.has_signals else result.batch
            )
            result.changed_fields = [] if batch_copy.has_signals else changed

    def _graph(self, batch_copy: BatchCopy, threads: HeldThreads) -> ObjectGraph:
        adapter, options = self.step.adapter, self.options
        roots = {**adapter.roots(), "loggers": adapter.loggers(), "batch": batch_copy.batch}
        graph = graph_from(roots, options.watch, options.exclude)
        if threads.have_any_of(graph.locks):
            threads.hold_again_without(graph.locks)
            graph = graph_from(roots, options.watch, options.exclude)
        return graph

    def _replay(self, batch_copy: BatchCopy, around: Surroundings, result: Result) -> None:
        adapter, memory = self.step.adapter, self.memory
        result.graph = graph = self._graph(batch_copy, around.threads)
        trains = adapter.loop == "train" or (adapter.guesses_loop and not memory.has_run)
        if reason := wrappers.skip_reason(graph.modules, trains):
            raise CannotReplay(reason)
        collectives.wait_for_earlier(graph.collectives)
        snapshot = Snapshot(graph, batch_copy, memory.placer)
        replayer = Replayer(self.step, batch_copy, snapshot, self.coordinator, memory.ranks, around)
        try:
            replayer.start(
                any(self.coordinator.share(not memory.has_run)), memory.history.pinned_blocks
            )
            self._device, result.method = replayer.device, replayer.method
            self._search(replayer, batch_copy, result)
            result.snapshot_bytes = snapshot.device_bytes
        finally:
            replayer.close()
            wrappers.recover(graph.modules, replayer.cut_short)

    def _search(self, replayer: Replayer, batch_copy: BatchCopy, result: Result) -> None:
        for _ in range(self.memory.races_per_check):
            search = Search(replayer, self.memory.history, self.options.provoke)
            if (finding := search.run()) is None:
                break
            result.findings.append(finding)
        result.trace, result.values = search.normal.trace, len(search.normal.values.names)
        lists_syncs = self.memory.syncs.has_news(search.normal.trace)
        result.changed_fields = batch_copy.changed_fields()
        if any(
            self.coordinator.share(
                lists_syncs or self.wants_operator_trace or bool(result.changed_fields)
            )
        ):
            result.operator_trace = trace_operators(replayer, batch_copy, self.memory.history)
        if result.operator_trace is not None and lists_syncs:
            result.findings += self.memory.syncs.list(
                result.operator_trace, search, replayer, self.memory.history, self.options.provoke
            )

    def _leave_nothing_behind(self, ran_out: bool) -> None:
        """The snapshot is gone by now, so that its memory is scrubbed with the rest."""
        if health.crash(self._device) is not None:
            return
        if ran_out:
            gc.collect()
            torch.cuda.empty_cache()
        elif self._device is not None:
            with suppress(torch.OutOfMemoryError):
                zero_free_memory.zero(self._device, self.memory.history.pinned_blocks)
            zero_free_memory.release_growth(self._device)


def _let_a_writer_show(batch_copy: BatchCopy, until: float) -> None:
    if batch_copy.fields and not batch_copy.has_signals:
        time.sleep(max(0.0, until - time.perf_counter()))


def _is_profiling() -> bool:
    """Its profile would count the replays, and the fence needs the place of a profile function."""
    monitoring = getattr(sys, "monitoring", None)
    is_monitored = monitoring is not None and monitoring.get_tool(monitoring.PROFILER_ID)
    return bool(is_monitored or sys.getprofile() is not None or torch_private.is_profiling())
