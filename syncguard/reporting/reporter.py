"""This module sends each distinct finding to the file, then the console, then the loggers."""

from __future__ import annotations

import contextlib
import threading
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypedDict

from syncguard.findings import KINDS, Finding
from syncguard.report import Report
from syncguard.reporting import (
    console,
    environment,
    files,
    json_format,
    merging,
    sync_table,
    terminal,
)
from syncguard.reporting.ignore import (
    IgnoreRule,
    Silencer,
    commented_kinds,
    parse_rule,
    unknown_kind,
)
from syncguard.reporting.json_format import StoredSummary, identity
from syncguard.reporting.loggers import Sink, sinks_for
from syncguard.reporting.text import printable

_LOGGER_WAIT_SECONDS = 5.0


class SavedReport(TypedDict):
    """A `SavedReport` holds a reporter's report and its ignore rules as plain values."""

    findings: list[dict[str, Any]]
    summary: dict[str, Any]
    rules: list[str]


class Reporter:
    """A `Reporter` owns one guard's outputs. An output that fails warns once, and never raises."""

    def __init__(self, report: Report, ignore: Sequence[str] = ()) -> None:
        self.report = report
        self.run_id = uuid.uuid4().hex[:12]
        self._silencer = Silencer()
        self._dirpath: Path | None = None
        self._rank = 0
        self._run: dict[str, object] = {}
        self._stored: dict[tuple[Path, str, int], dict[Hashable, str]] = {}
        """For each folder, run and rank, this maps the findings on file to their kinds."""
        self._warned: set[str] = set()
        self._sinks: list[Sink] = []
        # Two locks, so that a thread stuck in a logger cannot keep a hang off the file.
        self._lock = threading.RLock()
        self._logger_lock = threading.RLock()
        self.add_rules(map(parse_rule, ignore))

    def add_rules(self, rules: Iterable[IgnoreRule]) -> None:
        """Ignore the findings that these rules match, from now on."""
        self._silencer.add(rules)
        self.report._coverage.unused_rules = self._silencer.unused_rules()

    def save(self) -> SavedReport:
        """Return the report and ignore rules as plain values, for another process to restore."""
        summary = StoredSummary(self.run_id, self._rank, self.report)
        return SavedReport(
            findings=[json_format.to_record(finding) for finding in self.report.findings],
            summary=json_format.summary_to_record(summary, {}),
            rules=[rule.text for rule in self._silencer.rules],
        )

    def restore(self, saved: SavedReport) -> None:
        """Take over the report, the run's id and the rules that `save` returned."""
        summary = json_format.summary_from_record(saved["summary"])
        self.run_id = summary.run_id
        vars(self.report).update(vars(summary.report))
        self.report.findings = [json_format.from_record(record) for record in saved["findings"]]
        rules, unused = list(map(parse_rule, saved["rules"])), self.report._coverage.unused_rules
        self._silencer.add(rules)
        self._silencer.used.update(rule for rule in rules if rule.text not in unused)

    def open(self, dirpath: Path | None, loggers: Sequence[object] = (), rank: int = 0) -> None:
        """Start a run. With no `dirpath`, no file is written."""
        with self._lock:
            self._rank = rank
            self.use_loggers(loggers)
            self._dirpath = None
            with self._surviving("write its files"):
                self._dirpath = None if dirpath is None else Path(dirpath).absolute()
                self._run = self._run or environment.describe()
            self._note_gpu()
            self._store_summary()

    def use_loggers(self, loggers: Sequence[object]) -> None:
        """Log to these loggers from now on, if this is rank 0."""
        self._sinks = sinks_for(loggers) if self._rank == 0 else []

    def discard(self) -> None:
        """Delete the stored summary of an ended run, and its folder if that is now empty."""
        if self._dirpath is not None:
            files.summary_path(self._dirpath, self._rank, self.run_id).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                self._dirpath.rmdir()

    def publish(
        self, findings: Sequence[Finding], logger_step: int, quiet: bool = False
    ) -> list[Finding]:
        """Report this rank's findings, and return those that are new and not ignored."""
        with self._lock:
            kept = [finding for finding in findings if not self._ignores(finding)]
            new = self._add(kept)
            self.report._coverage.ignored += len(findings) - len(kept)
            self.report._coverage.repeats += len(kept) - len(new)
            self._store_findings(kept)
            if (shown := _worth_printing(new)) and not quiet:
                self._print_findings(shown)
        if new:
            self._log(lambda sink: sink.log_findings(new, self.report, logger_step))
        return new

    def preview(self, finding: Finding) -> None:
        """Print a short form of a finding whose full form will come only after a long wait."""
        with self._lock, self._surviving("lay out a finding"):
            if not self._ignores(finding):
                terminal.write(console.render_brief(finding, "below"))

    def forward(self, findings: Sequence[Finding], logger_step: int) -> None:
        """Add findings that other ranks have stored and printed to the report and the loggers."""
        with self._lock:
            new = self._add([finding for finding in findings if not self._ignores(finding)])
        if new:
            self._log(lambda sink: sink.log_findings(new, self.report, logger_step))

    def log_progress(self, logger_step: int) -> None:
        """Store the summary so far, and send its figures to the loggers."""
        with self._lock:
            self._note_gpu()
            self._store_summary()
        self._log(lambda sink: sink.log_scalars(self.report, logger_step))

    def close(self, logger_step: int, quiet: bool = False) -> None:
        """End a run. The loggers are flushed and dropped, but stay open for their owner."""
        with self._lock:
            self._store_summary()
            if self._rank == 0 and not quiet:
                with self._surviving("print its summary"):
                    terminal.write(
                        console.render_summary(self.report, self._dirpath, width=terminal.width())
                    )
        self._log(lambda sink: sink.log_summary(self.report, logger_step))
        self._sinks = []

    def _ignores(self, finding: Finding) -> bool:
        """Return whether a finding is silenced, and warn of a comment that names no kind."""
        with self._surviving("apply its ignore rules"):
            for kind in commented_kinds(finding):
                if kind not in KINDS:
                    comment = f"`# syncguard: ignore[{kind}]`"
                    self._warn(comment, f"{comment} silences nothing: {unknown_kind(kind)}")
            return self._silencer.silences(finding)
        return False

    def _add(self, findings: Sequence[Finding]) -> list[Finding]:
        """Add findings to the report, and return those that it did not have."""
        known = set(map(identity, self.report.findings))
        self.report.findings[:] = merging.distinct([*self.report.findings, *findings])
        self.report._coverage.unused_rules = self._silencer.unused_rules()
        return [finding for finding in self.report.findings if identity(finding) not in known]

    def _stored_in(self, dirpath: Path) -> dict[Hashable, str]:
        return self._stored.setdefault((dirpath, self.run_id, self._rank), {})

    def _store_findings(self, findings: Sequence[Finding]) -> None:
        """Append to this rank's file the findings that the current results folder lacks.

        That includes a finding already stored in another folder, or this one would read as clean.
        """
        if self._dirpath is None:
            return
        stored = self._stored_in(self._dirpath)
        count = len(stored)
        for finding in findings:
            if identity(finding) not in stored:
                stored[identity(finding)] = finding.kind
                with self._surviving("write its files"):
                    files.append_finding(self._dirpath, self._rank, finding, self._stamp())
        if len(stored) > count:
            self._store_summary()

    def _store_summary(self) -> None:
        if self._dirpath is None:
            return
        kinds = tuple(dict.fromkeys(self._stored_in(self._dirpath).values()))
        summary = StoredSummary(self.run_id, self._rank, self.report, kinds)
        with self._surviving("write its files"):
            files.write_summary(self._dirpath, summary, self._stamp())

    def _stamp(self) -> dict[str, object]:
        """Return the description of the run that goes with each stored record."""
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        return {"id": self.run_id, "time": now, **self._run}

    def _note_gpu(self) -> None:
        if self._dirpath and "gpu" not in self._run and (name := environment.gpu_name()):
            self._run["gpu"] = name

    def _print_findings(self, findings: Sequence[Finding]) -> None:
        """Print findings in full, or just their messages if laying them out fails."""
        text = "\n".join(f"{console.PREFIX} {f.kind}: {printable(f.message)}" for f in findings)
        with self._surviving("lay out a finding"):
            text = console.render_findings(findings, terminal.width())
        terminal.write(text)

    def _log(self, write: Callable[[Sink], None]) -> None:
        """Write to each logger in turn. One that fails does not keep the others from theirs."""
        if not self._sinks:
            return
        if not self._logger_lock.acquire(timeout=_LOGGER_WAIT_SECONDS):
            self._warn("busy", "could not log, because another thread is stuck in a logger.")
            return
        try:
            for sink in self._sinks:
                with self._surviving(f"log to {sink.name}"):
                    write(sink)
        finally:
            self._logger_lock.release()

    @contextlib.contextmanager
    def _surviving(self, action: str) -> Iterator[None]:
        """Turn an error in the block into a warning that the guard could not do `action`."""
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            self._warn(action, f"could not {action} ({cause}). The other outputs carry on.")

    def _warn(self, topic: str, text: str) -> None:
        """Print a warning, unless there has been one on this topic."""
        if topic not in self._warned:
            self._warned.add(topic)
            terminal.tell(f"warning: {text}")


def _worth_printing(findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings to print in full. The summary mentions the advice that is left out."""
    shows_syncs = sync_table.are_worth_printing([found for found in findings if found.is_host_sync])

    def is_shown(finding: Finding) -> bool:
        if finding.is_host_sync:
            return shows_syncs
        return not finding.is_advice or finding.evidence.get("wants_determinism") is True

    return list(filter(is_shown, findings))
