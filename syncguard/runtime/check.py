"""Runs one check, which is a snapshot, the replays of each analysis, and a rollback."""

from __future__ import annotations

import gc
import sys
import time
import traceback
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.base.errors import CannotReplay
from syncguard.cuda import health, zero_free_memory
from syncguard.cuda.recorder import recorder
from syncguard.distributed import collectives, wrappers
from syncguard.distributed.coordinator import StoreCoordinator
from syncguard.findings import RACE_KINDS, SyncGuardError
from syncguard.options import Options
from syncguard.replay.replayer import (
    OUT_OF_MEMORY,
    OUT_OF_MEMORY_WAY_OUT,
    Replayer,
    Surroundings,
)
from syncguard.replay.signals import DeferredSignals
from syncguard.replay.threads import HeldThreads
from syncguard.runtime.adapter import Step
from syncguard.runtime.detector import CheckContext, ReplayAnalysis
from syncguard.runtime.error_boundary import ErrorBoundary
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.publisher import FindingPublisher
from syncguard.runtime.results import AnalysisResult, CheckResult, Hints
from syncguard.state.batch import BatchCopy
from syncguard.state.object_graph import ObjectGraph
from syncguard.state.snapshot import Snapshot, graph_from, is_inside_autocast

_MAX_WRITER_WAIT_S = 0.25
_CHECKING = "Checking step {}: it is replayed a few times and undone, and then runs for real."
_SHARED_CASTS = (
    "the step trains compiled code inside the loop's autocast block",
    "A rollback would drop casts that steps share there. Enter autocast inside the step.",
)
_PROFILING = ("a profiler is running", "Checks go on once it has stopped.")


@dataclass
class Check:
    """A check snapshots a step's state, has each analysis run replays, and rolls the state back."""

    step: Step
    loop: LoopState
    options: Options
    boundary: ErrorBoundary
    publisher: FindingPublisher
    _device: torch.device | None = None

    def run(self, batch: Any, signals: DeferredSignals) -> CheckResult:
        result = CheckResult(batch, time.perf_counter())
        self.loop.checks += 1
        self.boundary.notify("before_check", self.loop, self.step, batch)
        self.boundary.notify("before_sync", self.loop)
        try:
            self._run(result, signals)
        except Exception:
            result.may_wait_for_gpu, result.graph = False, None
            self.boundary.notify("after_check", self.loop, self.step, result)
            raise
        self.loop.has_race |= any(finding.kind in RACE_KINDS for finding in result.findings)
        for findings in self.boundary.notify("after_check", self.loop, self.step, result):
            result.analyses.append(AnalysisResult(tuple(findings)))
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
            # This starts a thread. Any sooner, a writer could use that time to finish unseen.
            with self.publisher.announcing(_CHECKING.format(self.step.number)):
                gc.collect(0)  # or the finalizer of a real object would be taken for a replay's
                threads.hold()
                with adapter.replay_context(batch_copy.batch):
                    on_replay = partial(self.boundary.notify, "before_replay")
                    around = Surroundings(
                        signals, threads, step_seconds, on_replay, adapter.has_real_steps
                    )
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
        with self.boundary.meter.timing(None):
            if not health.becomes_idle():
                raise CannotReplay(health.NOT_IDLE, health.NOT_IDLE_WAY_OUT)
        result.may_wait_for_gpu = True
        self.boundary.notify("after_sync")
        result.started_at = time.perf_counter()  # until now, that was the real steps' time

    def _let_a_writer_show(self, batch_copy: BatchCopy, result: CheckResult) -> None:
        until = result.started_at + min(0.02 + self.loop.schedule.step_seconds, _MAX_WRITER_WAIT_S)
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
        if trains and graph.compiled and is_inside_autocast():
            raise CannotReplay(*_SHARED_CASTS)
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
            hints = hints_for(loop, self.boundary)
            check = CheckContext(loop, self.options, replayer, batch_copy, hints, result.analyses)
            self._analyze(check, result)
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
        """Zero the memory that the replays and the snapshot have used, which is free by now."""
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


def hints_for(loop: LoopState, boundary: ErrorBoundary) -> Hints:
    """Return the hints of the first observer that has any for this loop."""
    return next(iter(boundary.notify("hints", loop)), Hints())


def _is_profiling() -> bool:
    """Return whether a profiler is running, in which case the check is skipped.

    A profiler would measure the replays too, and may occupy the profile hook that the fence needs.
    """
    monitoring = getattr(sys, "monitoring", None)
    is_monitored = monitoring is not None and monitoring.get_tool(monitoring.PROFILER_ID)
    in_python = is_monitored or sys.getprofile() is not None
    return bool(in_python or torch_private.is_profiling() or recorder.is_lent_to_proton)
