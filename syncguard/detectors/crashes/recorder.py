"""Records each step cheaply and with no sync, so that the first crash is enough to explain."""

from __future__ import annotations

import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from syncguard.base.process import process
from syncguard.cuda import health
from syncguard.detectors.crashes import messages, postmortem, saved_batch
from syncguard.detectors.crashes.batch_backup import BatchBackup
from syncguard.detectors.crashes.breadcrumbs import Breadcrumbs
from syncguard.detectors.crashes.retry import capsule, launcher
from syncguard.detectors.crashes.ring_buffer import StepRecord
from syncguard.detectors.crashes.shared_memory import MappedRing
from syncguard.detectors.crashes.step_history import History, Record
from syncguard.detectors.crashes.weight_backup import WeightBackup
from syncguard.findings import Finding
from syncguard.options import Options
from syncguard.runtime.adapter import Step

_CONFIRMING_S = 20.0  # a breadcrumb already names the line, so the finding should not wait long
_RESTART = "This process can no longer use the GPU. Restart it (in a notebook, the kernel)."


class Recorder:
    """One run's record of the steps that the GPU may not have finished."""

    def __init__(
        self, options: Options, weights: WeightBackup, dirpath: Path | None, rank: int
    ) -> None:
        self._options, self._dirpath, self._rank = options, dirpath, rank
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.stream = torch.cuda.current_stream()
        self.stream.query()  # makes the context current for the driver
        health.protect_forks()
        while process.abandoned_rings and health.becomes_idle():
            process.abandoned_rings.pop().close()
        self._mapped = MappedRing()
        self.ring = self._mapped.ring
        self._history, self._weights = History(self.device), weights
        self.backups = self._history.backups
        self.breadcrumbs: Breadcrumbs | None = None
        if options.breadcrumbs:
            has_retry = options.retry_timeout_s is not None
            self.breadcrumbs = Breadcrumbs(self._mapped, self.device, has_retry)
        self._serial = self._finished = 0
        self._autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else None
        self._announcement: Path | None = None
        if dirpath is not None and self._mapped.path is not None:
            with suppress(OSError):
                self._announcement = postmortem.announce(dirpath, rank, self._mapped.path)

    def start_step(self, step: Step, backup: BatchBackup | None, step_seconds: float) -> None:
        """Raises CUDA's error if the GPU has failed in an earlier step."""
        self._serial = serial = self._serial + 1
        self._history.add(serial, step, backup, self._weights.own_modules)
        self.ring.start_step(serial, step.adapter.loop, step.number, step.batch_index)
        earlier, self._finished = self._finished, self.ring.finished
        if self._finished == earlier:  # a GPU that has just got through a step is not asked
            self.stream.query()
        else:
            self._history.forget(before=self._finished)
        if self.breadcrumbs is not None:
            self.breadcrumbs.review(step_seconds)

    def finish_step(self) -> None:
        self._mapped.finish_step(self._serial)
        if self._history.is_watching:
            self._history.note_draws()

    def settle(self) -> None:
        """A sync can succeed while CUDA is giving up on a failed step, so the ring decides."""
        torch.cuda.synchronize(self.device)
        self._history.forget(before=min(self._serial, self.ring.finished + 1))

    def explain(self, error: BaseException) -> Finding:
        """Only what is on the host is read from here on."""
        health.leak(self._history)
        step, crumb = self.ring.culprit()
        record = self._history.find(step.serial) if step else None
        notes = [line for line in getattr(error, "__notes__", ()) if line.startswith("[syncguard]")]
        batch, batch_file, attempts = None, None, launcher.Retry()
        if step is not None and record is not None and record.backup is not None:
            step = StepRecord(step.serial, record.step.adapter.loop, step.number, step.batch_index)
            try:
                batch, folder = saved_batch.plain(record.backup.batch), self._folder(step)
                batch_file = saved_batch.save(folder, batch, step, self._rank)
                attempts = self._retry(folder, record, notes, confirms=crumb is not None)
            except Exception as cause:
                attempts.tried.append(f"no retry ran: {type(cause).__name__}: {cause}")
        else:
            attempts.tried.append("no retry ran: there is no copy of that step's batch")
        if crumb is None:
            attempts.tried.insert(0, self._about_breadcrumbs())
        return messages.crash_finding(
            step,
            crumb,
            attempts,
            batch,
            batch_file=batch_file and str(batch_file),
            error=str(error).strip().partition("\n")[0],
            notes=[*(note.removeprefix("[syncguard] ") for note in notes), _RESTART],
        )

    def _about_breadcrumbs(self) -> str:
        if self.breadcrumbs is None:
            return "breadcrumbs: turned off"
        partial = self.breadcrumbs.thinned or self.breadcrumbs.dropped
        return "breadcrumbs: all in range" + (", but some calls left none" if partial else "")

    def _folder(self, step: StepRecord) -> Path:
        if self._dirpath is not None:
            self._dirpath.mkdir(parents=True, exist_ok=True)
        prefix = f"crash-step{step.number}-rank{self._rank}-"
        return Path(tempfile.mkdtemp(prefix=prefix, dir=self._dirpath))

    def _retry(
        self, folder: Path, record: Record, notes: list[str], confirms: bool
    ) -> launcher.Retry:
        timeout_s, step = self._options.retry_timeout_s, record.step
        if timeout_s is None or record.backup is None:
            return launcher.Retry(["no retry ran: retry_timeout_s is None"])
        timeout_s = min(timeout_s, _CONFIRMING_S) if confirms else timeout_s
        contents = capsule.Contents(
            step.adapter.standalone_step(step),
            record.backup.batch,
            record.generators,
            record.attributes,
            trains=step.adapter.guesses_loop or step.adapter.loop == "train",
            autocast=self._autocast,
        )
        try:
            path = capsule.write(folder, contents, self._weights)
        except Exception as cause:
            reason = f"{type(cause).__name__}: {cause}"
            return launcher.Retry([f"no retry ran: the step cannot be pickled ({reason})"])
        try:
            attempts = launcher.run(path, self.device.index, timeout_s)
        except KeyboardInterrupt:
            return launcher.Retry(["a retry: ended by Ctrl-C"])
        if attempts.fault is None:
            zeroed = capsule.read_header(path)["zeroed"]
            missing = (
                f", and zeros for {zeroed} tensors that were too large to keep" if zeroed else ""
            )
            notes.append(f"The retry had the weights of step {self._weights.taken_at}{missing}.")
        return attempts

    def close(self, idle: bool) -> None:
        if self.breadcrumbs is not None:
            self.breadcrumbs.close()
        if self._announcement is not None:
            self._announcement.unlink(missing_ok=True)
        self._mapped.unlink()
        if idle:
            self._mapped.close()
        else:
            process.abandoned_rings.append(self._mapped)
            if health.known_crash(self.stream):
                health.leak(self._history)
