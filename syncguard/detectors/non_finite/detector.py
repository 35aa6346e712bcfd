"""Reads each training step's loss, and now and then its weights, with no sync."""

from __future__ import annotations

import inspect
import math
import os
import time
import traceback
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from syncguard.base import torch_private
from syncguard.cuda import health
from syncguard.cuda.readings import Readings
from syncguard.detectors.non_finite import weights
from syncguard.detectors.non_finite.inquiry import Inquiry
from syncguard.detectors.non_finite.vitals import Vitals
from syncguard.retry.saved_batch import StepRecord
from syncguard.runtime.adapter import Step
from syncguard.runtime.check import CheckResult
from syncguard.runtime.detector import Run, StepObserver
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.recent.step_log import StepLog

_OPENING, _SHARE = 32, 0.001
_MOST_INQUIRIES = 3
_OTHER_RANKS = "It may have begun on another rank, which would then have a finding of its own."


class _Tag(NamedTuple):
    serial: int
    step: Step
    names: list[str] | None
    """Of the weights, or None for a loss."""


class NonFiniteDetector(StepObserver):
    """Reports once for a model. Its copies of batches and weights are the crash detector's."""

    name, part = "checks for NaNs", "non-finite"

    def __init__(self, log: StepLog) -> None:
        self._log = log
        self._has_reported, self._inquiries, self._pid = False, 0, os.getpid()
        self._readings = Readings()
        self._forget_run()

    def _forget_run(self) -> None:
        self._readings.close()
        self._has_started = False
        self._first_bad: _Tag | None = None
        self._loop: LoopState | None = None
        self._latest: _Tag | None = None
        self._unfinished: tuple[LoopState, _Tag] | None = None
        self._inquiry: Inquiry | None = None
        self._vitals = Vitals()
        self._serials: dict[LoopState, int] = {}
        self._steps = self._next_weights = 0

    @property
    def _is_in_a_fork(self) -> bool:
        """A forked process has no thread that runs the retry, so it would wait for ever."""
        return os.getpid() != self._pid

    def start_loop(self, run: Run, loop: LoopState) -> None:
        self._run, self._pid = run, os.getpid()

    def step_starts(self, loop: LoopState, step: Step, batch: Any) -> None:
        self._serials[loop] = self._log.serial  # another loop may run inside the step
        tag = _Tag(self._log.serial, step, None)
        self._unfinished = (loop, tag) if step.adapter.loop == "train" else None
        if loop.may_train and not (self._has_started or self._has_reported):
            self._has_started = True
            self._request_weights(tag, loop)

    def after_step(self, loop: LoopState, step: Step, batch: Any) -> None:
        self._unfinished = None
        if self._has_reported or step.adapter.loop != "train" or self._log.history is None:
            return
        self._loop, self._latest = loop, _Tag(self._serials[loop], step, None)
        self._steps += 1
        if step.loss is not None:
            self._readings.request(step.loss, partial(self._receive, self._latest))
        if self._steps >= self._next_weights or self._vitals.is_rising:
            self._request_weights(self._latest, loop)
        self._look()

    def _request_weights(self, tag: _Tag, loop: LoopState) -> None:
        if torch_private.is_profiling():
            return
        optimizers = (each() for each in self._log.optimizers)
        if (sizes := weights.measure(optimizers, self._log.tensor_names)) is not None:
            self._readings.request(
                sizes.values, partial(self._receive, tag._replace(names=sizes.names))
            )
            steps = sizes.seconds / (_SHARE * max(loop.schedule.step_seconds, 1e-4))
            self._next_weights = self._steps + (0 if self._steps < _OPENING else math.ceil(steps))

    def after_check(self, loop: LoopState, step: Step, result: CheckResult) -> None:
        """The crash detector is about to replace its copy of the weights with these."""
        if result.graph is not None and self._log.weights.is_due:
            self._look_now()

    def _look_now(self) -> None:
        if self._latest is not None and not self._has_reported and self._read_weights_now():
            self._look()

    def _read_weights_now(self) -> bool:
        assert self._latest is not None and self._loop is not None
        self._request_weights(self._latest, self._loop)
        return health.becomes_idle(self._log.weights.device)

    def _look(self) -> None:
        first = self._take_answers()
        may_inquire = self._inquiries < _MOST_INQUIRIES or self._vitals.is_lasting
        if first is not None and self._inquiry is None and may_inquire:
            self._inquire(first)
        if self._inquiry is not None and self._inquiry.retry.done():
            self._conclude()

    def _receive(self, tag: _Tag, values: list[float]) -> None:
        if tag.names is None:
            is_finite = self._vitals.note_loss(tag.serial, values[0])
        else:
            sizes = dict(zip(tag.names, values, strict=True))
            is_finite = self._vitals.note_weights(tag.serial, tag.step.number, sizes)
        self._first_bad = self._first_bad or (None if is_finite else tag)

    def _take_answers(self) -> _Tag | None:
        """Return the first of the readings since the last call that is not finite."""
        self._readings.deliver()
        first, self._first_bad = self._first_bad, None
        return first

    def _inquire(self, first: _Tag, exited: bool = False) -> None:
        self._inquiries += 1
        if self._read_weights_now():
            self._take_answers()
        step = first.step
        record = StepRecord(first.serial, "train", step.number, step.batch_index)
        self._inquiry = Inquiry(self._run, self._log, self._vitals, record, exited)

    def _conclude(self, is_fatal: bool = False) -> None:
        """Wait for the retry, and report. `is_fatal` means that the job stops at a bad loss."""
        inquiry, started = self._inquiry, time.perf_counter()
        assert inquiry is not None and self._loop is not None and self._latest is not None
        origin, self._inquiry = inquiry.wait().origin, None
        self._run.publisher.charge(self._loop, time.perf_counter() - started)
        if origin is None and not (is_fatal or self._vitals.is_lasting):
            return
        self._has_reported = True
        finding, loop = inquiry.finding(), self._loop
        if loop.coordinator.size > 1 and "origin" not in finding.evidence:
            notes = [*finding.evidence["notes"], _OTHER_RANKS]
            finding = replace(finding, evidence={**finding.evidence, "notes": notes})
        if finding.sites or self._run.rank == 0:
            self._run.publisher.found_alone(loop, self._latest.step, [finding], is_stamped=True)

    def end_loop(self, loops: list[LoopState]) -> None:
        self._look_now()
        if self._inquiry is not None:
            self._conclude()

    def on_error(self, error: BaseException) -> None:
        """The error may be the program's own answer to a NaN, as `sys.exit` often is."""
        unfinished, self._unfinished = self._unfinished, None
        if self._has_reported or self._is_in_a_fork or _is_from_outside(error):
            return
        if health.known_crash(self._run.stream):
            return
        if self._latest is not None:
            self._look()
        if self._inquiry is not None:
            self._conclude(is_fatal=self._vitals.has_bad_loss)
        if self._has_reported:
            return
        if self._vitals.has_bad_loss and self._latest is not None:
            self._inquire(self._latest)
            self._conclude(is_fatal=True)
        elif unfinished and isinstance(error, SystemExit) and error.code not in (0, None):
            self._loop, self._latest = unfinished
            self._inquire(self._latest, exited=True)
            self._conclude()

    def close(self, gpu_idle: bool) -> None:
        inquiry = self._inquiry
        self._forget_run()
        vars(self).pop("_run", None)
        if inquiry is not None and not self._is_in_a_fork:
            inquiry.cancel()


def _is_from_outside(error: BaseException) -> bool:
    """Return whether Ctrl-C or a scheduler is ending the job, which must then not wait."""
    if not isinstance(error, SystemExit):
        return not isinstance(error, Exception)
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    is_lightnings = type(error).__name__ == "SIGTERMException"  # raised after its handler ends
    return is_lightnings or any(map(_handles_a_signal, frames))


def _handles_a_signal(frame: FrameType) -> bool:
    """A handler is known by its last argument, which is the frame that was interrupted."""
    arguments = inspect.getargvalues(frame)
    values = [arguments.locals.get(name) for name in arguments.args]
    values += arguments.locals.get(arguments.varargs or "") or ()
    return bool(values) and isinstance(values[-1], FrameType)
