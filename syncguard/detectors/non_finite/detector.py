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
from syncguard.base.process import has_ranks
from syncguard.cuda import copy_on_nan, health
from syncguard.cuda.readings import Readings
from syncguard.detectors.non_finite import weights
from syncguard.detectors.non_finite.gradients import GradientProbe
from syncguard.detectors.non_finite.inquiry import Inquiry
from syncguard.detectors.non_finite.vitals import Vitals
from syncguard.retry import tracer
from syncguard.retry.saved_batch import StepRecord
from syncguard.runtime.account import Activity
from syncguard.runtime.adapter import Step
from syncguard.runtime.detector import StepObserver
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.results import Found
from syncguard.runtime.run import Run

_OPENING, _OPENING_S = 32, 0.25
"""The weights are read after each of the first `_OPENING` steps, when training most often diverges,
until those reads have taken `_OPENING_S` seconds.
"""
_SHORTEST_STEP_S = 1e-4
_MOST_INQUIRIES = 3
_OVERDRAFT_S = 2.0
"""This is how many seconds over budget the copying of weights on non-finite gradients may go before
it stops. It needs a limit, since a gradient scaler overflows again and again.
"""
_OTHER_RANKS = "It may have begun on another rank, which would then have a finding of its own."


class _Tag(NamedTuple):
    """A tag says which step a reading belongs to."""

    serial: int
    step: Step
    names: list[str] | None
    """These are the names of the weights that were read. It is None for a reading of the loss."""


