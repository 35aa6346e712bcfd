"""The two interfaces of a detector: one for real steps, and one for the replays of a check."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from syncguard.findings import Finding
from syncguard.options import Options

if TYPE_CHECKING:
    from syncguard.replay.plan import Plan
    from syncguard.runtime.adapter import Step
    from syncguard.runtime.check import CheckContext, CheckResult
    from syncguard.runtime.loop_state import LoopState
    from syncguard.runtime.publisher import FindingPublisher


@dataclass
class Run:
    """From the start of a guard's first loop to the end of its last."""

    options: Options
    publisher: FindingPublisher
    dirpath: Path | None
    rank: int
    loops: dict[str, LoopState] = field(default_factory=dict)
    """Those that are running."""
    step: Step | None = None
    """The latest."""
    stream: torch.cuda.Stream | None = None
    """The steps' own, once an observer has seen CUDA start."""

    def loggers(self) -> list[object]:
        return [each for loop in self.loops.values() for each in loop.adapter.loggers()]

    @property
    def logger_step(self) -> int:
        return self.step.logger_step if self.step else 0


class Detector:
    """If one of its methods raises, it is disabled and the others go on."""

    name: str
    """For messages, such as "crash reports"."""
    part = ""
    """This is the name in `options.PARTS` by which `disable=` turns it off."""


class StepObserver(Detector):
    """Watches real steps, and must not change what they compute. Override what you need."""

    def prepare(self) -> None:
        """A run may follow, and its loaders have not been started yet."""

    def start_loop(self, run: Run, loop: LoopState) -> None:
        """The loop is about to fetch its first batch."""

    def batch_fetched(self, loop: LoopState, step: Step, batch: Any) -> None:
        """The loader's batch, before hooks or handlers get it. `step` has only its numbers."""

    def between_batches(self, loop: LoopState) -> None:
        """What runs from now on belongs to this loop, and to none of its batches."""

    def before_step(self, loop: LoopState, step: Step, batch: Any) -> None:
        """Before any check of the step. It may set `loop.check_request`."""

    def before_check(self, loop: LoopState, step: Step, batch: Any) -> None:
        """All ranks have agreed to check."""

    def wait_for_gpu(self) -> None:
        """A check waits for the GPU here. Let go of the finished steps' batches."""

    def before_replay(self, plan: Plan) -> None:
        """The replay may end the process."""

    def after_check(self, loop: LoopState, step: Step, result: CheckResult) -> None:
        """Whether it ran, was skipped or failed. The state is real again."""

    def step_starts(self, loop: LoopState, step: Step, batch: Any) -> None:
        """After any check, with the batch that the real step gets."""

    def after_step(self, loop: LoopState, step: Step, batch: Any) -> None:
        """Called in reverse order."""

    def end_loop(self, loops: list[LoopState]) -> None:
        """These have ended, with no error so far."""

    def on_error(self, error: BaseException) -> None:
        """It is on its way out of the loop."""

    def close(self, gpu_idle: bool) -> None:
        """The run is over, or this observer has failed. Another run may follow."""


@dataclass(frozen=True)
class AnalysisResult:
    findings: tuple[Finding, ...] = ()
    not_checked: tuple[str, ...] = ()
    """Its blind spots, a short phrase each."""
    unconfirmed: int = 0


class ReplayAnalysis(Detector):
    """Runs inside a check. Every rank calls each analysis, in the same order."""

    def run(self, check: CheckContext) -> AnalysisResult:
        raise NotImplementedError
