"""This package implements the `syncguard` command. Each subcommand has a module of its own."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from syncguard.cli import compare, demo, replay, report, run
from syncguard.version import __version__

_COMMANDS = {
    "run": (run, "run a program with the guard in it, and no change to its code"),
    "demo": (demo, "train a small model with planted bugs, then its fixed twin"),
    "report": (report, "show the results in a folder, with an exit code for CI"),
    "compare": (compare, "say at which step two runs part, and why"),
    "replay": (replay, "retry a crashed step (loads a pickle: your own files only)"),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="syncguard",
        description="Find CUDA races, and explain crashes, NaNs and hangs, in a PyTorch job.",
        epilog="`syncguard COMMAND --help` describes each command.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's own, and return its exit code."""
    args = make_parser().parse_args(argv)
    module, _ = _COMMANDS[args.command]
    return int(module.run(args))
