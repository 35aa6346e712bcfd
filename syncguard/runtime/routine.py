"""The short way through steps at which nothing is due. In a tiny step, every call counts."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from syncguard.base.process import is_replaying
from syncguard.detectors.crashes.batch_backup import BatchBackup
from syncguard.detectors.dataloader import prober
from syncguard.detectors.emergencies import Emergencies
from syncguard.report import Coverage
from syncguard.runtime.adapter import LoopAdapter, Step
from syncguard.runtime.loop_state import LoopState


class Routine:
    """A few steps of one loop that are only counted, and recorded for crashes and hangs."""

    def __init__(
        self,
        adapter: LoopAdapter,
        loop: LoopState,
        steps: int,
        emergencies: Emergencies,
        coverage: Coverage,
        contain: Callable[[Exception], None],
    ) -> None:
        """`contain` gets the guard's own errors."""
        self.adapter, self._loop, self._schedule = adapter, loop, loop.schedule
        self._emergencies, self._recorder = emergencies, emergencies.recorder
        self._coverage, self._contain = coverage, contain
        self._steps_left = steps

    def keep(self, batch: Any) -> BatchBackup | None:
        try:
            if self._recorder is not None:
                seconds = self._schedule.step_seconds
                return self._recorder.backups.keep(batch, self._loop, seconds, False)
        except Exception as error:
            self._contain(error)
        return None

    def enter(self, step: Step, batch: Any, backup: BatchBackup | None) -> bool:
        """False if this step must go the long way."""
        if not self._steps_left or step.adapter is not self.adapter or step.due or is_replaying():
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
                backup = backup or recorder.backups.keep(batch, self._loop, seconds, False)
                recorder.start_step(step, backup)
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
