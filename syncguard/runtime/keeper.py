"""Maintains the data that detectors share: the steps' stream, recent batches and weights' copy."""

from __future__ import annotations

from typing import Any

import torch

from syncguard.base import python_private
from syncguard.cuda import health
from syncguard.options import Options
from syncguard.runtime.account import Activity
from syncguard.runtime.adapter import LoopAdapter, Step
from syncguard.runtime.detector import StepObserver
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.recent import samples
from syncguard.runtime.results import CheckResult
from syncguard.runtime.run import Run
from syncguard.state.object_graph import ObjectGraph

_COPYING = "Copying the weights to the host, so that a crash or a NaN can be traced."
_FINDING = "Finding the model."


class RecentStepsKeeper(StepObserver):
    """This observer keeps the recent batches and the copy of the weights up to date for detectors.

    It is the runtime's own, and comes first so that the other observers find its work done.
    """

    name = "copies of recent steps"

    def __init__(self, options: Options) -> None:
        self._keeps_batches = not {"crashes", "non-finite"}.issubset(options.disable)
        self._keeps_weights = self._keeps_batches and options.retry_timeout_s is not None
        self._follows_samples = self._keeps_batches or "journal" not in options.disable
        self._is_open = False
        self._fetched_for: LoopState | None = None
        self._stepping: LoopState | None = None

    def prepare(self) -> None:
        if self._follows_samples:
            samples.tracker.join(self)

    def start_loop(self, run: Run, loop: LoopState) -> None:
        self._run = run
        self.prepare()
        self._open(loop, loop.adapter)
        self.between_batches(loop)

    def _open(self, loop: LoopState, adapter: LoopAdapter) -> None:
        """Find the model and the steps' stream, start the history, and copy the weights.

        This happens as a run starts, and again if CUDA starts only later.
        """
        run, recent = self._run, self._run.recent
        has_gpu = run.stream is None and torch.cuda.is_initialized()
        if not has_gpu and (self._is_open or not adapter.has_real_steps):
            return
        self._is_open, self._fetched_for = True, None
        if not (has_gpu or self._keeps_batches):
            return
        announcing = run.publisher.announcing(_COPYING if self._keeps_weights else _FINDING)
        activity = Activity.WEIGHTS if self._keeps_weights else Activity.BOOKKEEPING
        with announcing, run.meter.timing(activity):  # each later copy needs this search too
            graph = loop.find_objects(adapter.roots())
            if has_gpu:
                current = torch.device("cuda", torch.cuda.current_device())
                devices = (tensor.device for _, tensor in graph.tensors if tensor.is_cuda)
                recent.weights.device = next(devices, current)
                run.stream = torch.cuda.current_stream(recent.weights.device)
            if has_gpu and self._keeps_batches:
                health.protect_forks()
            if self._keeps_batches:
                recent.open()
                recent.note_names(graph)
                self._copy_weights(graph, adapter.steps_so_far())

    def wants_weights(self, loop: LoopState) -> bool:
        """Return whether a retry needs a newer copy of the weights, and the budget allows one."""
        recent = self._run.recent
        is_wanted = self._keeps_weights and recent.history is not None and recent.may_be_retried
        return is_wanted and loop.account.balance(Activity.WEIGHTS) >= 0

    def refresh_weights(self, loop: LoopState, step: Step, graph: ObjectGraph | None) -> None:
        """Copy the weights again, from a check's graph if there is one. This waits for the GPU."""
        with self._run.publisher.announcing(_COPYING), self._run.meter.timing(Activity.WEIGHTS):
            if graph is None:
                graph = loop.find_objects(step.adapter.roots())
                self._run.recent.note_names(graph)
            self._copy_weights(graph, step.number)

    def _copy_weights(self, graph: ObjectGraph, step_number: int) -> None:
        if self._keeps_weights and self._run.recent.may_be_retried:
            with self._run.meter.timing(Activity.WEIGHTS):
                self._run.recent.weights.refresh(graph, step_number)

    def batch_fetched(self, loop: LoopState, step: Step, batch: Any) -> None:
        if self._stepping is not loop:  # a step may move data of its own
            self._run.recent.add(loop, step, batch, is_due=False)
            self._fetched_for = loop if step.adapter.moves_batches else None

    def before_step(self, loop: LoopState, step: Step, batch: Any) -> None:
        if self._run.stream is None:
            self._open(loop, step.adapter)
        recent = self._run.recent
        if self._fetched_for is not loop:
            recent.add(loop, step, batch, loop.is_scheduled(step))
        elif recent.history is not None:
            recent.history.replace_step(step)
        self._fetched_for, self._stepping = None, loop

    def between_batches(self, loop: LoopState) -> None:
        self._fetched_for = None
        if self._run.stream is not None:  # a kernel that is launched now can fault too
            self._run.recent.serial += 1

    def after_check(self, loop: LoopState, step: Step, result: CheckResult) -> None:
        if result.graph is not None and self._run.recent.history is not None:
            self._run.recent.note_names(result.graph)

    def after_step(self, loop: LoopState, step: Step, batch: Any) -> None:
        self._stepping = None
        self._run.meter.charge(Activity.BOOKKEEPING, samples.tracker.take_seconds())
        if (history := self._run.recent.history) is not None and history.is_learning:
            history.note_draws()

    def on_error(self, error: BaseException) -> None:
        self._stepping = None

    def close(self, gpu_idle: bool) -> None:
        samples.tracker.leave(self)
        self._is_open, self._fetched_for, self._stepping = False, None, None
        if (run := vars(self).pop("_run", None)) is not None:  # a cycle would keep the latest step
            if not gpu_idle and health.known_crash(run.stream):
                python_private.leak(run.recent.history)
            run.recent.clear()
