"""Runs real steps, with checks, probes and crash records around them. Adapters drive it."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from syncguard import options as settings
from syncguard.base.errors import CannotReplay, GuardDisabled
from syncguard.base.patching import no_collections
from syncguard.base.process import is_replaying, one_check
from syncguard.cuda import health
from syncguard.detectors.crashes.batch_backup import BatchBackup
from syncguard.detectors.crashes.weight_backup import WeightBackup
from syncguard.detectors.dataloader import prober
from syncguard.detectors.emergencies import Emergencies
from syncguard.distributed import wrappers
from syncguard.findings import Finding, SyncGuardError
from syncguard.options import Options
from syncguard.replay.signals import DeferredSignals
from syncguard.runtime.adapter import LoopAdapter, Step, UsersError
from syncguard.runtime.check import Check, Result
from syncguard.runtime.loop_state import APART, LoopState
from syncguard.runtime.publisher import FindingPublisher
from syncguard.runtime.routine import Routine

_RACES_IN_ONE_CHECK = 3


class Monitor:
    def __init__(self, options: Options, name: str) -> None:
        """`name` is the same for this guard on every rank."""
        self.options, self._name = options, name
        self.enabled = settings.switch() is not False
        self.publisher = FindingPublisher(options)
        self.loops: dict[str, LoopState] = {}
        self.resumed: dict[str, Any] = {}
        """What a checkpoint held."""
        self.weights = WeightBackup()
        """Outlives a run, because an evaluator starts one after every epoch."""
        self._active: dict[str, LoopAdapter] = {}
        self._emergencies: Emergencies | None = None
        self._dirpath: Path | None = None
        self._last_loop: LoopState | None = None
        self._routine: Routine | None = None
        self._backup: BatchBackup | None = None
        self._clock = 0.0
        self._summarised: object = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a spawned process gets, starts with no run open."""
        emptied = dict.fromkeys(("_emergencies", "_last_loop", "_routine", "_backup"))
        return {**vars(self), **emptied, "loops": {}, "_active": {}, "weights": WeightBackup()}

    @property
    def _coverage(self) -> Any:
        return self.publisher.report._coverage

    def begin(self, adapter: LoopAdapter, dirpath: Path | None) -> None:
        """A loop is about to fetch its first batch. Calling it again does nothing."""
        if self.enabled and adapter.name not in self._active and not is_replaying():
            self._contained(self._begin, adapter, dirpath)

    def _begin(self, adapter: LoopAdapter, dirpath: Path | None) -> None:
        if adapter.name not in self.loops:
            self.loops[adapter.name] = LoopState(adapter, self.options, self._name, self._settle)
            levels = self.resumed.get("noise", {}).get(adapter.name, {})
            self.loops[adapter.name].memory.history.noise.levels.update(levels)
        loop = self.loops[adapter.name]
        loop.begin(adapter)
        if not self._active:
            self._dirpath, self._clock = dirpath, time.perf_counter()
        self._active[adapter.name] = adapter
        loggers = {id(each): each for active in self._active.values() for each in active.loggers()}
        self.publisher.reporter.open(self._dirpath, list(loggers.values()), loop.coordinator.rank)
        if self._emergencies is None:
            place = (self._dirpath, loop.coordinator.rank)
            self._emergencies = Emergencies(self.options, self.publisher, self.weights, *place)
            self._emergencies.adapters = self._active
        started = time.perf_counter()
        self._emergencies.start_recording(adapter)
        loop.schedule.charge(time.perf_counter() - started)
        if (reason := adapter.skip_reason()) and loop.coordinator.rank == 0:
            self.publisher.tell(
                f"No {adapter.loop} step will be replayed: {reason}. Crashes, hangs and the loader "
                "are still watched."
            )
            self.publisher.told.add(reason)

    def start_afresh(self, same_model: bool) -> None:
        """Another fit gets early checks of its own. Another model has its own noise and races."""
        for name in self.loops.keys() - self._active.keys():
            self.loops[name].restart(same_model)

    def end(self, adapter: LoopAdapter | None = None, error: BaseException | None = None) -> None:
        """A loop has ended, or all have. Raises CUDA's error if the last steps crashed."""
        names = [name for name in self._active if adapter is None or name == adapter.name]
        if not names or is_replaying():
            return
        try:
            if error is not None:
                self.failed(error)
            else:
                self._finish(names)
        except BaseException as late:
            error = late
            self.failed(late)
            raise
        finally:
            self._close(names, idle=error is None)

    def _finish(self, names: list[str]) -> None:
        prober.end_others()
        emergencies = self._emergencies
        recorder = emergencies.recorder if emergencies else None
        if recorder and (crash := health.crash(recorder.device)):
            raise crash
        for name in names if emergencies and emergencies.step else ():
            loop = self.loops[name]
            if self.enabled and loop.coordinator.size > 1 and loop.has_met:
                self._contained(self._meet_at_the_end, loop)

    def _meet_at_the_end(self, loop: LoopState) -> None:
        assert self._emergencies is not None and self._emergencies.step is not None
        if loop.rendezvous(" end"):
            step = self._emergencies.step
            bugs = self.publisher.exchange(loop, step, [])
            if self.options.on_finding == "raise":
                self.publisher.act(step, bugs)

    def _close(self, names: list[str], idle: bool) -> None:
        for name in names:
            self._active.pop(name, None)
        self._last_loop = self._routine = None
        if self._active or self._emergencies is None:
            return
        emergencies, self._emergencies, self._backup = self._emergencies, None, None
        with suppress(Exception):
            emergencies.close(idle)
        self._tick()
        report = self.publisher.report
        news = (report.checks, len(report.findings), dict(report.skipped))
        quiet = self.publisher.silent or news == self._summarised  # evaluators end every epoch
        self.publisher.reporter.close(
            emergencies.step.logger_step if emergencies.step else 0, quiet
        )
        self._summarised = news

    def pause(self, adapter: LoopAdapter) -> None:
        """Undo every patch after an error that the loop may carry on from."""
        if not is_replaying():
            self._close([adapter.name], idle=False)

    def keep(self, adapter: LoopAdapter, batch: Any) -> None:
        """The loader's batch, before the framework moves it to the device."""
        if is_replaying():
            return
        if self._routine is not None and self._routine.adapter is adapter:
            self._backup = self._routine.keep(batch)
        elif self.enabled and adapter.name in self._active:
            self._contained(self._keep, self.loops[adapter.name], batch, False)

    def _keep(self, loop: LoopState, batch: Any, due: bool) -> None:
        if self._emergencies is not None and self._emergencies.recorder is not None:
            in_stream = due or loop.prober.is_active
            backups = self._emergencies.recorder.backups
            self._backup = backups.keep(batch, loop, loop.schedule.step_seconds, in_stream)

    def run(self, step: Step, batch: Any) -> Any:
        try:
            routine = self._routine
            if routine is not None and routine.enter(step, batch, self._backup):
                self._backup = None
            else:
                routine, batch = None, self.enter(step, batch)
            output = step.run(batch)
            if routine is not None and routine is self._routine:
                routine.leave()
            else:
                self.leave(step, batch)
            return output
        except BaseException as error:
            if not is_replaying():
                self.failed(error)
            raise

    def enter(self, step: Step, batch: Any) -> Any:
        """A batch has arrived. Returns the batch that the real step is to get.

        A step is not watched inside another guard's replay, nor while a CUDA graph captures it.
        """
        if not self.enabled or step.adapter.name not in self._active or is_replaying():
            return batch
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return batch
        step.watched, loop = True, self.loops[step.adapter.name]
        return (self._contained(self._before, loop, step, batch) or (batch,))[0]

    def leave(self, step: Step, batch: Any) -> None:
        if step.watched and self.enabled and step.adapter.name in self._active:
            self._contained(self._after, self.loops[step.adapter.name], step, batch)

    def check_only(self, step: Step, batch: Any, dirpath: Path | None) -> None:
        """A run of one step, which is checked and never really run."""
        self.begin(step.adapter, dirpath)
        try:
            if self.enabled and step.adapter.name in self._active:
                loop = self.loops[step.adapter.name]
                loop.prober.silence()
                loop.memory.races_per_check = (
                    _RACES_IN_ONE_CHECK if loop.coordinator.size == 1 else 1
                )
                self._contained(self._before, loop, step, batch)
        except BaseException as error:
            self.end(error=error)
            raise
        self.end()

    def _before(self, loop: LoopState, step: Step, batch: Any) -> tuple[Any]:
        emergencies = self._emergencies
        assert emergencies is not None
        emergencies.step = step
        now = time.perf_counter()
        emergencies.progress = (now, True)
        self.publisher.report._coverage.steps += 1
        loop.arrived(now, follows_on=self._last_loop is loop)
        self._last_loop, self._routine = loop, None
        prober.end_others(loop.prober)
        if probing := loop.prober.is_active:
            loop.prober.arrive(step, batch)
        due = loop.is_due(step)
        if emergencies.recorder is None:
            emergencies.start_recording(step.adapter)
        if emergencies.recorder is not None:
            if self._backup is None:
                self._keep(loop, batch, due)
            backup, self._backup = self._backup, None
            emergencies.recorder.start_step(step, backup)
            emergencies.recorder.review(loop.schedule.step_seconds)
        result = self._check_if_agreed(loop, step, batch) if due else None
        batch = batch if result is None else result.batch
        if probing or due:
            self._publish_probes(loop, step)
            loop.prober.start(step, batch)
            now = time.perf_counter()
        loop.started_at = now
        return (batch,)

    def _after(self, loop: LoopState, step: Step, batch: Any) -> None:
        assert self._emergencies is not None
        loop.finished(now := time.perf_counter())
        if self._emergencies.recorder is not None:
            self._emergencies.recorder.finish_step()
        if loop.prober.is_active:
            loop.prober.leave(batch)
            self._publish_probes(loop, step)
            now = time.perf_counter()
        self._emergencies.progress = (now, False)
        if self._last_loop is loop and (steps := loop.routine_steps(step)):
            parts = self._emergencies, self._coverage, self._contain
            self._routine = Routine(step.adapter, loop, steps, *parts)

    def _publish_probes(self, loop: LoopState, step: Step) -> None:
        self._coverage.probes = sum(each.prober.completed for each in self.loops.values())
        findings, loop.prober.findings = loop.prober.findings, []
        if findings:
            self.publisher.act(step, self.publisher.found_alone(loop, step, findings))

    def _check_if_agreed(self, loop: LoopState, step: Step, batch: Any) -> Result | None:
        loop.prober.make_way()
        if not loop.rendezvous():
            self.publisher.skipped(APART, loop.coordinator.rank)
            loop.schedule.checked(0.0)
            return None
        by_budget = step.due is None and not loop.prober.wants_check
        if wait := max(loop.coordinator.share(loop.schedule.steps_to_wait() if by_budget else 0)):
            loop.schedule.postpone(wait)
            self.publisher.act(step, self.publisher.exchange(loop, step, []))
            return None
        # A collection could free a tensor in the middle of a driver call. A snapshot's many small
        # objects would also bring on a full one, which can take longer than the check.
        with DeferredSignals(UsersError.carrying) as signals, one_check, no_collections():
            result, bugs = self._check(loop, step, batch, signals)
        with UsersError.carrying():
            step.adapter.on_check()
        self.publisher.act(step, bugs)
        return result

    def _check(
        self, loop: LoopState, step: Step, batch: Any, signals: DeferredSignals
    ) -> tuple[Result, list[Finding]]:
        assert self._emergencies is not None
        on_replay, started = self._emergencies.on_replay, time.perf_counter()

        def on_idle() -> None:
            nonlocal started
            self._settle()
            started = time.perf_counter()  # until now, that was the real steps' time

        check = Check(
            step,
            self.options,
            loop.memory,
            loop.coordinator,
            loop.prober.plan_round(batch),
            on_replay,
            on_idle,
            loop.schedule.step_seconds,
            not loop.prober.silenced,
        )
        self._emergencies.is_checking = True
        try:
            result = check.run(batch, signals)
        finally:
            self._emergencies.is_checking = False
        on_replay(None)
        if result.graph is not None and self._emergencies.wants_weights:
            self.weights.refresh(result.graph, step.number)
        result.graph = None
        if loop.memory.history.workarounds or not result.may_wait_for_gpu:
            loop.prober.silence()  # a delay would provoke that race, and a sync would not return
        loop.prober.trace = result.trace
        unseen = bool(result.skipped) or loop.memory.history.watchable is False
        loop.prober.checked(result.operator_trace, result.changed_fields, unseen)
        self.publisher.account(result, self.loops.values(), loop.coordinator.rank)
        bugs = self.publisher.exchange(loop, step, result.findings)
        self._tick()
        self._coverage.check_seconds += time.perf_counter() - started
        self.publisher.reporter.log_progress(step.logger_step)
        is_passing = result.skipped is not None and result.skipped.reason in wrappers.PASSING
        loop.schedule.checked(time.perf_counter() - started, is_passing)
        return result, bugs

    def _tick(self) -> None:
        now = time.perf_counter()
        self._coverage.wall_seconds += now - self._clock
        self._clock = now

    def _settle(self) -> None:
        if self._emergencies is not None and self._emergencies.recorder is not None:
            self._emergencies.recorder.settle()

    def failed(self, error: BaseException) -> None:
        """An error is on its way out of the loop. This adds none of its own."""
        with suppress(Exception):
            prober.end_others(wait=False)
        if self._emergencies is not None:
            try:
                self._emergencies.explain(error)
            except Exception as own:
                self.publisher.tell(f"Could not explain the crash ({own!r}).")

    @property
    def gpu_has_failed(self) -> bool:
        return self._emergencies is not None and self._emergencies.gpu_has_failed()

    def _contained(self, action: Callable[..., Any], *args: Any) -> Any:
        """The guard's own failure makes it stand down. The job's failures pass through."""
        recorder = self._emergencies and self._emergencies.recorder
        try:
            if recorder and recorder.one_of_several and not recorder.is_on_current_device():
                with torch.cuda.device(recorder.device):
                    return action(*args)
            return action(*args)
        except UsersError as carrier:
            users = carrier.error
        except SyncGuardError:
            raise
        except (Exception, CannotReplay) as error:
            self._contain(error)
            return None
        raise users

    def _contain(self, error: BaseException) -> None:
        if self.gpu_has_failed or _cannot_start_on_gpu(error):
            raise error
        self.enabled, self._routine = False, None
        reason = (
            str(error) if isinstance(error, GuardDisabled) else f"{type(error).__name__}: {error}"
        )
        self._coverage.stood_down = reason
        self.publisher.tell(
            f"SyncGuard has failed and checks nothing more ({reason}). The job carries on."
        )
        for loop in self.loops.values():
            with suppress(Exception):
                loop.coordinator.disable(reason)
        with suppress(Exception):
            prober.end_others()
        if self._emergencies is not None:
            with suppress(Exception):
                self._emergencies.close(idle=False)


def _cannot_start_on_gpu(error: BaseException) -> bool:
    """The GPU failed before this guard began to record. Another guard may know why."""
    return isinstance(error, torch.AcceleratorError) and health.crash() is not None
