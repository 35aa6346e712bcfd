"""The run loop: runs real steps, calls the detectors around them, and now and then checks one."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from syncguard import options as settings
from syncguard.base.errors import CannotReplay, UsersError
from syncguard.base.patching import no_collections
from syncguard.base.process import is_replaying, process
from syncguard.cuda.native import own_work
from syncguard.options import Options
from syncguard.replay.signals import DeferredSignals
from syncguard.runtime.adapter import LoopAdapter, Step, loss_in
from syncguard.runtime.check import Check, CheckResult
from syncguard.runtime.detector import Detector, Run, StepObserver
from syncguard.runtime.error_boundary import ErrorBoundary
from syncguard.runtime.loop_state import CheckRequest, LoopState
from syncguard.runtime.publisher import FindingPublisher

_CHECKS, _EVERYTHING = "checks", "checks and reports"
_APART = CannotReplay(
    "the ranks did not reach the step together", "A loop is checked only if all ranks run it."
)


class Monitor:
    """One guard's. An adapter calls `start_loop`, `batch_fetched`, `run_step` and `end_loop`."""

    def __init__(
        self, options: Options, name: str, make_detectors: Callable[[], Iterable[Detector]]
    ) -> None:
        """`name` is the same for this guard on every rank."""
        self.options = options
        self.enabled = settings.switch() is not False
        self.publisher = FindingPublisher(options)
        self.resumed: dict[str, Any] = {}
        """What a checkpoint held."""
        self.name = name
        self._make_detectors = make_detectors
        self.loops: dict[str, LoopState] = {}
        self._boundary = ErrorBoundary(self.publisher)
        self._run: Run | None = None
        self._last_loop: LoopState | None = None
        self.forget_model()

    def forget_model(self) -> None:
        """The model is about to move, so the detectors' copies of it fit no more."""
        if self._run is None:
            detectors = self._make_detectors()
            self._boundary.use(each for each in detectors if each.part not in self.options.disable)

    def start_afresh(self, same_model: bool) -> None:
        """Another fit gets early checks of its own. Another model has its own noise and races."""
        for name in self.loops.keys() - (self._run.loops if self._run else ()):
            self.loops[name].restart(same_model)

    @property
    def gpu_has_failed(self) -> bool:
        return self._boundary.gpu_has_failed

    def _running(self, adapter: LoopAdapter) -> LoopState | None:
        """A loop is not watched inside another guard's replay."""
        is_watched = self.enabled and self._run is not None and not is_replaying()
        return self._run.loops.get(adapter.name) if is_watched and self._run else None

    def _guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        """For each call by an adapter. A failure that belongs to no part disables the guard."""
        was_own = own_work(True)
        try:
            result = self._boundary.call(_EVERYTHING, action, *args)
        except UsersError as carrier:
            users = carrier.error
        else:
            if self._boundary.disabled:
                self._after_failure()
            return result
        finally:
            own_work(was_own)
        raise users

    def _after_failure(self) -> None:
        disabled = self._boundary.disabled
        if reason := disabled.get(_CHECKS) or disabled.get(_EVERYTHING):
            for loop in self.loops.values():
                loop.disable_checks(reason)
        if _EVERYTHING in disabled and self.enabled:
            self.enabled = False
            self._close_observers(gpu_idle=False)

    def prepare(self) -> None:
        """Before the loaders of a run are started. `end_loop` undoes it."""
        if self.enabled and not is_replaying():
            self._guarded(self._boundary.notify, "prepare")

    def start_loop(self, adapter: LoopAdapter, dirpath: Path | None) -> None:
        """A loop is about to fetch its first batch. Calling it again does nothing."""
        if self.enabled and self._running(adapter) is None and not is_replaying():
            self._guarded(self._start_loop, adapter, dirpath)

    def _start_loop(self, adapter: LoopAdapter, dirpath: Path | None) -> None:
        if adapter.name not in self.loops:
            self.loops[adapter.name] = LoopState(adapter, self.options, self.name)
            levels = self.resumed.get("noise", {}).get(adapter.name, {})
            self.loops[adapter.name].noise.levels.update(levels)
            orders = self.resumed.get("epochs", {}).get(adapter.name, {})
            self.loops[adapter.name].epoch_orders.update(orders)
        loop = self.loops[adapter.name]
        loop.start(adapter)
        if self._run is None:
            rank = loop.coordinator.rank
            self._run = self._boundary.run = Run(self.options, self.publisher, dirpath, rank)
        run = self._run
        run.loops[adapter.name] = loop
        self.publisher.start_loop(run, loop)
        started = time.perf_counter()
        self._boundary.notify("start_loop", run, loop)
        self.publisher.charge(loop, time.perf_counter() - started)

    def batch_fetched(self, step: Step, batch: Any) -> None:
        """The loader's batch, before hooks or handlers get it."""
        if (loop := self._running(step.adapter)) is not None:
            self._guarded(self._boundary.notify, "batch_fetched", loop, step, batch)

    def between_batches(self, adapter: LoopAdapter) -> None:
        if (loop := self._running(adapter)) is not None:
            self._guarded(self._boundary.notify, "between_batches", loop)

    def run_step(self, step: Step, batch: Any) -> Any:
        try:
            batch = self.enter(step, batch)
            output = step.run(batch)
            self.leave(step, batch, output)
            return output
        except BaseException as error:
            if not is_replaying():
                self._on_error(error)
            raise

    def enter(self, step: Step, batch: Any) -> Any:
        """The first half of `run_step`. Returns the batch that the real step is to get."""
        if (loop := self._running(step.adapter)) is None:
            return batch
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return batch
        step.watched = True
        result = self._guarded(self._before_step, loop, step, batch)
        return batch if result is None else result.batch

    def leave(self, step: Step, batch: Any, output: object = None) -> None:
        if step.watched and (loop := self._running(step.adapter)) is not None:
            loop.finished(time.perf_counter())
            step.loss = loss_in(output) if step.adapter.loop == "train" else None
            self._guarded(self._boundary.notify, "after_step", loop, step, batch)
            step.loss = None

    def _before_step(self, loop: LoopState, step: Step, batch: Any) -> CheckResult | None:
        assert self._run is not None
        self._run.step = step
        self.publisher.count_step(loop)
        loop.arrived(time.perf_counter(), follows_on=self._last_loop is loop)
        self._last_loop = loop
        self._boundary.notify("before_step", loop, step, batch)
        result = None
        if loop.is_due(step):
            result = self._boundary.call(_CHECKS, self._check_if_agreed, loop, step, batch)
        self._boundary.notify("step_starts", loop, step, batch if result is None else result.batch)
        loop.started_at = time.perf_counter()
        return result

    def _check_if_agreed(self, loop: LoopState, step: Step, batch: Any) -> CheckResult | None:
        publisher, schedule = self.publisher, loop.schedule
        if not loop.rendezvous():
            publisher.skipped(_APART, loop.coordinator.rank)
            schedule.rest()
            return None
        if "replays" in self.options.disable:  # the ranks still meet, to act on findings together
            publisher.log_progress(step, 0.0)
            schedule.rest()
            publisher.act(step, publisher.exchange(loop, step, []))
            return None
        by_budget = step.due is None and loop.check_request is not CheckRequest.NOW
        own = [schedule.steps_to_wait(), schedule.steps_to_rest() * loop.is_cleared]
        waits, rests = zip(*loop.coordinator.share(own if by_budget else [0, 0]), strict=True)
        if wait := max(waits) or min(rests):
            if not max(waits):
                publisher.log_progress(step, 0.0)
            schedule.postpone(wait)
            publisher.act(step, publisher.exchange(loop, step, []))
            return None
        # A collection could free a tensor in the middle of a driver call. A snapshot's many small
        # objects would also bring on a full one, which can take longer than the check.
        with DeferredSignals(UsersError.carrying) as signals, process.one_check, no_collections():
            result = Check(step, loop, self.options, self._boundary).run(batch, signals)
            publisher.account(result, loop, self.loops.values())
            bugs = publisher.exchange(loop, step, result.findings)
            publisher.log_progress(step, time.perf_counter() - result.started_at)
            schedule.checked(time.perf_counter() - result.started_at, result.may_pass_soon)
        with UsersError.carrying():
            step.adapter.on_check()
        publisher.act(step, bugs)
        return result

    def check_only(self, step: Step, batch: Any, dirpath: Path | None) -> None:
        """A run of one step, which is checked and never really run."""
        step.adapter.has_real_steps = False
        self.start_loop(step.adapter, dirpath)
        try:
            if (loop := self._running(step.adapter)) is not None:
                self._guarded(self._before_step, loop, step, batch)
        except BaseException as error:
            self.end_loop(error=error)
            raise
        self.end_loop()

    def end_loop(
        self, adapter: LoopAdapter | None = None, error: BaseException | None = None
    ) -> None:
        """A loop has ended, or all have. Raises CUDA's error if the last steps crashed."""
        running = self._run.loops.values() if self._run and not is_replaying() else ()
        loops = [loop for loop in running if adapter is None or loop.adapter.name == adapter.name]
        if not loops:
            if self._run is None and adapter is None:
                self._close_observers(gpu_idle=False)
            return
        try:
            if error is not None:
                self._on_error(error)
            elif self.enabled:
                self._guarded(self._finish, loops)
        except BaseException as late:
            error = late
            self._on_error(late)
            raise
        finally:
            self._close([loop.adapter for loop in loops], gpu_idle=error is None)
        if self._run is not None and error is None:
            self.between_batches(next(iter(self._run.loops.values())).adapter)

    def _finish(self, loops: list[LoopState]) -> None:
        self._boundary.notify("end_loop", loops)
        for loop in loops:
            if loop.coordinator.size > 1 and loop.has_met and loop.is_checked:
                self._boundary.call(_CHECKS, self._exchange_at_the_end, loop)

    def _exchange_at_the_end(self, loop: LoopState) -> None:
        if self._run and (step := self._run.step) and loop.rendezvous(at_the_end=True):
            bugs = self.publisher.exchange(loop, step, [])
            if self.options.on_finding == "raise":
                self.publisher.act(step, bugs)

    def pause(self, adapter: LoopAdapter) -> None:
        """Undo every patch after an error that the loop may carry on from."""
        if not is_replaying():
            self._close([adapter], gpu_idle=False)

    def _close(self, adapters: list[LoopAdapter], gpu_idle: bool) -> None:
        self._last_loop = None
        if (run := self._run) is None:
            return
        for adapter in adapters:
            if (loop := run.loops.pop(adapter.name, None)) is not None:
                loop.coordinator.announce(None)
        if not run.loops:
            self._run = self._boundary.run = None
            self._close_observers(gpu_idle)
            self.publisher.close(run)
            for loop in self.loops.values():
                loop.forget_step()

    def _close_observers(self, gpu_idle: bool) -> None:
        for observer in self._boundary.enabled(StepObserver):
            with suppress(Exception):
                observer.close(gpu_idle)

    def _on_error(self, error: BaseException) -> None:
        """An error is on its way out of the loop. This adds none of its own."""
        for observer in self._boundary.enabled(StepObserver) if self._run else ():
            try:
                observer.on_error(error)
            except Exception as own:
                self.publisher.tell_failure(f"its {observer.name} could not look at the error", own)
