"""Writes to the user's own TensorBoard and W&B loggers, without importing either up front."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from syncguard.findings import Finding
from syncguard.report import Report
from syncguard.reporting import console, evidence, summary, sync_table
from syncguard.reporting.json_format import identity
from syncguard.reporting.paths import where
from syncguard.reporting.text import printable, printable_lines

TABLE_COLUMNS = ("kind", "step", "loop", "ranks", "where", "message", "fix", "details")

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_WANDB_STEP = "syncguard/step"
_ALERT_TITLE_CHARS = 63
_ALERT_TEXT_CHARS = 4000


def scalars(report: Report) -> dict[str, float]:
    return {
        "syncguard/findings": len(summary.bugs(report)),
        "syncguard/checks": report.checks,
        "syncguard/skipped": sum(report.skipped.values()),
        "syncguard/host_syncs": sync_table.calls_per_step(summary.host_syncs(report)),
        "syncguard/overhead": summary.overhead(report),
        "syncguard/cuda_checked": int(report.cuda_checked),
    }


class Sink:
    """Writes to one logger of the user's. `attribute` names its writer or its run."""

    name: str

    def __init__(self, logger: object, attribute: str | None) -> None:
        self._logger = logger
        self._attribute = attribute

    @property
    def _target(self) -> Any:
        # Looked up on each use: Lightning makes its writer, or starts its run, on first access.
        return getattr(self._logger, self._attribute) if self._attribute else self._logger

    def log_findings(self, new: Sequence[Finding], report: Report, logger_step: int) -> None: ...

    def log_scalars(self, report: Report, logger_step: int) -> None: ...

    def log_summary(self, report: Report, logger_step: int) -> None: ...


class TensorBoardSink(Sink):
    name = "TensorBoard"

    def log_findings(self, new: Sequence[Finding], report: Report, logger_step: int) -> None:
        # TensorBoard shows one text for a tag and step, so each text holds all of its kind.
        for kind in dict.fromkeys(finding.kind for finding in new):
            same_kind = [finding for finding in report.findings if finding.kind == kind]
            self._add_text(kind, console.render_findings(same_kind), logger_step)
        self.log_scalars(report, logger_step)
        self._target.flush()

    def log_scalars(self, report: Report, logger_step: int) -> None:
        for tag, value in scalars(report).items():
            self._target.add_scalar(tag, value, logger_step)

    def log_summary(self, report: Report, logger_step: int) -> None:
        self.log_scalars(report, logger_step)
        self._add_text("summary", console.render_summary(report), logger_step)
        self._target.flush()

    def _add_text(self, name: str, text: str, logger_step: int) -> None:
        # The text is read as Markdown. An indented block, unlike a fence, cannot be closed early.
        self._target.add_text(f"syncguard/{name}", textwrap.indent(text, "    "), logger_step)


class WandbSink(Sink):
    name = "W&B"

    def __init__(self, logger: object, attribute: str | None) -> None:
        super().__init__(logger, attribute)
        self._defined: set[str] = set()

    def log_findings(self, new: Sequence[Finding], report: Report, logger_step: int) -> None:
        import wandb

        self.log_scalars(report, logger_step)
        for finding in new:
            if not finding.is_advice:
                self._alert(finding, summary.bugs(report))
        # All findings so far, because a table that is still pending is replaced by the next.
        rows = [_table_row(finding) for finding in report.findings]
        table = wandb.Table(columns=list(TABLE_COLUMNS), data=rows)
        self._log({"syncguard/findings_table": table}, logger_step)

    def log_scalars(self, report: Report, logger_step: int) -> None:
        values = scalars(report)
        self._log(values, logger_step)
        kinds = sorted({finding.kind for finding in summary.bugs(report)})
        status = summary.status(report)
        self._target.summary.update(
            {**values, "syncguard/status": status, "syncguard/kinds": ",".join(kinds)}
        )

    def log_summary(self, report: Report, logger_step: int) -> None:
        self.log_scalars(report, logger_step)
        self._target.summary.update({"syncguard/summary": console.render_summary(report)})

    def _alert(self, finding: Finding, bugs: Sequence[Finding]) -> None:
        # W&B drops an alert whose title it has just seen, so each title has the bug's number.
        number = [identity(bug) for bug in bugs].index(identity(finding)) + 1
        title = f"SyncGuard bug {number}: {finding.kind} at step {finding.step}"
        text = console.render_finding(finding)
        self._target.alert(
            title=title[:_ALERT_TITLE_CHARS], text=text[:_ALERT_TEXT_CHARS], level="WARN"
        )

    def _log(self, values: Mapping[str, object], logger_step: int) -> None:
        row = {**values, _WANDB_STEP: logger_step}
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


def _sink_for(logger: object) -> Sink | None:
    for cls in type(logger).__mro__:
        package, name = cls.__module__.partition(".")[0], cls.__name__
        if package in _LIGHTNING and name == "TensorBoardLogger":
            return TensorBoardSink(logger, "experiment")
        if package in _LIGHTNING and name == "WandbLogger":
            return WandbSink(logger, "experiment")
        if (package, name) == ("ignite", "TensorboardLogger"):
            return TensorBoardSink(logger, "writer")
        if (package, name) == ("ignite", "WandBLogger"):
            return WandbSink(logger, "run")
        if package in ("torch", "tensorboardX") and name == "SummaryWriter":
            return TensorBoardSink(logger, None)
        if (cls.__module__, name) == ("wandb.sdk.wandb_run", "Run"):
            return WandbSink(logger, None)
    return None


def is_supported_logger(obj: object) -> bool:
    """Whether `obj` is a TensorBoard or W&B logger, a SummaryWriter or a W&B run."""
    return _sink_for(obj) is not None


def sinks_for(loggers: Iterable[object]) -> list[Sink]:
    once_each = {id(logger): logger for logger in loggers}.values()
    return [sink for sink in map(_sink_for, once_each) if sink is not None]
