"""Runs real steps, calls the detectors around them, and now and then checks a step."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from syncguard import options as settings
from syncguard.base import torch_private
from syncguard.base.errors import CannotReplay, UsersError
from syncguard.base.patching import no_collections
from syncguard.base.process import is_replaying, process
from syncguard.cuda.native import set_own_work
from syncguard.cuda.readings import NumberReader
from syncguard.options import Options
from syncguard.replay.signals import DeferredSignals
from syncguard.runtime.account import Account, Activity, Meter
from syncguard.runtime.adapter import LoopAdapter, Step, loss_in
from syncguard.runtime.check import Check, hints_for
from syncguard.runtime.detector import Detector, StepObserver
from syncguard.runtime.error_boundary import ErrorBoundary
from syncguard.runtime.keeper import RecentStepsKeeper
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.publisher import FindingPublisher
from syncguard.runtime.results import CheckResult
from syncguard.runtime.run import Run
from syncguard.state.object_graph import ObjectGraph

_CHECKS, _EVERYTHING = "checks", "checks and reports"
_STEPS_BETWEEN_IDLE_TESTS = 64
_APART = CannotReplay(
    "the ranks did not reach the step together", "A loop is checked only if all ranks run it."
)


class Monitor:
    """A monitor runs one guard's real steps, detectors and checks, for any framework.

    An adapter calls `start_loop`, `batch_fetched` and `run_step` for each batch, and `end_loop`.
    """

    def __init__(
        self, options: Options, name: str, make_detectors: Callable[[], Iterable[Detector]]
    ) -> None:
        """Make a monitor whose `name` is the same on every rank."""
        self.options = options
        self.enabled = settings.switch() is not False
        self.publisher = FindingPublisher(options)
        self.resumed: dict[str, Any] = {}
        """This is the guard's state as loaded from a checkpoint, or empty if none was loaded."""
        self.name = name
        self._make_detectors = make_detectors
        self.loops: dict[str, LoopState] = {}
        self._meter = Meter(Account(self.options.budget))
        self._boundary = ErrorBoundary(self.publisher, self._meter)
        self._run: Run | None = None
        self._last_loop: LoopState | None = None
        self._losses = NumberReader()
        self._reads_losses = not {"journal", "non-finite"}.issubset(options.disable)
        self.forget_model()

    def forget_model(self) -> None:
        """Replace the detectors with new ones, because the model is about to move or be replaced.

        This does nothing while a loop is running.
        """
        if self._run is None:
            self._keeper, disabled = RecentStepsKeeper(self.options), self.options.disable
            detectors = (each for each in self._make_detectors() if each.part not in disabled)
            self._boundary.use([self._keeper, *detectors])

    def start_afresh(self, same_model: bool) -> None:
        """Restart the schedules of the loops that are not running, so a new fit gets early checks.

        Unless `same_model` is set, their measured noise and known races are forgotten too.
        """
        for name in self.loops.keys() - (self._run.loops if self._run else ()):
            self.loops[name].restart(same_model)

    @property
    def gpu_has_failed(self) -> bool:
        return self._boundary.gpu_has_failed

    def _running(self, adapter: LoopAdapter) -> LoopState | None:
        """Return the state of a running loop. Inside another guard's replay, there is none."""
        if self._run is None or not self.enabled or is_replaying():
            return None
        if (loop := self._run.loops.get(adapter.name)) is not None:
            self._meter.account = loop.account
        return loop

    def _guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        """Run an action as the guard's own work, time it as bookkeeping, and return its result.

        A failure that belongs to no part disables the whole guard.
        """
        was_own, started = set_own_work(True), self._meter.start()
        try:
            result = self._boundary.call(_EVERYTHING, action, *args)
        except UsersError as carrier:
            users = carrier.error
        else:
            if self._boundary.disabled:
                self._after_failure()
            return result
        finally:
            self._meter.stop(started, Activity.BOOKKEEPING)
            set_own_work(was_own)
        raise users

    def _notify_and_act(self, hook: str, *args: Any) -> None:
        """Call a hook that returns findings, publish those, and apply `on_finding`."""
        new = self._boundary.notify(hook, *args, on_reply=self.publisher.found_alone)
        if new and self._run is not None and self._run.step is not None:
            self.publisher.act(self._run.step, [finding for part in new for finding in part])

    def _after_failure(self) -> None:
        disabled = self._boundary.disabled
        if reason := disabled.get(_CHECKS) or disabled.get(_EVERYTHING):
            for loop in self.loops.values():
                loop.disable_checks(reason)
        if _EVERYTHING in disabled and self.enabled:
            self.enabled = False
            self._close_observers(gpu_idle=False)

    def prepare(self) -> None:
        """Get ready for a run before its loaders are started. `end_loop` undoes this."""
        if self.enabled and not is_replaying():
            self._guarded(self._boundary.notify, "prepare")

    def start_loop(self, adapter: LoopAdapter, dirpath: Path | None) -> None:
        """Start watching a loop before its first fetch. A second call does nothing."""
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
        self._meter.account = loop.account
        if self._run is None:
            run = Run(self.options, self.publisher, self._meter, dirpath, loop.coordinator.rank)
            self._run = self._boundary.run = run
            self.publisher.start_run()
        run = self._run
        run.loops[adapter.name] = loop
        self.publisher.start_loop(loop, run.dirpath, run.loggers())
        self._boundary.notify("start_loop", run, loop)
        self._boundary.find_idle()

    def batch_fetched(self, step: Step, batch: Any) -> None:
        """Show the observers the loader's batch, before hooks or handlers get it."""
        if (loop := self._running(step.adapter)) is not None:
            self._guarded(self._boundary.notify, "batch_fetched", loop, step, batch)

    def between_batches(self, adapter: LoopAdapter) -> None:
        if (loop := self._running(adapter)) is not None:
            self._guarded(self._boundary.notify, "between_batches", loop)

    def run_step(self, step: Step, batch: Any) -> Any:
        """Run a real step between the observers' hooks, after a check if one is due."""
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
        """Call the hooks before a real step, run any due check, and return the step's batch."""
        if (loop := self._running(step.adapter)) is None:
            return batch
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return batch
        step.watched = True
        result = self._guarded(self._before_step, loop, step, batch)
        loop.started_at = self._meter.job_clock()
        return batch if result is None else result.batch

    def leave(self, step: Step, batch: Any, output: object = None) -> None:
        """Read the loss of a real step that has returned, and call the observers' `after_step`."""
        if step.watched and (loop := self._running(step.adapter)) is not None:
            loop.finished(self._meter.job_clock())
            self._guarded(self._after_step, loop, step, batch, output)

    def _after_step(self, loop: LoopState, step: Step, batch: Any, output: object) -> None:
        if self._reads_losses and step.adapter.loop == "train":
            loss = loss_in(output)
            step.loss = self._losses.read(loss) if isinstance(loss, torch.Tensor) else loss
        self._notify_and_act("after_step", loop, step, batch)

    def _before_step(self, loop: LoopState, step: Step, batch: Any) -> CheckResult | None:
        assert self._run is not None
        self._run.step = step
        self.publisher.count_step(loop)
        loop.arrived(self._meter.job_clock(), follows_on=self._last_loop is loop)
        self._last_loop = loop
        is_requested = bool(self._boundary.notify("before_step", loop, step, batch))
        result = None
        if is_due := loop.is_due(step, is_requested):
            by_budget = step.due is None and not is_requested
            result = self._boundary.call(_CHECKS, self._check_or_wait, loop, step, batch, by_budget)
        if is_due or not loop.schedule.steps % _STEPS_BETWEEN_IDLE_TESTS:
            self._boundary.find_idle()
        self._notify_and_act("step_starts", loop, step, batch if result is None else result.batch)
        return result

    def _check_or_wait(
        self, loop: LoopState, step: Step, batch: Any, by_budget: bool
    ) -> CheckResult | None:
        """Wait for the other ranks, then check the step or agree to postpone the check."""
        publisher, schedule = self.publisher, loop.schedule
        started = self._meter.start()
        has_met = loop.rendezvous()
        # A rank that is only early would wait as long in its next collective.
        self._meter.stop(started, None if has_met else Activity.CHECKS)
        if not has_met:
            publisher.skipped(_APART, loop.coordinator.rank)
            schedule.rest()
            return None
        if "replays" in self.options.disable:  # the ranks still meet, to act on findings together
            schedule.rest()
        elif wait := self._agree_on_wait(loop, step, by_budget):
            schedule.postpone(wait)
        else:
            return self._check(loop, step, batch)
        self._log_progress(step)
        publisher.act(step, publisher.exchange(loop, step, []))
        return None

    def _agree_on_wait(self, loop: LoopState, step: Step, by_budget: bool) -> int:
        """Agree with the other ranks on how many steps to postpone a due check, and return that.

        It is the longest wait that any rank's budget needs. If no budget needs a wait, it is the
        shortest pause that the ranks' recordings allow.
        """
        is_alone, wants_weights = loop.coordinator.size == 1, self._wants_weights(loop)
        # With several ranks, only a check knows when it is safe to wait for the GPU.
        may_rest = hints_for(loop, self._boundary).is_cleared and (is_alone or not wants_weights)
        own = [loop.schedule.steps_to_wait(), loop.schedule.steps_to_rest() * may_rest]
        waits, rests = zip(*loop.coordinator.share(own if by_budget else [0, 0]), strict=True)
        wait: int = max(waits) or min(rests)
        if wait and is_alone and wants_weights and not torch_private.is_profiling():
            assert self._run is not None
            self._boundary.notify("before_sync", loop)
            if self._run.wait_for_gpu():  # a group that started after the loop may be stalled
                self._boundary.notify("after_sync")
                self._refresh_weights(loop, step, None)
        return wait

    def _check(self, loop: LoopState, step: Step, batch: Any) -> CheckResult:
        publisher = self.publisher
        # A collection could free a tensor in the middle of a driver call. A snapshot's many small
        # objects would also bring on a full one, which can take longer than the check.
        with DeferredSignals(UsersError.carrying) as signals, process.one_check, no_collections():
            with self._meter.timing(Activity.CHECKS):
                check = Check(step, loop, self.options, self._boundary, publisher)
                result = check.run(batch, signals)
                publisher.count_check(result, loop, self.loops.values())
                bugs = publisher.exchange(loop, step, result.findings)
            loop.schedule.checked(time.perf_counter() - result.started_at, result.may_pass_soon)
            if result.graph is not None and self._wants_weights(loop):
                self._refresh_weights(loop, step, result.graph)
            result.graph = None
            self._log_progress(step)
        with UsersError.carrying():
            step.adapter.on_check()
        publisher.act(step, bugs)
        return result

    def _wants_weights(self, loop: LoopState) -> bool:
        return self._keeper.name not in self._boundary.disabled and self._keeper.wants_weights(loop)

    def _refresh_weights(self, loop: LoopState, step: Step, graph: ObjectGraph | None) -> None:
        self._notify_and_act("before_weights_copy")
        self._boundary.call(self._keeper.name, self._keeper.refresh_weights, loop, step, graph)

    def _log_progress(self, step: Step) -> None:
        self.publisher.add_costs(self._meter.take_costs())
        self.publisher.reporter.log_progress(step.logger_step)

    def check_only(self, step: Step, batch: Any, dirpath: Path | None) -> None:
        """Check one step as a run of its own, and never really run it."""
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
        """End one loop, or all. This raises CUDA's error if the last steps have crashed."""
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
        self._meter.account = loops[0].account
        self._notify_and_act("end_loop", loops)
        for loop in loops:
            if loop.coordinator.size > 1 and loop.has_met and loop.is_checked:
                self._boundary.call(_CHECKS, self._exchange_at_the_end, loop)

    def _exchange_at_the_end(self, loop: LoopState) -> None:
        with self._meter.timing(None):
            step = self._run.step if self._run else None
            has_met = step is not None and loop.rendezvous(at_the_end=True)
        if step is not None and has_met:
            bugs = self.publisher.exchange(loop, step, [])
            if self.options.on_finding == "raise":
                self.publisher.act(step, bugs)

    def pause(self, adapter: LoopAdapter) -> None:
        """Stop watching a loop after an error that it may carry on from.

        If no other loop is running, this closes the observers and so undoes every patch.
        """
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
            with self._meter.timing(Activity.BOOKKEEPING):
                self._close_observers(gpu_idle)
            self.publisher.add_costs(self._meter.take_costs())
            self.publisher.close(run.logger_step)
            for loop in self.loops.values():
                loop.forget_step()

    def _close_observers(self, gpu_idle: bool) -> None:
        """Close the observers, with `RecentStepsKeeper` last since the others use its copies."""
        observers = self._boundary.enabled(StepObserver)
        for observer in sorted(observers, key=lambda observer: observer is self._keeper):
            with suppress(Exception):
                observer.close(gpu_idle)
        self._losses.close()

    def _on_error(self, error: BaseException) -> None:
        """Pass an error that is leaving the loop to each observer, and publish their findings.

        An observer's own failure is reported and not raised.
        """
        for observer in self._boundary.enabled(StepObserver) if self._run else ():
            try:
                with self._meter.timing(Activity.BOOKKEEPING):
                    self.publisher.found_alone(observer.on_error(error) or ())
            except Exception as own:
                self.publisher.tell_failure(f"its {observer.name} could not look at the error", own)
