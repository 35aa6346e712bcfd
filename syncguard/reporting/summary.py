"""This module words the closing summary: the findings, the checks made and their limits."""

from __future__ import annotations

from collections import Counter

from syncguard.findings import Finding
from syncguard.report import Report
from syncguard.reporting import sync_table
from syncguard.reporting.evidence import METHODS
from syncguard.reporting.paths import file_and_line, origin
from syncguard.reporting.text import Row, byte_size, counted, duration, listed, printable

_MOST_PAIRS = 5


def bugs(report: Report) -> list[Finding]:
    return [finding for finding in report.findings if not finding.is_advice]


def host_syncs(report: Report) -> list[Finding]:
    return [finding for finding in report.findings if finding.is_host_sync]


def nondeterminism(report: Report) -> list[Finding]:
    return [finding for finding in report.findings if finding.kind == "nondeterministic"]


def status(report: Report) -> str:
    """Return a report's verdict in a word or two."""
    if bugs(report):
        return "findings"
    if not report.cuda_checked:
        return "not checked"
    return "stopped early" if report._coverage.stood_down else "clean"


def headline(report: Report, ranks: int = 1) -> str:
    """Return the summary's first line.

    Only a run that saw CUDA work is ever called free of bugs.
    """
    found = bugs(report)
    checks = counted(report.checks, "check") + (f" per rank on {ranks} ranks" if ranks > 1 else "")
    if watched := sum(report._coverage.watched.values()):
        checks += f" and {counted(watched, 'watched iteration')}"
    if found:
        kinds = Counter(finding.kind for finding in found)
        tally = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        return printable(f"{counted(len(found), 'bug')} found ({tally}) after {checks}")
    if not report.cuda_checked:
        return blind_spot(report)
    other = "other " if report._coverage.ignored else ""
    early = ", but CHECKING STOPPED EARLY" if report._coverage.stood_down else ""
    return f"no {other}ordering bugs found in {checks}{early}"


def blind_spot(report: Report) -> str:
    """Return the headline for a run that checked no CUDA work, with the reason."""
    if not report.checks:
        reason = report._coverage.no_cuda_reason or "no check ran"
        return printable(f"NOTHING WAS CHECKED: {reason}, so this run says nothing about races.")
    reason = report._coverage.no_cuda_reason.rstrip(".") or "the checks saw none"
    return printable(f"NO CUDA WORK WAS CHECKED: {reason}. This run says nothing about races.")


def rows(report: Report) -> list[Row]:
    """Return the summary's labelled rows, less those that have nothing to say."""
    coverage = report._coverage
    found = bugs(report)
    syncs = host_syncs(report)
    thinned = listed(coverage.thinned, 5)
    varying = listed(coverage.not_compared, 5)
    unconfirmed = f"{counted(coverage.unconfirmed, 'difference')} repeated, but failed the control"
    skipped = (f"{counted(n, 'check')}: {printable(why)}" for why, n in report.skipped.items())
    all_rows = [
        ("warning", blind_spot(report) if found and not report.cuda_checked else ""),
        ("found", "\n".join(map(brief, found))),
        ("checked" if report.cuda_checked else "replayed", _checked(report)),
        ("loops", _loops(report)),
        ("loader probes", f"{coverage.probes:,}" if coverage.probes else ""),
        ("sensitivity", _sensitivity(report)),
        ("results vary", listed(list(map(_source_of_noise, nondeterminism(report))), 3)),
        ("not compared", f"{varying} (different in each replay)" if varying else ""),
        ("unconfirmed", unconfirmed if coverage.unconfirmed else ""),
        ("unconfirmed", _suspects(report)),
        ("skipped", "\n".join(skipped)),
        ("not checked", "\n".join(map(printable, coverage.limits))),
        ("thinned", f"{thinned}, to keep within the budget" if thinned else ""),
        ("note", "\n".join(map(printable, coverage.notes))),
        ("disabled", coverage.stood_down),
        ("host syncs", sync_table.totals(syncs) if syncs else ""),
        ("repeats", f"{coverage.repeats:,}, not shown again" if coverage.repeats and found else ""),
        ("ignored", counted(coverage.ignored, "finding") if coverage.ignored else ""),
        ("unused rules", "\n".join(map(printable, coverage.unused_rules))),
        ("cost", _cost(report)),
    ]
    return [(label, text) for label, text in all_rows if text]


def _source_of_noise(finding: Finding) -> str:
    if not finding.sites:
        return finding.message
    site = finding.sites[0]
    return f"{site.operation or site.role} at {file_and_line(origin(finding, site))}"


def brief(finding: Finding) -> str:
    lines = (origin(finding, site) for site in finding.sites if site.line)
    places = " and ".join(map(file_and_line, lines))
    return printable(f"{finding.kind} at step {finding.step}" + (f": {places}" if places else ""))


def _suspects(report: Report) -> str:
    lines = report._coverage.suspect_lines
    if not (count := max(report._coverage.suspects, len(lines))):
        return ""
    heading = f"{counted(count, 'pair')} of unordered lines, not shown to be a race"
    shown = [printable(each) for each in lines[:_MOST_PAIRS]]
    rest = [f"and {count - len(shown):,} more"] * (0 < len(shown) < count)
    return "\n".join([heading + ":" * bool(shown), *shown, *rest])


def _checked(report: Report) -> str:
    """Return a phrase for how many steps were checked, or "" if the row of loops shows that."""
    coverage = report._coverage
    if coverage.iterations and "operators" not in coverage.methods:
        return ""
    if not coverage.steps:
        return counted(report.checks, "step") if report.checks else ""
    text = f"{report.checks:,} of {counted(coverage.steps, 'step')}"
    if report.cuda_checked and coverage.methods:
        text += ", watching " + " and ".join(METHODS.get(m, m) for m in coverage.methods)
    return printable(text)


def _loops(report: Report) -> str:
    coverage = report._coverage
    return "\n".join(
        printable(
            f"{name}: {counted(count, 'iteration')}, {coverage.watched.get(name, 0):,} watched, "
            f"{coverage.replayed.get(name, 0):,} replayed"
        )
        for name, count in coverage.iterations.items()
    )


def _sensitivity(report: Report) -> str:
    coverage = report._coverage
    if not (report.cuda_checked and coverage.compared_values):
        return ""
    compared = f"{counted(coverage.compared_values, 'value')} compared"
    if not (coverage.noisy_values or coverage.noise):
        return f"{compared} exactly"
    return (
        f"{compared}; {coverage.noisy_values:,} vary between synchronized replays "
        f"by up to {coverage.noise:.1e} (relative), which can hide a smaller error"
    )


def _cost(report: Report) -> str:
    coverage = report._coverage
    parts = []
    if coverage.check_seconds and coverage.wall_seconds:
        spent, total = duration(coverage.check_seconds), duration(coverage.wall_seconds)
        parts.append(f"{spent} of {total} ({overhead(report):.1%})")
    activity = max(coverage.costs, key=coverage.costs.__getitem__, default="")
    if parts and activity and coverage.costs[activity] > coverage.check_seconds / 2:
        parts.append(f"mostly for {printable(activity)}")
    if coverage.snapshot_bytes:
        parts.append(f"a snapshot of up to {byte_size(coverage.snapshot_bytes)} on the GPU")
    return ", ".join(parts)


def overhead(report: Report) -> float:
    """Return the share of wall time that went to the guard's work."""
    coverage = report._coverage
    return coverage.check_seconds / coverage.wall_seconds if coverage.wall_seconds else 0.0
