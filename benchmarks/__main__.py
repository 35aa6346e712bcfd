"""Measure what the guard costs, write the tables, and exit with 1 if a target is missed."""

from __future__ import annotations

import argparse
import json
import math
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from benchmarks import run, tables
from benchmarks.tables import Result

MANUAL = run.ROOT / "docs" / "benchmarks.md"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    sections = f"any of {', '.join(run.SECTIONS)} (default: all but {run.UNTIMED})"
    add("sections", nargs="*", type=_section, metavar="SECTION", help=sections)
    add("--device", choices=("cuda", "cpu"), default="cuda", help="a CPU gets small sizes")
    add("--jobs", nargs="+", metavar="JOB", help="only these jobs in `checks` and `overhead`")
    add("--minutes", type=_positive, help="stretch or shrink the time allowances to this total")
    add("--rounds", type=_rounds, default=1000, help="the most rounds of turns in `overhead`")
    add("--output", type=_file, help="write the tables to this page, and not to the manual")
    add("--json", type=_file, help="keep the raw numbers in this file")
    add("--from-json", type=_file, help="measure nothing, and write the tables of this file")
    return parser


def _section(name: str) -> str:
    if name not in run.SECTIONS:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(run.SECTIONS)}")
    return name


def _positive(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
    return number


def _rounds(text: str) -> int:
    if (rounds := int(text)) < 2:
        raise argparse.ArgumentTypeError(f"a standard error takes 2 rounds or more, not {text}")
    return rounds


def _file(text: str) -> Path:
    """Parse an output file's path, and refuse at once one that could not be written at the end."""
    if (path := Path(text).absolute()).is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in a folder that exists")
    return path


def _stored(path: Path, sections: Sequence[str]) -> list[tuple[str, Result]]:
    """Return the results in a file of `--json`: those of these sections, or else all."""
    try:
        results = json.loads(path.read_text())
        stored = [(_section(name), results[name]) for name in sections or results]
        for name, result in stored:
            tables.render(run.section(name).TABLES, result)
    except (OSError, ValueError, LookupError, TypeError, argparse.ArgumentTypeError) as error:
        raise run.UsageError(f"{path} does not hold these results: {error!r}") from None
    return stored


def _check_markers(page: Path) -> None:
    """Raise UsageError before the run if the page is unreadable or its markers are broken."""
    try:
        for name in run.SECTIONS if page.exists() else ():
            tables.with_section(page.read_text(), name, "")
    except (OSError, ValueError) as error:
        raise run.UsageError(f"{page} cannot take the tables: {error}") from None


def _publish(name: str, result: Result, output: Path | None) -> list[str]:
    """Print a section's tables, write them to a page, and return its misses.

    The manual takes only the results of every job on a GPU.
    """
    section_tables = run.section(name).TABLES
    text = tables.render(section_tables, result)
    print(f"\n## {name} ({result['seconds']:.0f} s)\n\n{text}", flush=True)
    for case, figures in result["cases"].items():
        if "failure" in figures:
            print(f"\n{case} {figures['failure']}:\n{figures['details']}", file=sys.stderr)
    is_for_manual = result["machine"]["device"] == "cuda" and result["has_every_job"]
    if page := output or (MANUAL if is_for_manual else None):
        page.write_text(tables.with_section(page.read_text() if page.exists() else "", name, text))
    return [f"{name}: {miss}" for miss in tables.misses(section_tables, result)]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(arguments)
    results, misses = {}, []
    try:
        _check_markers(args.output or MANUAL)
        if args.from_json:
            sections = _stored(args.from_json, args.sections)
        else:
            sections = run.measure(args.sections, args.device, args.jobs, args.minutes, args.rounds)
        for name, result in sections:
            results[name] = result
            if args.json:  # after each section, so that a run that is cut short leaves them
                args.json.write_text(json.dumps(results, indent=1, default=str))
            try:
                misses += _publish(name, result, args.output)
            except Exception:  # the later sections are still worth their time
                traceback.print_exc()
                misses.append(f"{name}: its tables could not be written")
    except run.UsageError as error:
        parser.error(str(error))
    print(f"\nTargets missed: {len(misses)}", *misses, sep="\n  ")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
