"""`syncguard demo` trains a program with planted bugs, and then its fixed twin."""

from __future__ import annotations

import argparse
import itertools
import os
import shlex
import sys
from pathlib import Path

import torch

from syncguard import Guard
from syncguard.cuda.availability import why_no_gpu
from syncguard.demo import cpu_program, programs
from syncguard.options import DEFAULT_FOLDER
from syncguard.reporting import summary
from syncguard.reporting.text import width_of, wrapped

_ON_GPU = (
    "There are two races. In the step, nobody waits for a teacher that runs on a side stream. "
    "After it, a callback averages the weights without waiting for the optimizer."
)
_NO_GPU = (
    "The stream races are left out, since {}. These two bugs need no GPU. A loader thread refills "
    "the batch while the step is using it. A checkpointed block draws a random number, and draws "
    "another when it is recomputed."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Train a small built-in model with planted bugs, then its fixed twin."
    parser.add_argument(
        "--dirpath",
        metavar="DIR",
        type=Path,
        default=Path(DEFAULT_FOLDER, "demo"),
        help="where the results go (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    """Train both programs, and return 0 if only the broken one has bugs."""
    on_gpu = torch.cuda.is_available()
    program = programs.distill if on_gpu else cpu_program.denoise
    _say(_ON_GPU if on_gpu else _NO_GPU.format(why_no_gpu()))
    counts, folder = [], _unused_folder(args.dirpath)
    for name in ("broken", "fixed"):
        _say(f"\n=== Training the {name} program ===")
        try:
            guard = Guard(every_n_steps=4, dirpath=folder / name)
        except ValueError as error:
            print(f"syncguard demo: error: {error}", file=sys.stderr)
            return 2
        with guard:
            program(guard, fixed=name == "fixed")
        counts.append(len(summary.bugs(guard.report)))
    broken, fixed = counts
    _say(f"\nBugs found: {broken} in the broken program, {fixed} in the fixed one.")
    _say(f"As a page: syncguard report {shlex.quote(str(folder / 'broken'))} --html report.html")
    return 0 if broken and not fixed else 1


def _unused_folder(dirpath: Path) -> Path:
    """Return a folder with no earlier demo in it, since a report adds up a folder's runs."""
    later = (dirpath / f"run-{number}" for number in itertools.count(2))
    folders = itertools.chain([dirpath], later)
    return next(folder for folder in folders if not os.path.lexists(folder / "broken"))


def _say(text: str) -> None:
    print(wrapped(text, width_of(sys.stdout)), flush=True)
