"""This module joins the reports of several ranks, and of several runs that shared a folder."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from syncguard.findings import Finding
from syncguard.report import Report
from syncguard.reporting import evidence
from syncguard.reporting.json_format import identity

_Total = Callable[[list[Any]], Any]

_PEAKS = ("noise", "noisy_values", "compared_values", "snapshot_bytes")
"""These are the fields of `Coverage` that are merged by taking the largest value."""
_EVENT_COUNTS = ("unconfirmed", "repeats", "ignored")
"""These fields count events that each happen on one rank, so they add up over ranks too."""


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """Return the first finding of each bug, with every rank that saw it in its evidence."""
    first: dict[Hashable, Finding] = {}
    for finding in findings:
        kept = first.setdefault(identity(finding), finding)
        ranks = sorted({*evidence.ranks(kept), *evidence.ranks(finding)})
        if ranks != evidence.ranks(kept):
            first[identity(kept)] = replace(kept, evidence={**kept.evidence, "ranks": ranks})
    return list(first.values())


def merge(reports: Sequence[Report], total: _Total) -> Report:
    """Return one report with the counts of all, and no findings.

    `total` combines the counts: it is `sum` for runs in a row, and `max` for parallel ranks.
    """
    if not reports:
        return Report()
    reasons = dict.fromkeys(reason for report in reports for reason in report.skipped)
    merged = Report(
        checks=total([report.checks for report in reports]),
        skipped={why: total([r.skipped.get(why, 0) for r in reports]) for why in reasons},
        cuda_checked=any(report.cuda_checked for report in reports),
    )
    for name in list(vars(merged._coverage)):
        values = [getattr(report._coverage, name) for report in reports]
        setattr(merged._coverage, name, _merge_field(name, values, total))
    return merged


def _merge_field(name: str, values: list[Any], total: _Total) -> Any:
    if name == "unused_rules":
        return [rule for rule in values[0] if all(rule in others for others in values)]
    if isinstance(values[0], list):
        return list(dict.fromkeys(item for value in values for item in value))
    if isinstance(values[0], dict):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: total([value.get(key, 0) for value in values]) for key in keys}
    if isinstance(values[0], str):
        return next(filter(None, values), "")
    if name in _PEAKS:
        return max(values)
    return sum(values) if name in _EVENT_COUNTS else total(values)
