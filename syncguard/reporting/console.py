"""This module renders each finding as plain text: its message, sites, evidence and fix."""

from __future__ import annotations

import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from syncguard.findings import Finding
from syncguard.report import Report
from syncguard.reporting import evidence, summary, sync_table
from syncguard.reporting.text import (
    columns,
    labelled,
    paragraphs,
    printable,
    printable_lines,
    wrapped,
)

PREFIX = "[syncguard]"


def render_finding(finding: Finding, width: int = 0) -> str:
    """Return one finding in full. With a terminal's `width`, its sentences are wrapped to fit."""
    if finding.is_host_sync:
        return render_syncs([finding], width)
    title = f"{PREFIX} {printable(finding.kind)} {evidence.when(finding)}"
    stacks = (
        f"  thread {name}\n{textwrap.indent(stack, '    ')}"
        for name, stack in evidence.thread_stacks(finding)
    )
    return paragraphs(
        f"{title}\n{wrapped(printable_lines(finding.message), width)}",
        labelled([*evidence.site_rows(finding.sites), *evidence.fact_rows(finding)]),
        "\n".join(columns(evidence.replay_table(finding))),
        "\n".join(columns(evidence.lane_table(finding))),
        *stacks,
        wrapped("\n".join(evidence.remarks(finding)), width),
        _way_out("Fix", finding.fix, [finding], width),
    )


def _way_out(label: str, advice: str, findings: Sequence[Finding], width: int) -> str:
    """Return a finding's closing rows as text: the advice, and the rules that silence it."""
    return labelled([(label, advice), ("Ignore", evidence.ignore_option(findings))], width)


def render_brief(finding: Finding, in_full: Literal["above", "below"]) -> str:
    """Return a short form of a finding, which says where the full one is printed."""
    places = "".join(f"\n{s.role}: {evidence.site_heading(s)}" for s in finding.sites)
    title = f"{PREFIX} {printable(finding.kind)} {evidence.when(finding)}, in full {in_full}"
    return f"{title}\n{printable_lines(finding.message)}{places}"


def render_findings(findings: Sequence[Finding], width: int = 0) -> str:
    """Return each finding in turn, and then each loop's host syncs as one table."""
    syncs = [finding for finding in findings if finding.is_host_sync]
    blocks = [render_finding(finding, width) for finding in findings if not finding.is_host_sync]
    tables = [render_syncs(own, width) for own in sync_table.by_loop(syncs).values()]
    return paragraphs(*blocks, *tables)


def render_syncs(syncs: Sequence[Finding], width: int = 0) -> str:
    """Return the host syncs of one loop as a table, with the advice below it."""
    syncs = sync_table.one_per_site(syncs)
    advice = "\n".join(f"{places}: {fix}" for places, fix in sync_table.advice(syncs))
    return paragraphs(
        f"{PREFIX} host-sync: {sync_table.headline(syncs)}",
        _sync_rows(syncs),
        *(_hidden_race(sync) for sync in syncs if sync_table.hides_a_race(sync)),
        wrapped("\n".join([sync_table.CAUTION, *sync_table.notes(syncs)]), width),
        _way_out("Try", advice, syncs, width),
    )


def _sync_rows(syncs: Sequence[Finding]) -> str:
    """Return the table of host syncs, with its columns aligned across all groups of rows."""
    groups = sync_table.groups(syncs)
    table = [sync_table.HEADING, *(row for rows in groups.values() for row in rows)]
    aligned = iter(columns(table, right=(0, 1)))
    lines = [next(aligned)]
    for title, rows in groups.items():
        lines += [f"  {title}", *(next(aligned) for _ in rows)]
    return "\n".join(lines)


def _hidden_race(sync: Finding) -> str:
    title = f"The sync at {sync_table.place(sync)} hides a race. Order these before removing it:"
    return f"{title}\n{labelled(evidence.site_rows(sync.sites[1:]))}".rstrip()


def render_summary(
    report: Report, dirpath: Path | None = None, ranks: int = 1, width: int = 0
) -> str:
    """Return the closing summary. With `dirpath`, it ends in the command that shows the details."""
    details = f"syncguard report {printable(shlex.quote(str(dirpath)))}" if dirpath else ""
    rows = labelled([*summary.rows(report), ("details", details)], width)
    headline = wrapped(f"{PREFIX} {summary.headline(report, ranks)}", width)
    return f"{headline}\n{rows}".rstrip()


def render_report(report: Report, ranks: int = 1, width: int = 0) -> str:
    """Return all findings of a report, followed by its summary."""
    return paragraphs(
        render_findings(report.findings, width), render_summary(report, ranks=ranks, width=width)
    )
