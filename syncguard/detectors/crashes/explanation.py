"""Builds a GPU fault's finding from host-side data: the ring buffer, recent steps and a retry."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

from syncguard.base import stacks
from syncguard.detectors.crashes import culprits, messages
from syncguard.detectors.crashes.launch_log import LaunchLog
from syncguard.detectors.crashes.ring_buffer import Ring
from syncguard.findings import BETWEEN_BATCHES, Finding
from syncguard.retry import capsule, launcher, origins, saved_batch
from syncguard.retry.subject import Subject
from syncguard.retry.tracer import AFTER_THE_LOSS, FORWARD
from syncguard.runtime.recent.step_history import History, Record
from syncguard.runtime.run import Run

_CONFIRMING_S = 20.0  # a breadcrumb already names the line, so the job's end should not wait long
_RESTART = "This process can no longer use the GPU. Restart it (in a notebook, the kernel)."
_Traces = list[tuple[Record, tuple[str, ...]]]


class Explanation:
    """An explanation works out the finding for one fault. It never reads the GPU.

    Args:
        run: The run in which the GPU failed.
        history: The host's copies of that run's latest steps.
        ring: The steps and the breadcrumbs that the GPU reached.
        log: The latest launches and their markers, if they were logged.
        error: The error that Python got.
    """

    def __init__(
        self, run: Run, history: History, ring: Ring, log: LaunchLog | None, error: BaseException
    ) -> None:
        self._run, self._history = run, history
        self._marked = culprits.marked(log, ring) if log is not None else culprits.Marked()
        self._step, self._crumb = ring.culprit(self._marked.turn)
        self._error = str(error).strip().partition("\n")[0]
        if log is not None and not messages.names_a_fault(self._error):  # as cuBLAS's does not
            self._error = "\n".join(filter(None, (self._error, log.error)))
        ours = [line for line in getattr(error, "__notes__", ()) if line.startswith("[syncguard]")]
        self._notes = [*ours, *origins.after_a_race(run.publisher.report.findings)]

    def finding(self, gpu: int | None, about_breadcrumbs: str) -> Finding:
        """Save the failed step's batch, retry the step on a GPU or the CPU, and return the finding.

        The finding quotes `about_breadcrumbs` if no breadcrumb names the line.
        """
        run, step = self._run, self._step
        record = self._history.find(step.serial) if step else None
        subject, batch_file, attempts = Subject(step), None, launcher.Retry()
        traced: list[Subject] = []
        if step is not None and record is not None and record.backup is not None:
            try:
                subject, step = Subject.of(record), replace(step, loop=record.loop)
                folder = saved_batch.new_folder(run.dirpath, "crash", step.number, run.rank)
                batch_file = saved_batch.save(folder, subject.batch, step, run.rank)
                traces = self._traces(record)
                traced = [Subject.of(each) for each, _ in traces]
                attempts = self._retry(gpu, folder, subject, record, traces)
            except Exception as cause:
                attempts.tried.append(f"no retry ran: {type(cause).__name__}: {cause}")
        elif step is not None and step.batch_index == BETWEEN_BATCHES:
            attempts.tried.append("no retry ran: the fault was in no step")
        else:
            attempts.tried.append("no retry ran: there is no copy of that step's batch")
        if self._crumb is None:
            attempts.tried.insert(0, about_breadcrumbs)
        finding = messages.crash_finding(
            subject,
            self._crumb,
            attempts,
            traced,
            self._marked,
            batch_file=batch_file and str(batch_file),
            error=self._error,
            notes=[*(note.removeprefix("[syncguard] ") for note in self._notes), _RESTART],
        )
        return replace(finding, rank=run.rank)

    def _traces(self, record: Record) -> _Traces:
        """Return the steps, each with its phases, in which the retry is to look for a NaN.

        There are none if the breadcrumb's bad value is finite. If it is not finite, earlier steps
        are included, since the NaN may come from an earlier update.
        """
        if self._crumb is not None and math.isfinite(self._crumb.bad_value or 0):
            return []
        earlier = self._history.training_before(record.serial) if self._crumb else []
        return [(record, (FORWARD,)), *((each, AFTER_THE_LOSS) for each in earlier)]

    def _retry(
        self, gpu: int | None, folder: Path, subject: Subject, record: Record, traces: _Traces
    ) -> launcher.Retry:
        """Print a preliminary finding, then run the retry and return its result.

        The finding goes out first, since the job may be killed during the retry.
        """
        run, recent = self._run, self._run.recent
        if (timeout_s := run.options.retry_timeout_s) is None:
            return launcher.Retry(["no retry ran: retry_timeout_s is None"])
        so_far = subject, self._crumb, launcher.Retry(), (), self._marked
        first = messages.crash_finding(*so_far, error=self._error)
        run.publisher.reporter.preview(replace(first, rank=run.rank))
        timeout_s = min(timeout_s, _CONFIRMING_S) if self._crumb and not traces else timeout_s
        try:
            contents = capsule.contents_of(recent, record, traces)
            path = capsule.write(folder, contents, recent.weights, recent.layers)
        except Exception as cause:
            return launcher.Retry.unpicklable(cause)
        try:
            attempts = launcher.run(path, gpu, timeout_s, self._known())
        except KeyboardInterrupt:
            return launcher.Retry(["a retry: ended by Ctrl-C"])
        if attempts.fault is None and attempts.at_the_culprit is None:
            self._notes.append(capsule.about_weights(path, recent.weights.taken_at))
        return attempts

    def _known(self) -> launcher.Known:
        """Return the kernel that faulted, if known, and whether a breadcrumb has the bad value.

        They let a retry stop before it faults again. A CUDA graph, whose launch has no grid, is not
        passed on as the kernel to stop at.
        """
        culprit, launch = None, self._marked.culprit
        if launch is not None and launch.grid:
            line = stacks.site_of("", launch.stack).innermost_line
            culprit = launcher.Culprit(launch.symbol, launch.grid, *line)
        return launcher.Known(culprit, has_bad_value=self._crumb is not None)
