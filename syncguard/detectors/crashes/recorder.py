"""Records each step cheaply and with no sync, so that the first crash is enough to explain."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from syncguard.base import python_private
from syncguard.base.process import process
from syncguard.cuda import health
from syncguard.detectors.crashes import messages, postmortem
from syncguard.detectors.crashes.breadcrumbs import Breadcrumbs
from syncguard.detectors.crashes.ring_buffer import Crumb
from syncguard.detectors.crashes.shared_memory import MappedRing
from syncguard.findings import BETWEEN_BATCHES, Finding
from syncguard.retry import capsule, launcher, origins, saved_batch
from syncguard.retry.tracer import AFTER_THE_LOSS, FORWARD
from syncguard.runtime.account import Activity
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.recent.step_history import Record
from syncguard.runtime.run import Run

_CONFIRMING_S = 20.0  # a breadcrumb already names the line, so the finding should not wait long
_RESTART = "This process can no longer use the GPU. Restart it (in a notebook, the kernel)."


class CrashRecorder:
    """A crash recorder keeps one run's record of the steps that the GPU may not have finished."""

    def __init__(self, run: Run) -> None:
        options, recent = run.options, run.recent
        self._options, self._dirpath, self._rank = options, run.dirpath, run.rank
        self._meter = run.meter
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.stream = torch.cuda.current_stream()
        self.stream.query()  # makes the context current for the driver
        while process.abandoned_rings and health.becomes_idle():
            process.abandoned_rings.pop().close()
        self.mapped = MappedRing()
        self.ring = self.mapped.ring
        assert recent.history is not None
        self._recent, self._history = recent, recent.history
        self.breadcrumbs: Breadcrumbs | None = None
        if options.breadcrumbs:
            has_retry = options.retry_timeout_s is not None
            self.breadcrumbs = Breadcrumbs(
                self.mapped, self.device, has_retry, recent.running_layer
            )
        self.serial = self._finished = 0
        self._marker: postmortem.Marker | None = None
        if run.dirpath is not None and self.mapped.path is not None:
            with suppress(OSError):
                self._marker = postmortem.Marker(run.dirpath, run.rank, self.mapped.path)
        recent.is_told_of_progress = True

    def begin(self, loop: str, number: int, batch_index: int) -> None:
        """Write down that the latest turn begins, and have the GPU mark the end of the last."""
        self.serial = self._recent.serial
        self.mapped.finish_step(self.ring.started)
        self.ring.start_step(self.serial, loop, number, batch_index)

    def review(self, loop: LoopState) -> None:
        """Forget the turns that the GPU has finished, or raise CUDA's error if it has failed."""
        earlier, self._finished = self._finished, self.ring.finished
        if self._finished == earlier:  # a GPU that has just got through a step is not asked
            self.stream.query()
        else:
            self._history.forget(before=self._finished)
        if self.breadcrumbs is not None:
            allowance = loop.account.rate(Activity.BREADCRUMBS) * loop.schedule.step_seconds
            spent = self.breadcrumbs.review(loop.schedule.step_seconds, allowance)
            self._meter.charge(Activity.BREADCRUMBS, spent)

    def settle(self) -> None:
        """Forget the finished turns.

        A sync can succeed while CUDA gives up on a step, so the ring decides.
        """
        torch.cuda.synchronize(self.device)
        self._history.forget(before=min(self.ring.started, self.ring.finished + 1))

    def explain(self, error: BaseException, earlier: Sequence[Finding]) -> Finding:
        """Return the finding for a GPU that has failed, given the run's `earlier` findings.

        This reads only what is on the host.
        """
        python_private.leak(self._history)
        step, crumb = self.ring.culprit()
        record = self._history.find(step.serial) if step else None
        notes = [line for line in getattr(error, "__notes__", ()) if line.startswith("[syncguard]")]
        notes += origins.after_a_race(earlier)
        subject, batch_file, attempts = messages.Subject(step), None, launcher.Retry()
        traced: list[messages.Subject] = []
        if step is not None and record is not None and record.backup is not None:
            try:
                subject, step = messages.Subject.of(record), replace(step, loop=record.loop)
                folder = saved_batch.new_folder(self._dirpath, "crash", step.number, self._rank)
                batch_file = saved_batch.save(folder, subject.batch, step, self._rank)
                traces = self._traces(record, crumb)
                traced = [messages.Subject.of(each) for each, _ in traces]
                attempts = self._retry(folder, record, traces, notes, confirms=crumb is not None)
            except Exception as cause:
                attempts.tried.append(f"no retry ran: {type(cause).__name__}: {cause}")
        elif step is not None and step.batch_index == BETWEEN_BATCHES:
            attempts.tried.append("no retry ran: the fault was in no step")
        else:
            attempts.tried.append("no retry ran: there is no copy of that step's batch")
        if crumb is None:
            attempts.tried.insert(0, self._about_breadcrumbs())
        return messages.crash_finding(
            subject,
            crumb,
            attempts,
            traced,
            batch_file=batch_file and str(batch_file),
            error=str(error).strip().partition("\n")[0],
            notes=[*(note.removeprefix("[syncguard] ") for note in notes), _RESTART],
        )

    def _traces(self, record: Record, crumb: Crumb | None) -> list[tuple[Record, tuple[str, ...]]]:
        """Return the steps to search for a NaN.

        It may be from an earlier update, unless a breadcrumb shows none.
        """
        if crumb is not None and math.isfinite(crumb.bad_value or 0):
            return []
        earlier = self._history.training_before(record.serial) if crumb else []
        return [(record, (FORWARD,)), *((each, AFTER_THE_LOSS) for each in earlier)]

    def _about_breadcrumbs(self) -> str:
        if self.breadcrumbs is None:
            return "breadcrumbs: turned off"
        partial = self.breadcrumbs.thinned or self.breadcrumbs.left_out
        return "breadcrumbs: all in range" + (", but some calls left none" if partial else "")

    def _retry(
        self,
        folder: Path,
        record: Record,
        traces: list[tuple[Record, tuple[str, ...]]],
        notes: list[str],
        confirms: bool,
    ) -> launcher.Retry:
        if (timeout_s := self._options.retry_timeout_s) is None:
            return launcher.Retry(["no retry ran: retry_timeout_s is None"])
        timeout_s = min(timeout_s, _CONFIRMING_S) if confirms and not traces else timeout_s
        try:
            path = capsule.write(
                folder,
                capsule.contents_of(self._recent, record, traces),
                self._recent.weights,
                self._recent.layers,
            )
        except Exception as cause:
            return launcher.Retry.unpicklable(cause)
        try:
            attempts = launcher.run(path, self.device.index, timeout_s)
        except KeyboardInterrupt:
            return launcher.Retry(["a retry: ended by Ctrl-C"])
        if attempts.fault is None:
            notes.append(capsule.about_weights(path, self._recent.weights.taken_at))
        return attempts

    def close(self, idle: bool) -> None:
        self._recent.is_told_of_progress = False
        if self.breadcrumbs is not None:
            self.breadcrumbs.close()
        if self._marker is not None:
            self._marker.remove()
        self.mapped.unlink()
        if idle:
            self.mapped.close()
        else:
            process.abandoned_rings.append(self.mapped)
            if health.known_crash(self.stream):
                python_private.leak(self._history)
