"""`syncguard compare` says at which step two runs begin to differ, and why."""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import suppress
from pathlib import Path

from syncguard.findings import EXPLAIN_VARIATION
from syncguard.journal import comparison, rendering
from syncguard.journal.files import Journal, folder_with_journals, runs_in
from syncguard.reporting import files, html, summary
from syncguard.reporting.text import printable, width_of, writable

AGREE, PART, BAD_USAGE = 0, 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Say at which step two training runs begin to differ, and why. Each guarded run keeps a "
        "journal in its folder, and this compares that of the latest run in A with that in B. "
        "Given one folder twice, it compares that folder's two latest runs."
    )
    parser.epilog = (
        "exit codes: 0 they agree as far as both go, 1 they part, 2 bad usage or no journal"
    )
    parser.add_argument("one", metavar="A", type=Path, help="the guard's folder of one run")
    parser.add_argument("other", metavar="B", type=Path, help="the guard's folder of the other")
    parser.add_argument("--json", action="store_true", help="print one JSON object, not text")
    parser.add_argument(
        "--html", metavar="FILE", type=Path, help="also write a page with both loss curves"
    )


def run(args: argparse.Namespace) -> int:
    """Print the comparison of two runs, and return the exit code."""
    try:
        folders = [folder_with_journals(args.one), folder_with_journals(args.other)]
        runs = _runs(*folders)
        result = comparison.compare(*runs)
        explanations = _explanations(folders) if result.first is not None else []
        if args.html:
            html.write(args.html, rendering.as_page(result, explanations, folders, runs))
    except (OSError, ValueError) as error:
        message = f"syncguard compare: error: {printable(error)}"
        print(writable(message, sys.stderr), file=sys.stderr)
        return BAD_USAGE
    code = AGREE if result.first is None else PART
    if args.json:
        print(json.dumps(rendering.as_record(result, explanations) | {"exit_code": code}, indent=2))
    else:
        print(writable(rendering.as_text(result, explanations, width_of(sys.stdout)), sys.stdout))
    return code


def _runs(one: Path, other: Path) -> list[dict[int, Journal]]:
    """Return each folder's latest run, or the two latest of one folder with the earlier first."""
    if not one.samefile(other):
        return [*runs_in(one), *runs_in(other)]
    latest = runs_in(one, most=2)
    if len(latest) == 1:
        print(
            "syncguard compare: warning: the folder has one run, compared with itself.",
            file=sys.stderr,
        )
    return [latest[-1], latest[0]]


def _explanations(folders: list[Path]) -> list[str]:
    """Return a line for each finding of the runs that can make equal inputs give other results."""
    found = []
    for name, folder in zip("AB", folders, strict=True):
        with suppress(OSError, ValueError):  # `syncguard report` says what is wrong with them
            findings = files.load_folder(folder).report.findings
            found += [
                f"in {name}: {summary.brief(finding)}"
                for finding in findings
                if finding.kind in EXPLAIN_VARIATION
            ]
    return found
