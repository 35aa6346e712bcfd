"""This module renders a report as HTML, with no script and no link, for a file or a notebook."""

from __future__ import annotations

import functools
import linecache
import os
from dataclasses import dataclass
from pathlib import Path

import jinja2

from syncguard.findings import RACE_KINDS, Finding, LibraryLine, Site
from syncguard.report import Report
from syncguard.reporting import evidence, paths, race_diagram, summary, sync_table
from syncguard.reporting.text import printable, printable_lines

_CONTEXT_LINES = 2


@dataclass(frozen=True)
class SourceLine:
    """A `SourceLine` is one line of an excerpt of source code."""

    number: int
    text: str
    marked: bool
    """This is true for the site's own line, and false for the lines around it."""


def render_page(report: Report, ranks: int = 1, whole_page: bool = True) -> str:
    """Return a report as an HTML page, or as one element whose styles apply only inside it."""
    page = template("report.html").render(
        whole_page=whole_page,
        state={"findings": "found", "clean": "clean"}.get(summary.status(report), "unchecked"),
        headline=summary.headline(report, ranks),
        summary_rows=summary.rows(report),
        bugs=summary.bugs(report),
        nondeterminism=summary.nondeterminism(report),
        syncs_by_loop=sync_table.by_loop(summary.host_syncs(report)),
    )
    return page.lstrip()


def render_fragment(report: Report) -> str:
    """Return the report as one HTML element, for a notebook."""
    return render_page(report, whole_page=False)


def write(path: Path, page: str) -> None:
    """Write the page for `--html`. Raise ValueError rather than overwrite a non-HTML file."""
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--html: {path} exists and is not an .html file. Choose another name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise ValueError(f"--html: cannot write {path}: {error}") from None


@functools.cache
def template(name: str) -> jinja2.Template:
    """Return one of this package's Jinja templates. It escapes all that it is given."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("syncguard.reporting", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(line=printable, lines=printable_lines)
    environment.globals.update(
        evidence=evidence,
        diagram=race_diagram,
        paths=paths,
        sync_table=sync_table,
        excerpt=excerpt,
        race_picture=_race_picture,
    )
    return environment.get_template(name)


def _race_picture(finding: Finding) -> race_diagram.Picture | None:
    """Return the diagram of a race, or of the race that a host sync hides, if there is one."""
    if finding.kind in RACE_KINDS and len(finding.sites) == 2:
        return race_diagram.picture(*finding.sites)
    if sync_table.hides_a_race(finding) and len(finding.sites) == 3:
        return race_diagram.picture(*finding.sites[1:])
    return None


def excerpt(site: Site | LibraryLine) -> list[SourceLine]:
    """Return the site's line, among its neighbours if the file on this machine still has it."""
    stored = site.source.strip()
    if not stored:
        return []
    lines = _file_lines(site.file)
    if not 0 < site.line <= len(lines) or lines[site.line - 1].strip() != stored:
        return [SourceLine(site.line, printable(stored), marked=True)]
    first = max(site.line - _CONTEXT_LINES, 1)
    texts = [printable(line.rstrip()) for line in lines[first - 1 : site.line + _CONTEXT_LINES]]
    indent = min(len(text) - len(text.lstrip()) for text in texts if text)
    return [
        SourceLine(number, text[indent:], marked=number == site.line)
        for number, text in enumerate(texts, start=first)
    ]


def _file_lines(file: str) -> list[str]:
    # The name may come from someone else's findings file, so only Python source is opened.
    if paths.matching_path(file) == paths.CELL and file in linecache.cache:
        return linecache.getlines(file)
    if file.endswith(".py") and os.path.isfile(file):
        linecache.checkcache(file)
        return linecache.getlines(file)
    return []
