"""Defines `Run`, the state that one guard's detectors share while its loops are running."""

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
    """A `Run` holds the state that one guard's detectors share.

    It lasts from the start of the guard's first loop to the end of its last.
    """

    options: Options
    publisher: FindingPublisher
    meter: Meter
    dirpath: Path | None
    rank: int
    recent: RecentSteps = field(default_factory=RecentSteps)
    loops: dict[str, LoopState] = field(default_factory=dict)
    """This maps the adapter's name of each running loop to the loop's state."""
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
        """Wait for the GPU to finish the real steps' work, and return whether it became idle.

        It may not if that work depends on another rank. The job would have had to wait for the work
        anyway, so the time is not charged.
        """
        with self.meter.timing(None):
            return health.becomes_idle(None if self.stream is None else self.stream.device)
