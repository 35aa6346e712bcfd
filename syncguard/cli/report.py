"""`syncguard report` shows a folder of results, and turns it into an exit code for CI."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from syncguard.detectors.crashes import postmortem
from syncguard.detectors.ranks import comparison, messages
from syncguard.detectors.ranks.position_store import stored_positions
from syncguard.findings import ADVICE_KINDS, KINDS, is_lenient
from syncguard.reporting import console, files, folders, html, merging, summary
from syncguard.reporting.ignore import unknown_kind
from syncguard.reporting.json_format import to_record
from syncguard.reporting.text import printable, width_of, writable

CLEAN, FINDINGS, BAD_USAGE, NOT_CHECKED = 0, 1, 2, 3

JSON_FORMAT = 1

_USUAL_FOLDERS = (
    "The guard writes to syncguard/ under the trainer's log folder, or to ./syncguard_logs/."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Print the findings and the summary that a guard has stored in a folder, with all ranks "
        "and runs merged. It works while the job runs, and after the job was killed."
    )
    parser.epilog = (
        "exit codes: 0 checked and no finding fails, 1 one fails (see --fail-on), 2 bad usage or "
        "unreadable files, 3 none fails, but no CUDA work was checked or checking stopped early"
    )
    parser.add_argument(
        "dirpath",
        metavar="DIR",
        type=Path,
        help="the folder that the guard wrote to, such as syncguard_logs",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, not text")
    parser.add_argument(
        "--fail-on",
        metavar="KINDS",
        action="append",
        help="the kinds that give exit code 1, with commas between "
        f"(default: all but {', '.join(ADVICE_KINDS)}, non-finite and a rank-mismatch that does "
        f"not hang). The kinds are {', '.join(KINDS)}",
    )
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write an HTML report")


def run(args: argparse.Namespace) -> int:
    """Print a folder's report, and return the exit code for CI."""
    try:
        kinds = _parse_kinds(args.fail_on)
        folder = _load(args.dirpath)
        if args.html:
            html.write(args.html, html.render_page(folder.report, len(folder.ranks)))
    except (OSError, ValueError) as error:
        _say(f"error: {error}")
        return BAD_USAGE
    for warning in folder.warnings:
        _say(f"warning: {warning}")
    code = _exit_code(folder, kinds)
    if args.json:
        print(_as_json(folder, code))
    else:
        text = console.render_report(folder.report, len(folder.ranks), width_of(sys.stdout))
        print(writable(text, sys.stdout))
    return code


def _say(text: str) -> None:
    print(writable(f"syncguard report: {printable(text)}", sys.stderr), file=sys.stderr)


def _parse_kinds(options: list[str] | None) -> set[str] | None:
    """Return the kinds that all `--fail-on` options name, or None if there is no such option."""
    if options is None:
        return None
    kinds = ",".join(options).replace(",", " ").split()
    if not kinds:
        raise ValueError(f"--fail-on is empty. Name one or more of {', '.join(KINDS)}.")
    for kind in kinds:
        if kind not in KINDS:
            raise ValueError(f"--fail-on: {unknown_kind(kind)}")
    return set(kinds)


def _load(dirpath: Path) -> files.Folder:
    """Read a folder, and add the findings that a killed job had no time to write."""
    dirpath = folders.guards_folder(dirpath, files.result_files)
    folder = files.load_folder(dirpath)
    for killed in postmortem.examine(dirpath):  # of processes that were killed
        if killed.finding is None:
            folder.warnings.append(killed.note)
        else:
            folder.report.findings = merging.distinct([*folder.report.findings, killed.finding])
    if not any(finding.kind == "rank-mismatch" for finding in folder.report.findings):
        positions = stored_positions(dirpath, folder.warnings)
        if mismatch := next(comparison.mismatches(positions), None):
            folder.report.findings.append(messages.finding(mismatch, messages.gaps(positions)))
    if not (files.result_files(dirpath) or folder.report.findings):
        hint = folders.where_else(dirpath, files.result_files) or _USUAL_FOLDERS
        raise ValueError(f"{dirpath} holds no SyncGuard results. {hint}")
    return folder


def _exit_code(folder: files.Folder, kinds: set[str] | None) -> int:
    report = folder.report
    if any(f.kind in kinds if kinds else not is_lenient(f) for f in report.findings):
        return FINDINGS
    return CLEAN if report.cuda_checked and not report._coverage.stood_down else NOT_CHECKED


def _as_json(folder: files.Folder, code: int) -> str:
    report = folder.report
    document = {
        "format": JSON_FORMAT,
        "exit_code": code,
        "summary": summary.headline(report, len(folder.ranks)),
        "findings": [to_record(finding) for finding in report.findings],
        "checks": report.checks,
        "skipped": report.skipped,
        "cuda_checked": report.cuda_checked,
        "ranks": folder.ranks,
        "coverage": to_record(report._coverage),
        "warnings": folder.warnings,
    }
    return json.dumps(document, indent=2)
