"""The short way through steps at which nothing is due. In a tiny step, every call counts."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from syncguard.base.process import is_replaying
from syncguard.detectors.crashes.batch_backup import Kept
from syncguard.detectors.dataloader import prober
from syncguard.detectors.emergencies import Emergencies
from syncguard.report import Coverage
from syncguard.runtime.adapter import Runner, Step
from syncguard.runtime.loop_state import Loop


class Routine:
    """A few steps of one loop that are only counted, and recorded for crashes and hangs."""

    def __init__(
        self,
        runner: Runner,
        loop: Loop,
        steps: int,
        emergencies: Emergencies,
        coverage: Coverage,
        contain: Callable[[Exception], None],
    ) -> None:
        """`contain` gets the guard's own errors."""
        self.runner, self._loop, self._schedule = runner, loop, loop.schedule
        self._emergencies, self._recorder = emergencies, emergencies.recorder
        self._coverage, self._contain = coverage, contain
        self._steps_left = steps

    def keep(self, batch: Any) -> Kept | None:
        try:
            if self._recorder is not None:
                seconds = self._schedule.step_seconds
                return self._recorder.keeper.keep(batch, self._loop, seconds, False)
        except Exception as error:
            self._contain(error)
        return None

    def enter(self, step: Step, batch: Any, kept: Kept | None) -> bool:
        """False if this step must go the long way."""
        if not self._steps_left or step.runner is not self.runner or step.due or is_replaying():
            return False
        recorder = self._recorder
        try:
            if recorder is None:
                if torch.cuda.is_initialized():
                    return False
            elif (
                prober.running is not None
                or torch.cuda.is_current_stream_capturing()
                or (recorder.one_of_several and not recorder.is_on_current_device())
            ):
                return False
            self._steps_left -= 1
            self._schedule.steps += 1
            self._coverage.steps += 1
            self._emergencies.step, self._emergencies.progress = step, (time.perf_counter(), True)
            step.watched = True
            if recorder is not None:
                seconds = self._schedule.step_seconds
                kept = kept or recorder.keeper.keep(batch, self._loop, seconds, False)
                recorder.start_step(step, kept)
        except Exception as error:
            self._contain(error)
        return True

    def leave(self) -> None:
        try:
            if self._recorder is not None:
                self._recorder.finish_step()
        except Exception as error:
            self._contain(error)
        self._emergencies.progress = (time.perf_counter(), False)
