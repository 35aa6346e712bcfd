"""Joins the reports of several ranks, and of several runs that shared a folder."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from syncguard.findings import Finding
from syncguard.report import Report
from syncguard.reporting import evidence
from syncguard.reporting.json_format import identity

_Total = Callable[[list[Any]], Any]

_PEAKS = ("noise", "noisy_values", "compared_values", "snapshot_bytes")
_EVENT_COUNTS = ("unconfirmed", "repeats", "ignored")


def with_ranks_of(finding: Finding, other: Finding) -> Finding:
    """`finding`, also naming the ranks that saw `other`."""
    ranks = sorted({*evidence.ranks(finding), *evidence.ranks(other)})
    if ranks == evidence.ranks(finding):
        return finding
    return dataclasses.replace(finding, evidence={**finding.evidence, "ranks": ranks})


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """The first of each finding, with every rank that saw it."""
    first: dict[Hashable, Finding] = {}
    for finding in findings:
        key = identity(finding)
        first[key] = with_ranks_of(first.get(key, finding), finding)
    return list(first.values())


def add_runs(reports: Sequence[Report]) -> Report:
    """Runs follow one another, so their steps, checks and seconds add up."""
    return _merge(reports, sum)


def join_ranks(reports: Sequence[Report]) -> Report:
    """Ranks take the same steps side by side, so the counts are those of the busiest one."""
    return _merge(reports, max)


def _merge(reports: Sequence[Report], total: _Total) -> Report:
    if not reports:
        return Report()
    reasons = dict.fromkeys(reason for report in reports for reason in report.skipped)
    merged = Report(
        findings=distinct(finding for report in reports for finding in report.findings),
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
    if isinstance(values[0], bool) or not isinstance(values[0], int | float):
        return next((value for value in values if value), values[0])
    if name in _PEAKS:
        return max(values)
    return sum(values) if name in _EVENT_COUNTS else total(values)
