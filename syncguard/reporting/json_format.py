"""Findings and summaries as JSON values, and back."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

from syncguard.findings import FORMAT, Finding, Frame, LibraryLine, Site
from syncguard.report import Coverage, Report

SUMMARY_FORMAT = 1

_Record = TypeVar("_Record", Finding, Site, Frame, LibraryLine, Coverage)

_MAX_CHARS = 50_000
_MAX_DEPTH = 12
_REQUIRED = object()
_TYPE_NAMES = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def identity(finding: Finding) -> Hashable:
    """Findings with equal identities are one bug, whatever their step or rank."""
    lines = tuple((site.file, site.line) for site in finding.sites)
    if finding.kind == "nondeterministic":  # one line of the user's may run a whole model
        return finding.kind, lines, tuple((s.operation, s.innermost_line) for s in finding.sites)
    if finding.is_host_sync and finding.sites:
        return finding.kind, lines, finding.loop, finding.sites[0].innermost_line
    return finding.kind, lines


def to_record(value: Finding | Coverage) -> dict[str, Any]:
    """A dictionary that strict JSON can hold, keyed by the field names."""
    return dict(_plain(value))


def _plain(value: object, depth: int = 0) -> Any:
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
    # Not repr(): a stray CUDA tensor would be read, and the context may be dead.
    return f"<{type(value).__name__}>"


def from_record(record: Mapping[str, Any]) -> Finding:
    """The inverse of `to_record`. Unknown keys are passed over; bad ones raise ValueError."""
    _check_format(record, FORMAT)
    blank = Finding(kind=_get(record, "kind", str), message=_get(record, "message", str), fix="")
    sites = tuple(map(_site, _get(record, "sites", list, [])))
    evidence = _plain(_get(record, "evidence", dict, {}), depth=1)
    return _filled(blank, record, format=FORMAT, sites=sites, evidence=evidence)


def _site(record: Mapping[str, Any]) -> Site:
    stack = tuple(_filled(Frame("", 0, ""), frame) for frame in _get(record, "stack", list, []))
    line = _get(record, "library", dict, {})
    library = _filled(LibraryLine("", 0, ""), line) if line else None
    return _filled(Site("", "", 0, ""), record, stack=stack, library=library)


def _filled(blank: _Record, record: Mapping[str, Any], **fields: Any) -> _Record:
    """`blank` gives the type and the default of each field that is not passed in."""
    for name, default in vars(blank).items():
        if isinstance(default, float) and record.get(name) in ("inf", "nan"):
            fields[name] = float(record[name])
        elif name not in fields:
            value = _get(record, name, type(default), default)
            if isinstance(value, dict):
                value = {key: _get(value, key, int) for key in value}
            fields[name] = list(map(str, value)) if isinstance(value, list) else value
    return dataclasses.replace(blank, **fields)


@dataclasses.dataclass(frozen=True)
class StoredSummary:
    """What one rank of one run has checked. Its findings are in another file."""

    run_id: str
    rank: int
    report: Report
    kinds: tuple[str, ...] = ()
    """The kinds that this rank tried to store, which shows up a findings file that was lost."""


def summary_to_record(summary: StoredSummary, run: Mapping[str, Any]) -> dict[str, Any]:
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
    _check_format(record, SUMMARY_FORMAT)
    skipped = _get(record, "skipped", dict, {})
    report = Report(
        checks=_get(record, "checks", int),
        skipped={reason: _get(skipped, reason, int) for reason in skipped},
        cuda_checked=_get(record, "cuda_checked", bool),
        _coverage=_filled(Coverage(), _get(record, "coverage", dict, {})),
    )
    kinds = tuple(map(str, _get(record, "kinds", list, [])))
    return StoredSummary(run_id_of(record), _get(record, "rank", int, 0), report, kinds)


def run_id_of(record: object) -> str:
    return str(_get(_get(record, "run", dict, {}), "id", str, ""))


def _check_format(record: object, newest: int) -> None:
    version = _get(record, "format", int)
    if version > newest:
        raise ValueError(
            f"it has format {version}, and this release reads up to format {newest}. "
            "Upgrade syncguard to read it"
        )
    if version < 1:
        raise ValueError(f"it has format {version}, which no release of syncguard writes")


def _get(record: object, key: str, expected: type, default: object = _REQUIRED) -> Any:
    if not isinstance(record, Mapping):
        raise ValueError(f"expected an object with {key!r}, but found {record!r:.40}")
    value = record.get(key)
    if value is None:
        if default is _REQUIRED:
            raise ValueError(f"{key!r} is missing")
        return default
    is_number = type(value) in (int, float) and abs(value) < 1e18
    if is_number and (expected is float or (expected is int and value == int(value))):
        return expected(value)
    if expected in (int, float) or not isinstance(value, expected):
        raise ValueError(f"{key!r} must be {_TYPE_NAMES[expected]}, but is {value!r:.40}")
    return value