class NonFiniteDetector(StepObserver):
    """This detector notices a loss or weights that stop being finite, and reports that once."""

    name, part = "checks for NaNs", "non-finite"

    def __init__(self) -> None:
        self._has_reported, self._inquiries, self._pid = False, 0, os.getpid()
        self._readings, self._probe = Readings(), GradientProbe(self._keep_own_step)
        self._forget_run()

    def _forget_run(self) -> None:
        self._readings.close()
        self._own_step: int | None = None
        """This is the serial of the turn whose weights were copied as its gradients went bad."""
        self._running: tuple[LoopState, _Tag] | None = None
        self._has_started = False
        self._first_bad: _Tag | None = None
        self._loop: LoopState | None = None
        self._latest: _Tag | None = None
        self._unfinished: tuple[LoopState, _Tag] | None = None
        self._inquiry: Inquiry | None = None
        self._vitals = Vitals()
        self._serials: dict[LoopState, int] = {}
        self._steps = self._next_weights = 0
        self._weights_s = math.inf

    @property
    def _is_in_a_fork(self) -> bool:
        """Return whether this is a forked process, which would wait for ever for the retry."""
        return os.getpid() != self._pid

    def start_loop(self, run: Run, loop: LoopState) -> None:
        self._run, self._pid = run, os.getpid()

    def step_starts(self, loop: LoopState, step: Step, batch: Any) -> None:
        serial = self._serials[loop] = self._run.recent.serial  # another loop may run in the step
        tag = _Tag(serial, step, None)
        self._unfinished = (loop, tag) if step.adapter.loop == "train" else None
        if self._has_reported or not loop.may_train:
            return
        if not self._has_started:
            self._has_started = True
            self._request_weights(tag, loop)
        # A copy that the GPU has made is charged only afterwards, so its overdraft ends the reads.
        is_overdrawn = self._probe.gpu_copy is not None and not self._may_copy(loop)
        if self._inquiry is None and not is_overdrawn:
            self._running = loop, tag
            self._probe.start(serial)

    @staticmethod
    def _may_copy(loop: LoopState) -> bool:
        return loop.account.balance(Activity.WEIGHTS) > -_OVERDRAFT_S

    def _keep_own_step(self) -> None:
        """Keep the weights and the batch of a step whose gradients have just gone bad."""
        recent = self._run.recent
        if self._running is None or recent.history is None or self._vitals.bad_weights:
            return
        loop, tag = self._running
        if self._may_copy(loop):
            self._refill_weights(loop, tag.step)
            recent.history.pin(tag.serial)
            self._own_step = tag.serial

    def _notice_gpu_copy(self) -> None:
        """If the GPU has copied the weights on a bad gradient, keep that step's batch too."""
        copy, history = self._probe.gpu_copy, self._run.recent.history
        if copy is not None and history is not None and copy.serial not in (0, self._own_step):
            self._own_step = copy.serial
            history.pin(self._own_step)
            self._run.meter.charge(Activity.WEIGHTS, copy.nbytes / copy_on_nan.BYTES_PER_S)

    def _use_gpu_copy(self) -> None:
        """Replace the weights saved for a retry with the GPU's copy, unless that copy is older."""
        copy, recent = self._probe.gpu_copy, self._run.recent
        record = recent.history.find(self._own_step or 0) if recent.history else None
        if copy is not None and record and record.step.number >= (recent.weights.taken_at or 0):
            with self._run.meter.timing(Activity.WEIGHTS):
                recent.weights.refill_from(copy.values(), record.step.number)

    def _refill_weights(self, loop: LoopState, step: Step) -> None:
        with self._run.meter.timing(Activity.WEIGHTS):
            tensors = loop.model.weights(with_buffers=True).values()
            self._run.recent.weights.refill_finite(tensors, step.number)

    def after_step(self, loop: LoopState, step: Step, batch: Any) -> list[Found] | None:
        if self._running is not None:
            self._run.meter.charge(Activity.NON_FINITE, self._probe.seconds)
        self._unfinished = self._running = None
        self._probe.stop()
        if self._has_reported or step.adapter.loop != "train" or self._run.recent.history is None:
            return None
        self._loop, self._latest = loop, _Tag(self._serials[loop], step, None)
        self._steps += 1
        if step.loss is not None:
            self._readings.await_number(step.loss, partial(self._receive, self._latest))
        if self._steps >= self._next_weights or self._vitals.is_rising:
            self._request_weights(self._latest, loop)
        return self._look()

    def _request_weights(self, tag: _Tag, loop: LoopState) -> None:
        """Request each weight's largest magnitude, and schedule the next read to fit the budget."""
        if torch_private.is_profiling():
            return
        recent, started = self._run.recent, time.perf_counter()
        optimizers = [reference() for reference in recent.optimizers]
        with self._run.meter.timing(Activity.NON_FINITE):
            if recent.weights.taken_at is not None:
                self._probe.choose(weights.trained(optimizers), recent.weights.is_of_cpu_weights)
            sizes = weights.measure(optimizers, recent.tensor_names)
        if sizes is None:
            return
        self._readings.request(
            sizes.values, partial(self._receive, tag._replace(names=sizes.names))
        )
        self._run.meter.charge(Activity.NON_FINITE, sizes.gpu_seconds)
        # The quickest time counts, since a launch into a full queue also waits for the job's work.
        self._weights_s = min(self._weights_s, time.perf_counter() - started + sizes.gpu_seconds)
        earned = loop.account.rate(Activity.NON_FINITE) * max(
            loop.schedule.step_seconds, _SHORTEST_STEP_S
        )
        is_opening = self._steps < _OPENING and self._steps * self._weights_s < _OPENING_S
        pause = 0 if is_opening else math.ceil(self._weights_s / earned)
        self._next_weights = self._steps + pause

    def before_weights_copy(self) -> list[Found] | None:
        return self._look_now()

    def _look_now(self) -> list[Found] | None:
        is_open = self._latest is not None and not self._has_reported
        return self._look() if is_open and self._read_weights_now() else None

    def _read_weights_now(self) -> bool:
        assert self._latest is not None and self._loop is not None
        self._request_weights(self._latest, self._loop)
        return self._run.wait_for_gpu()

    def _look(self) -> list[Found] | None:
        """Start a retry if a new loss or weight reading is not finite.

        Return the finding of a retry that has ended, if there is one to report.
        """
        first = self._take_answers()
        may_inquire = self._inquiries < _MOST_INQUIRIES or self._vitals.is_lasting
        if first is not None and self._inquiry is None and may_inquire:
            self._inquire(first)
        is_over = self._inquiry is not None and self._inquiry.retry.done()
        return self._conclude() if is_over else None

    def _receive(self, tag: _Tag, values: list[float]) -> None:
        if tag.names is None:
            is_finite = self._vitals.note_loss(tag.serial, values[0])
        else:
            sizes = dict(zip(tag.names, values, strict=True))
            is_finite = self._vitals.note_weights(tag.serial, tag.step.number, sizes)
        self._first_bad = self._first_bad or (None if is_finite else tag)

    def _take_answers(self) -> _Tag | None:
        """Process the loss and weight readings that have arrived; return the first bad one's tag.

        A reading is bad if it is not finite. Return None if none has been since the last call.
        """
        self._notice_gpu_copy()
        self._readings.deliver()
        first, self._first_bad = self._first_bad, None
        return first

    def _inquire(self, first: _Tag, exited: bool = False) -> None:
        self._inquiries += 1
        assert self._loop is not None and self._latest is not None
        if self._read_weights_now():
            self._take_answers()
            # As when a gradient scaler has skipped the update, these may be the step's own still.
            if not self._vitals.bad_weights and self._own_step != first.serial:
                self._refill_weights(self._loop, self._latest.step)
            else:
                self._use_gpu_copy()
        step = first.step
        record = StepRecord(first.serial, "train", step.number, step.batch_index)
        with self._run.meter.timing(Activity.NON_FINITE):
            self._inquiry = Inquiry(self._run, self._vitals, record, self._own_step, exited)

    def _conclude(self, is_fatal: bool = False) -> list[Found] | None:
        """Wait for the retry, and report. `is_fatal` means that the job stops at a bad loss."""
        if (inquiry := self._inquiry) is None:
            return None
        assert self._loop is not None and self._latest is not None
        with self._run.meter.timing(Activity.NON_FINITE):
            origin, self._inquiry = inquiry.wait().origin, None
        if origin is None:
            self._vitals.accept_masks()
        if origin is None and not (is_fatal or self._vitals.is_lasting):
            return None
        self._has_reported = True
        finding, loop = inquiry.finding(), self._loop
        if loop.coordinator.size > 1 and "origin" not in finding.evidence:
            notes = [*finding.evidence["notes"], _OTHER_RANKS]
            finding = replace(finding, evidence={**finding.evidence, "notes": notes})
        is_ours = finding.sites or self._run.rank == 0
        return [Found(finding, loop, self._latest.step, is_stamped=True)] if is_ours else None

    def end_loop(self, loops: list[LoopState]) -> list[Found] | None:
        return self._look_now() or self._conclude()

    def on_error(self, error: BaseException) -> list[Found] | None:
        """Trace any NaN that may have led the program to raise this error or call `sys.exit`."""
        unfinished, self._unfinished, self._running = self._unfinished, None, None
        self._probe.stop()
        if self._has_reported or self._is_in_a_fork or _is_from_outside(error):
            return None
        if health.known_crash(self._run.stream):
            return None
        is_complaint = tracer.is_about_non_finite(error)
        # A scaler's overflows are routine, and must not make a failing rank wait for the others.
        may_wait = self._probe.gpu_copy is None or not has_ranks()
        if is_complaint or (self._own_step is not None and may_wait):
            found = self._look_now()  # the last update may have spoilt the weights unseen
        else:
            found = self._look() if self._latest is not None else None
        found = found or self._conclude(is_fatal=self._vitals.has_bad_loss)
        if self._has_reported:
            return found
        if self._vitals.has_bad_loss and self._latest is not None:
            self._inquire(self._latest)
            return self._conclude(is_fatal=True)
        is_exit = isinstance(error, SystemExit) and error.code not in (0, None)
        if unfinished and (is_exit or (is_complaint and self._inquiries < _MOST_INQUIRIES)):
            self._loop, self._latest = unfinished
            self._inquire(self._latest, exited=True)
        return self._conclude()

    def close(self, gpu_idle: bool) -> None:
        inquiry = self._inquiry
        self._forget_run()
        vars(self).pop("_run", None)
        if inquiry is not None and not self._is_in_a_fork:
            inquiry.cancel()
        self._probe.close(gpu_idle and not self._is_in_a_fork)


def _is_from_outside(error: BaseException) -> bool:
    """Return whether Ctrl-C or a scheduler is ending the job, which must then not wait."""
    if not isinstance(error, SystemExit):
        return not isinstance(error, Exception)
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    is_lightnings = type(error).__name__ == "SIGTERMException"  # raised after its handler ends
    return is_lightnings or any(map(_handles_a_signal, frames))


def _handles_a_signal(frame: FrameType) -> bool:
    """Return whether a frame is a signal handler's, whose last argument is another frame."""
    arguments = inspect.getargvalues(frame)
    values = [arguments.locals.get(name) for name in arguments.args]
    values += arguments.locals.get(arguments.varargs or "") or ()
    return bool(values) and isinstance(values[-1], FrameType)
