"""Compares digests of the ranks' replicated weights before some steps, with no collective."""

from __future__ import annotations

import time
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from syncguard.base import stacks, torch_private
from syncguard.base.stacks import Stack
from syncguard.cuda.readings import Readings
from syncguard.detectors.drift import messages, replicas
from syncguard.detectors.drift.board import Board
from syncguard.detectors.drift.samples import Moment
from syncguard.detectors.drift.sampling import Sample
from syncguard.distributed.mailbox import Mailbox
from syncguard.distributed.timeouts import timeouts
from syncguard.findings import BETWEEN_BATCHES
from syncguard.runtime import digests
from syncguard.runtime.account import Activity
from syncguard.runtime.adapter import Step
from syncguard.runtime.detector import StepObserver
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.results import Found
from syncguard.runtime.run import Run

# A sample costs about half a step, so later ones take 0.2% of the time.
_EARLY_SAMPLES, _STEPS_BETWEEN_SAMPLES = (0, 2, 8, 16, 32, 64, 128), 256
_STEPS_TO_POST = (2, 8, 64)
"""Rank 0 compares the ranks at each of these numbers of steps after a sample. It tries several
times, since a rank whose GPU is far behind posts its sample late.
"""
_MOST_STEPS_NOTING_REDUCTIONS = 64
_WAITING = "Waiting for the other ranks to end the loop, to compare their weights."


class _Sampled:
    """`_Sampled` holds the state of one loop's sampling of replicated weights, across its runs."""

    def __init__(self, loop: LoopState) -> None:
        self.board = Board(
            Mailbox.current(), loop.name, loop.coordinator.rank, loop.coordinator.size
        )
        self.finder = replicas.ReplicaFinder()
        self.count, self.sampled, self.latest_step = 0, -1, 0
        self.first_versions: dict[int, int] = {}
        self.bypass: Stack = ()
        self.has_reported = False

    def note_bypass(self, *_: object) -> None:
        self.bypass = self.bypass or stacks.capture()


class DriftDetector(StepObserver):
    """This detector compares the ranks' weights, optimizer state and learning rates now and then.

    A difference is reported only from a sample taken with the GPU idle, which a suspicion or a
    loop's end brings about. Until then another stream might be in the middle of an update.
    """

    name, part = "comparisons of replicas", "ranks"

    def __init__(self) -> None:
        self._readings = Readings()
        self._in_this_step, self._in_this_run = ExitStack(), ExitStack()

    def is_idle(self, loops: Collection[LoopState]) -> bool:
        return all(loop.coordinator.size == 1 for loop in loops)

    def start_loop(self, run: Run, loop: LoopState) -> None:
        self._run = run

    @staticmethod
    def _state_of(loop: LoopState) -> _Sampled | None:
        if loop.coordinator.size == 1 or not (loop.may_train and loop.coordinator.is_current):
            return None
        return None if (state := loop.memory(_Sampled)).has_reported else state

    def step_starts(self, loop: LoopState, step: Step, batch: Any) -> None:
        if (state := self._state_of(loop)) is None:
            return
        finder = state.finder
        if not finder.is_following:
            finder.follow(loop.model, heeds_no_sync=not loop.adapter.drives_ddp)
            self._in_this_run.callback(finder.stop)
        if finder.optimizer_steps or state.count >= _MOST_STEPS_NOTING_REDUCTIONS:
            finder.stop_noting_reductions()
        if state.count in _EARLY_SAMPLES or not state.count % _STEPS_BETWEEN_SAMPLES:
            is_settled = state.board.is_suspected and self._run.wait_for_gpu()
            moment = Moment(state.count, step.number, step.batch_index, is_settled)
            with self._run.meter.timing(Activity.REPLICAS):
                self._sample(loop, state, moment, batch)
        for ddp in replicas.wrappers_in(loop.model) if state.count == 1 else ():
            if not torch_private.has_run_forward(ddp):
                self._in_this_step.enter_context(
                    ddp.module.register_forward_pre_hook(state.note_bypass)
                )

    def _sample(self, loop: LoopState, state: _Sampled, moment: Moment, batch: Any) -> None:
        state.sampled = state.count
        groups = {} if torch_private.is_profiling() else state.finder.find(loop.model)
        if not groups:  # as when the model has been freed by the time that its loop ends
            return
        moment.is_settled |= all(
            w.is_cpu for each in groups.values() for w in each.weights.values()
        )
        fields = digests.of_batch(batch, self._readings, with_plain=False)
        taken = {
            name: Sample(
                each, loop.model, state.finder, state.first_versions, self._readings, moment.is_last
            )
            for name, each in groups.items()
        }

        def post() -> None:
            is_known = fields and None not in fields.values()
            whole = digests.of_plain([*fields.values()]) if is_known else None
            posts = {name: each.posted(moment, whole) for name, each in taken.items()}
            briefs = {name: (taken[name].size, brief) for name, (brief, _) in posts.items()}
            state.board.post(briefs, {name: details for name, (_, details) in posts.items()})

        self._readings.then(post)
        self._readings.deliver()

    def after_step(self, loop: LoopState, step: Step, batch: Any) -> list[Found] | None:
        if loop.coordinator.size == 1:
            return None
        self._in_this_step.close()
        if (state := self._state_of(loop)) is None:
            if not loop.may_train and loop.schedule.steps == 1:
                loop.memory(_Sampled).finder.stop()
            return None
        state.count, state.latest_step = state.count + 1, step.number
        self._readings.deliver()
        is_time = state.count - state.sampled in _STEPS_TO_POST and self._run.rank == 0
        return self._compare(loop, state, step) if is_time else None

    def _compare(self, loop: LoopState, state: _Sampled, step: Step) -> list[Found]:
        with self._run.meter.timing(Activity.REPLICAS):
            state.board.compare()
        for history in state.board.histories.values():
            if history.is_proven:
                assert history.latest is not None and history.first is not None
                state.has_reported, stack = True, state.bypass or state.finder.stack
                if history.latest is history.first and messages.may_follow_training(history.first):
                    self._run.publisher.note(messages.AFTER_TRAINING)
                    return []
                finding = messages.finding(history.latest, history.first, history.agreed_at, stack)
                return [Found(finding, loop, step, is_stamped=True)]
        return []

    def end_loop(self, loops: list[LoopState]) -> list[Found]:
        """Take and compare a last sample of the weights, to catch a drift that began late."""
        found = []
        for loop in loops:
            if (state := self._state_of(loop)) is None or not state.count:
                continue
            moment = Moment(
                state.count, state.latest_step + 1, BETWEEN_BATCHES, False, is_last=True
            )
            moment.is_settled = self._run.wait_for_gpu()
            self._sample(loop, state, moment, None)
            self._run.wait_for_gpu()
            self._readings.deliver()
            if self._run.rank == 0 and self._run.step is not None:
                with self._run.publisher.announcing(_WAITING):
                    found += self._compare_the_last(loop, state, self._run.step)
        return found

    def _compare_the_last(self, loop: LoopState, state: _Sampled, step: Step) -> list[Found]:
        deadline = time.monotonic() + timeouts.last_sample
        found = self._compare(loop, state, step)
        while not (state.has_reported or state.board.is_compared) and time.monotonic() < deadline:
            time.sleep(0.01)
            found = self._compare(loop, state, step)
        for ranks in state.board.ranks_with_the_same_batches():
            self._run.publisher.note(messages.same_batches(ranks))
        return found

    def close(self, gpu_idle: bool) -> None:
        self._in_this_step.close()
        self._in_this_run.close()
        self._readings.close()
        vars(self).pop("_run", None)
