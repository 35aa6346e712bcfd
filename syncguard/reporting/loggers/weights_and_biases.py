"""This module adds scalars, a table of findings and alerts to the user's own W&B run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from syncguard.findings import Finding
from syncguard.report import Report
from syncguard.reporting import console, evidence, summary
from syncguard.reporting.json_format import identity
from syncguard.reporting.loggers.base import Sink, axis_of
from syncguard.reporting.paths import where
from syncguard.reporting.text import printable, printable_lines

TABLE_COLUMNS = ("kind", "step", "loop", "ranks", "where", "message", "fix", "details")

_WANDB_STEP = "syncguard/step"
_ALERT_TITLE_CHARS = 63
_ALERT_TEXT_CHARS = 4000


def current_run(_: object) -> object:
    """Return the process's W&B run, or None until the framework has started it."""
    return getattr(sys.modules.get("wandb"), "run", None)


class WandbSink(Sink):
    """A `WandbSink` writes to a run on an axis of its own, so that the user's steps do not move."""

    name = "W&B"

    def __init__(self, find_target: Callable[[Any], Any], logger: object) -> None:
        super().__init__(find_target, logger)
        self._defined: set[str] = set()

    def log_findings(self, new: Sequence[Finding], report: Report, logger_step: int) -> None:
        import wandb

        if self._target is None:
            return
        self.log_scalars(report, logger_step)
        for finding in new:
            if not finding.is_advice:
                self._alert(finding, summary.bugs(report))
        # All findings so far, because a table that is still pending is replaced by the next.
        rows = [_table_row(finding) for finding in report.findings]
        table = wandb.Table(columns=list(TABLE_COLUMNS), data=rows)
        self._log({"syncguard/findings_table": table})

    def log_scalars(self, report: Report, logger_step: int) -> None:
        if self._target is None:
            return
        axis = axis_of(self._logger)
        axis.advance(logger_step, is_news=False)
        self._log(values := axis.values(report))
        kinds = sorted({finding.kind for finding in summary.bugs(report)})
        status = summary.status(report)
        self._target.summary.update(
            {**values, "syncguard/status": status, "syncguard/kinds": ",".join(kinds)}
        )

    def log_summary(self, report: Report, logger_step: int) -> None:
        self.log_scalars(report, logger_step)
        if self._target is not None:
            self._target.summary.update({"syncguard/summary": console.render_summary(report)})

    def _alert(self, finding: Finding, bugs: Sequence[Finding]) -> None:
        # W&B drops an alert whose title it has just seen, so each title has the bug's number.
        number = [identity(bug) for bug in bugs].index(identity(finding)) + 1
        title = f"SyncGuard bug {number}: {finding.kind} at step {finding.step}"
        text = console.render_finding(finding)
        self._target.alert(
            title=title[:_ALERT_TITLE_CHARS], text=text[:_ALERT_TEXT_CHARS], level="WARN"
        )

    def _log(self, values: Mapping[str, object]) -> None:
        row = {**values, _WANDB_STEP: axis_of(self._logger).step}
        # Lightning ties every undefined key to its own step, which W&B then copies into our rows.
        for key in sorted(row.keys() - self._defined):
            step_metric = None if key == _WANDB_STEP else _WANDB_STEP
            self._target.define_metric(key, step_metric=step_metric)
            self._defined.add(key)
        # A commit would shift the user's steps, and a step of ours would drop their points.
        self._target.log(row, commit=False)


def _table_row(finding: Finding) -> list[object]:
    return [
        finding.kind,
        finding.step,
        finding.loop,
        ", ".join(map(str, evidence.ranks(finding))),
        "; ".join(
            f"{printable(where(site))} {evidence.library_heading(site)}".rstrip()
            for site in finding.sites
        ),
        printable_lines(finding.message),
        printable_lines(finding.fix),
        console.render_finding(finding),
    ]
