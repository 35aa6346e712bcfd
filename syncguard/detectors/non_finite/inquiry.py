"""Retries the latest steps in another process to see where a NaN began, while the job goes on."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections import Counter
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any

import torch

from syncguard.cuda import health
from syncguard.detectors.non_finite.vitals import Vitals
from syncguard.findings import Finding, Site
from syncguard.reporting import terminal
from syncguard.retry import capsule, launcher, origins, saved_batch, tracer
from syncguard.retry.saved_batch import StepRecord
from syncguard.retry.subject import Subject
from syncguard.retry.tracer import AFTER_THE_LOSS, FORWARD
from syncguard.runtime.recent.step_history import Record
from syncguard.runtime.recent.steps import RecentSteps
from syncguard.runtime.run import Run
from syncguard.state import host_memory

_SPARE_BYTES = 2 << 30
_DIVERGED = "Lower the learning rate, warm it up, or clip the gradients."
_UNKNOWN = (
    "Resume from a checkpoint before that step under torch.autograd.detect_anomaly(), and\n"
    "compare the weights' sizes with earlier ones."
)


class Inquiry:
    """An inquiry retries the steps that led to a NaN or an infinity, and words the finding."""

    def __init__(
        self, run: Run, vitals: Vitals, step: StepRecord, own_step: int | None, exited: bool
    ) -> None:
        """Start the retry.

        Args:
            run: The run whose recent steps are retried.
            vitals: What the latest losses and weights have shown.
            step: The step at which something was first seen not to be finite.
            own_step: The serial of the turn that the copy of the weights was made in, if any.
            exited: Whether the step raised or ended the program before it returned a loss.
        """
        self._run, self._evidence, recent = run, vitals.evidence(), run.recent
        self._divergence = vitals.divergence()
        loss = vitals.losses.get(step.serial, 0.0)
        self._symptom = "The weights stopped being finite."
        if exited:
            self._symptom = "The step stopped at a value that was not finite."
        elif not math.isfinite(loss):
            self._symptom = f"The loss became {'NaN' if math.isnan(loss) else 'infinite'}."
        record = recent.history.find(step.serial) if recent.history else None
        kept = recent.history.training_before(step.serial + 1) if recent.history else []
        records = {each.serial: each for each in (*kept, record) if each is not None}
        # Each of these holds a copy of its batch, since the history will reuse its buffers.
        subjects = {serial: Subject.of(each) for serial, each in records.items()}
        self._subject = subjects.get(step.serial) or Subject(step)
        self._notes: list[str] = []
        self._limit = launcher.TimeLimit(run.options.retry_timeout_s or 0.0)
        self.retry: Future[launcher.Retry] = Future()
        traces = _traces(kept, vitals)
        traces.sort(key=lambda trace: trace[0].serial != own_step)
        taken_at, divergence = recent.weights.taken_at or 0, self._divergence
        self._has_recent_weights = divergence is not None and taken_at > divergence[0].step
        steps = [subjects[each.serial] for each in reversed(kept)]
        bad_fields = list(map(_bad_fields, steps))
        self._bad_input = _new_bad_input(steps, bad_fields)
        counts = Counter(itertools.chain(*bad_fields))
        self._often_bad = tuple(path for path, count in counts.items() if count > 1)
        if exited:
            traces = [(record, (FORWARD,))] if record and record.backup else []
        self._traced = [subjects[each.serial] for each, _ in traces]
        try:
            self._start(recent, traces)
        except Exception as cause:
            self.retry.set_result(launcher.Retry.unpicklable(cause))

    def _start(self, recent: RecentSteps, traces: list[tuple[Record, tuple[str, ...]]]) -> None:
        gpu, reason = _gpu_with_room(recent.weights.device), ""
        if self._run.options.retry_timeout_s is None:
            reason = "retry_timeout_s is None"
        elif not traces or recent.weights.taken_at is None:
            reason = "there is no copy of that step's batch or weights"
        elif not host_memory.has_room(_SPARE_BYTES + 6 * recent.weights.nbytes):
            reason = "the host has too little free memory"
        if reason:
            self.retry.set_result(launcher.Retry([f"no retry ran: {reason}"]))
            return
        with ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile())  # it cannot outlive the job
            contents = capsule.contents_of(recent, traces[0][0], traces)
            contents.often_bad = self._often_bad
            capsule.dump(file, contents, recent.weights, recent.layers)
            path, limit = capsule.path_of(file.fileno()), self._limit
            self._notes.append(capsule.about_weights(path, recent.weights.taken_at))
            stack.pop_all()

        def retry() -> launcher.Retry:
            with file:
                return launcher.trace(path, gpu, limit)

        self.retry = health.on_helper_thread(retry, recent.weights.device)

    def wait(self) -> launcher.Retry:
        """Wait for the retry. If that takes long, the user is told why."""
        with terminal.announcing(self._limit.notice("where a NaN or an infinity began")):
            return self.retry.result()

    def cancel(self) -> None:
        """End the retry, and wait until its processes and files are gone."""
        self._limit.cancel()
        self.retry.exception()

    def finding(self) -> Finding:
        retry, subject = self.retry.result(), self._subject
        evidence: dict[str, Any] = {**self._evidence}
        sites: tuple[Site, ...] = ()
        if retry.origin is not None and self._outweighs_divergence(retry.origin):
            subject = self._traced[retry.origin["trace"]]
            cause, fix, site, found = origins.explain(retry.origin, subject)
            sites, evidence = (site,), {**found, **evidence, "found_by": retry.how}
        elif self._divergence is not None and not self._bad_input:
            (before, after), fix, evidence["origin"] = self._divergence, _DIVERGED, "divergence"
            cause = (
                f"Training had diverged: {after.name} reached {after.size:.3g} at step "
                f"{after.step}, where no weight was above {before.size:.3g} at step {before.step}."
            )
        else:
            cause, fix = origins.NOT_TRACED, _UNKNOWN
            if self._bad_input:
                cause += f" {self._bad_input} held a NaN or an infinity, as no batch before it did."
                fix = "Clean or drop that sample, unless the model is meant to mask the value."
            evidence |= {**subject.about_samples(()), "tried": retry.tried, "notes": self._notes}
        if race := origins.after_a_race(self._run.publisher.report.findings):
            if sites:
                evidence["notes"] = race
            else:  # the race is a better lead than the learning rate
                (fix,) = race
        if "origin" not in evidence or sites:
            evidence |= self._save(subject)
        message = f"{self._symptom}\n{cause}"
        return subject.stamp(
            Finding(kind="non-finite", message=message, fix=fix, sites=sites, evidence=evidence)
        )

    def _outweighs_divergence(self, origin: dict[str, Any]) -> bool:
        """Return whether to report the origin that a retry traced, rather than weight divergence.

        Weights that have blown up overflow in some operator, and in some samples first. So a sample
        is then the cause only if it contained the NaN or infinity, or if it fails under older and
        sounder weights.
        """
        is_input = origin["was_held"] and origin["holder"].startswith("batch")
        fails_anyway = origin.get("rows") and not self._has_recent_weights
        return bool(is_input or fails_anyway or not self._divergence)

    def _save(self, subject: Subject) -> dict[str, str]:
        run, step = self._run, subject.step
        with suppress(OSError):
            if run.dirpath is not None and step is not None and subject.batch is not None:
                folder = saved_batch.new_folder(run.dirpath, "non-finite", step.number, run.rank)
                return {"batch_file": str(saved_batch.save(folder, subject.batch, step, run.rank))}
        return {}


def _traces(kept: list[Record], vitals: Vitals) -> list[tuple[Record, tuple[str, ...]]]:
    """Return the steps to retry, each with the phases, such as forward, to search for a NaN.

    A step whose real loss was finite needs no search of its forward pass.
    """
    traces: list[tuple[Record, tuple[str, ...]]] = []
    for record in kept:
        loss = vitals.losses.get(record.serial)
        if loss is None and record.serial > vitals.finite_at:
            traces.insert(0, (record, (FORWARD, *AFTER_THE_LOSS)))
        elif loss is not None and not math.isfinite(loss):
            traces.append((record, (FORWARD,)))
        elif vitals.bad_weights:
            traces.append(
                (record, AFTER_THE_LOSS if loss is not None else (FORWARD, *AFTER_THE_LOSS))
            )
    return traces


def _bad_fields(step: Subject) -> list[str]:
    return [path for path, tensor in saved_batch.fields(step.batch) if tracer.non_finite_in(tensor)]


def _new_bad_input(steps: list[Subject], bad_fields: list[list[str]]) -> str:
    """Return the path and step of the first batch field to become non-finite, as text, or ""."""
    earlier: list[str] | None = None
    for subject, bad in zip(steps, bad_fields, strict=True):
        assert subject.step is not None
        new = [path for path in bad if earlier is not None and path not in earlier]
        if new and not subject.was_overwritten:
            return f"{new[0]} of step {subject.step.number}"
        earlier = [*(earlier or ()), *bad]
    return ""


def _gpu_with_room(device: torch.device | None) -> int | None:
    """Return the GPU's index if a retry can use it without the job running short of memory."""
    if device is None:
        return None
    needed = 2 * torch.cuda.max_memory_reserved(device) + _SPARE_BYTES
    return device.index if torch.cuda.mem_get_info(device)[0] >= needed else None
