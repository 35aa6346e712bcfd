"""This module turns findings and summaries into JSON values, and reads them back."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import msgspec

from syncguard.findings import FORMAT, Finding, Frame, Site
from syncguard.report import Coverage, Report

SUMMARY_FORMAT = 1

_T = TypeVar("_T")

# These limits keep one odd piece of evidence from filling the file or exhausting the stack.
_MAX_CHARS = 50_000
_MAX_DEPTH = 12


def identity(finding: Finding) -> Hashable:
    """Return a key that is equal for findings of the same bug, whatever their step or rank."""
    lines = tuple((site.file, site.line) for site in finding.sites)
    if finding.kind == "nondeterministic":  # one line of the user's may run a whole model
        operations = tuple((site.operation, site.innermost_line) for site in finding.sites)
        return finding.kind, lines, operations
    if finding.is_host_sync and finding.sites:
        return finding.kind, lines, finding.loop, finding.sites[0].innermost_line
    return finding.kind, lines


def to_record(value: Finding | Coverage) -> dict[str, Any]:
    """Return a dictionary that strict JSON can hold, keyed by the names of the fields."""
    return dict(_plain(value))


def _plain(value: object, depth: int = 0) -> Any:
    """Return a value as JSON can hold it. This never fails, whatever a detector put in evidence."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        text = str(value)
        return text if len(text) <= _MAX_CHARS else text[:_MAX_CHARS] + "..."
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(float(value))
    if depth < _MAX_DEPTH:
        if isinstance(value, Finding | Site | Frame | Coverage):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            return {str(key): _plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return [_plain(item, depth + 1) for item in value]
    # repr() would read a stray CUDA tensor, and the CUDA context may be dead.
    return f"<{type(value).__name__}>"


def from_record(record: object) -> Finding:
    """Return the finding that `to_record` stored.

    Unknown keys are passed over. A missing key or a value of the wrong type raises ValueError.
    """
    _check_format(record, FORMAT)
    finding = _validated(record, Finding)
    return dataclasses.replace(finding, evidence=_plain(finding.evidence, depth=1))


@dataclasses.dataclass(frozen=True)
class StoredSummary:
    """A `StoredSummary` says what one rank of one run has checked, without its findings."""

    run_id: str
    rank: int
    report: Report
    kinds: tuple[str, ...] = ()
    """These are the kinds of finding that the rank tried to store. They let a reader notice a lost
    findings file."""


class _Versioned(msgspec.Struct):
    """A `_Versioned` reads only the format of a record, whose other keys depend on that."""

    format: int


class _Run(msgspec.Struct, frozen=True):
    """A `_Run` reads only the id from the description of a run."""

    id: str = ""


class _OfARun(msgspec.Struct, kw_only=True):
    """An `_OfARun` reads only the run that stored a record."""

    run: _Run = _Run()


class _SummaryRecord(_OfARun):
    """A `_SummaryRecord` gives the keys and the types of a stored summary."""

    checks: int
    cuda_checked: bool
    rank: int = 0
    skipped: dict[str, int] = {}
    kinds: tuple[str, ...] = ()
    coverage: Coverage = msgspec.field(default_factory=Coverage)


def summary_to_record(summary: StoredSummary, run: Mapping[str, Any]) -> dict[str, Any]:
    """Return a summary as JSON values. `run` describes the run, as in each stored finding."""
    report = summary.report
    return {
        "format": SUMMARY_FORMAT,
        "rank": summary.rank,
        "checks": report.checks,
        "skipped": dict(report.skipped),
        "cuda_checked": report.cuda_checked,
        "kinds": list(summary.kinds),
        "coverage": to_record(report._coverage),
        "run": {**run, "id": summary.run_id},
    }


def summary_from_record(record: object) -> StoredSummary:
    """Return the summary that `summary_to_record` stored, or raise ValueError."""
    _check_format(record, SUMMARY_FORMAT)
    stored = _validated(record, _SummaryRecord)
    report = Report(
        checks=stored.checks,
        skipped=stored.skipped,
        cuda_checked=stored.cuda_checked,
        _coverage=stored.coverage,
    )
    return StoredSummary(stored.run.id, stored.rank, report, stored.kinds)


def run_id_of(record: object) -> str:
    """Return the id of the run that stored a finding, or "" if the record has none."""
    return _validated(record, _OfARun).run.id


def _check_format(record: object, newest: int) -> None:
    version = _validated(record, _Versioned).format
    if version > newest:
        raise ValueError(
            f"it has format {version}, and this release reads up to format {newest}. "
            "Upgrade syncguard to read it"
        )
    if version < 1:
        raise ValueError(f"it has format {version}, which no release of syncguard writes")


def _validated(record: object, kind: type[_T]) -> _T:
    """Convert JSON values to `kind`, not strictly, since NaN and infinity are stored as text."""
    try:
        return msgspec.convert(record, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
