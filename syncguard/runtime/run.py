"""Holds what the detectors of one guard share while its loops are running."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import torch

from syncguard.cuda import health
from syncguard.options import Options
from syncguard.runtime.account import Meter
from syncguard.runtime.adapter import Step
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.publisher import FindingPublisher
from syncguard.runtime.recent.steps import RecentSteps


@dataclass
class Run:
    """A run lasts from the start of a guard's first loop to the end of its last."""

    options: Options
    publisher: FindingPublisher
    meter: Meter
    dirpath: Path | None
    rank: int
    recent: RecentSteps = field(default_factory=RecentSteps)
    loops: dict[str, LoopState] = field(default_factory=dict)
    """These loops are running now."""
    step: Step | None = None
    """This is the latest step of any of the loops."""
    stream: torch.cuda.Stream | None = None
    """The steps run on this stream. It is None until CUDA has started."""

    def loggers(self) -> list[object]:
        return [logger for loop in self.loops.values() for logger in loop.adapter.loggers()]

    @property
    def logger_step(self) -> int:
        return self.step.logger_step if self.step else 0

    def wait_for_gpu(self) -> bool:
        """Wait for the real steps' work, and return False if it depends on another rank.

        The job would have had to wait for that work anyway, so the time is not charged.
        """
        with self.meter.timing(None):
            return health.becomes_idle(None if self.stream is None else self.stream.device)
