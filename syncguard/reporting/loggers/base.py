"""This module chooses the scalars and texts that go to a logger, and their step numbers."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from syncguard.findings import Finding
from syncguard.report import Report
from syncguard.reporting import console, summary, sync_table

_TOTALS = ("syncguard/findings", "syncguard/checks", "syncguard/skipped")


def scalars(report: Report) -> dict[str, float]:
    """Return the figures that every logger gets, by their tags."""
    return {
        "syncguard/findings": len(summary.bugs(report)),
        "syncguard/checks": report.checks,
        "syncguard/skipped": sum(report.skipped.values()),
        "syncguard/host_syncs": sync_table.calls_per_step(summary.host_syncs(report)),
        "syncguard/overhead": summary.overhead(report),
        "syncguard/cuda_checked": int(report.cuda_checked),
    }


class Axis:
    """An `Axis` chooses the steps at which all guards write to one logger.

    Its steps only go up, because TensorBoard drops a tag's points from a step on when that step
    comes again. If a step is already used, a write of scalars alone is dropped, and one with a
    finding or the summary goes to the next free step.
    """

    def __init__(self) -> None:
        self.step = -1
        self._latest: dict[int, tuple[Report, dict[str, float]]] = {}
        """This holds each guard's latest figures, by the id of its report. The report is kept too,
        so that no other gets its id."""

    def advance(self, step: int, is_news: bool) -> bool:
        """Advance to the step for the next write, and return False if that write is dropped.

        A write at a step that is already used is dropped unless `is_news` is true.
        """
        if step <= self.step and not is_news:
            return False
        self.step = max(step, self.step + 1)
        return True

    def values(self, report: Report) -> dict[str, float]:
        """Store one guard's latest scalars, and return the combined scalars of all guards."""
        self._latest[id(report)] = report, scalars(report)
        rows = [row for _, row in self._latest.values()]
        return {tag: (sum if tag in _TOTALS else max)([r[tag] for r in rows]) for tag in rows[0]}


_axes: dict[int, Axis] = {}


def axis_of(logger: object) -> Axis:
    """Return a logger's axis. It is kept by id, since a logger need not be hashable."""
    if id(logger) not in _axes:
        weakref.finalize(logger, _axes.pop, id(logger))
        _axes[id(logger)] = Axis()
    return _axes[id(logger)]


class Sink:
    """A `Sink` writes to one of the user's loggers. A subclass knows that logger's methods."""

    name: str

    def __init__(self, find_target: Callable[[Any], Any], logger: object) -> None:
        self._find_target, self._logger = find_target, logger

    @property
    def _target(self) -> Any:
        """Return the logger's writer or run, or None if the framework has not yet made it."""
        return self._find_target(self._logger)

    def log_findings(self, new: Sequence[Finding], report: Report, logger_step: int) -> None:
        """Log the new findings.

        A logger shows one text for a name and a step, so each text holds all findings of its kind.
        """
        texts = {
            kind: console.render_findings(
                [found for found in report.findings if found.kind == kind]
            )
            for kind in dict.fromkeys(finding.kind for finding in new)
        }
        self._write(report, logger_step, texts)

    def log_scalars(self, report: Report, logger_step: int) -> None:
        self._write(report, logger_step, {})

    def log_summary(self, report: Report, logger_step: int) -> None:
        self._write(report, logger_step, {"summary": console.render_summary(report)})

    def _write(self, report: Report, logger_step: int, texts: Mapping[str, str]) -> None:
        axis = axis_of(self._logger)
        values = axis.values(report)
        if self._target is not None and axis.advance(logger_step, is_news=bool(texts)):
            self._add_scalars(values, axis.step)
            for name, text in texts.items():
                self._add_text(f"syncguard/{name}", text, axis.step)

    def _add_scalars(self, values: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def _add_text(self, name: str, text: str, step: int) -> None:
        """Write a text. This does nothing for a logger that takes only scalars."""
