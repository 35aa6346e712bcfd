"""`syncguard run` replaces itself with the user's program, in an environment that guards it."""

from __future__ import annotations

import argparse
import inspect
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from syncguard import options
from syncguard.guard import Guard

_STARTUP = Path(__file__).parents[1] / "launch" / "startup"


def _seconds(text: str) -> float | None:
    return None if text.lower() == "none" else float(text)


_OFF_OR_ON: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_FLAGS: dict[str, dict[str, Any]] = {
    "every_n_steps": {
        "type": int,
        "metavar": "N",
        "help": "check every n-th batch (default: a few early ones, then as the budget allows)",
    },
    "budget": {
        "type": float,
        "metavar": "SHARE",
        "help": "the share of wall time that the guard may take (default: {budget})",
    },
    "on_finding": {
        "choices": ("warn", "stop", "raise"),
        "help": "whether a bug is only printed, ends the run, or raises; NaNs, hangs and "
        "mismatched ranks are only printed (default: {on_finding})",
    },
    "provoke": {
        **_OFF_OR_ON,
        "help": "let replays delay a stream or poison new memory to show a bug (default: on)",
    },
    "ignore": {
        "action": "append",
        "metavar": "RULE",
        "help": "leave out the findings of a rule, written KIND, KIND:FILES or "
        "KIND:FILES::FUNCTION; may be repeated",
    },
    "exclude": {
        "action": "append",
        "metavar": "NAME",
        "help": "let replays use an object, such as self.cache, without restoring it; "
        "may be repeated",
    },
    "disable": {
        "action": "append",
        "choices": options.PARTS,
        "metavar": "PART",
        "help": f"turn off one of {', '.join(options.PARTS)}; may be repeated",
    },
    "dirpath": {
        "metavar": "DIR",
        "help": "the folder for the findings and other files (default: beside the trainer's "
        f"logs, or {options.DEFAULT_FOLDER})",
    },
    "breadcrumbs": {
        **_OFF_OR_ON,
        "help": "note the extremes of indices and labels, so that a device-side assert can name "
        "the bad value (default: on)",
    },
    "retry_timeout_s": {
        "type": _seconds,
        "metavar": "SECONDS",
        "help": "the time limit for running a step again to explain its crash or NaN, or none "
        "for no retry (default: {retry_timeout_s:g})",
    },
    "hang_timeout_s": {
        "type": _seconds,
        "metavar": "SECONDS",
        "help": "report a hang after this long with no progress, or never with none "
        "(default: {hang_timeout_s:g})",
    },
}
"""This maps each option of a guard that has a flag to its arguments for `add_argument`. The
defaults in the help texts are filled in from `Guard` itself."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Run an unchanged program with a guard in each of its Python processes. Every Lightning "
        "Trainer, Ignite Engine and Hugging Face Trainer gets one. A plain loop is watched, but "
        "its steps cannot be replayed. A guard that the program makes keeps its own options."
    )
    parser.epilog = "The exit code is the program's own, or 2 for bad usage."
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE | COMMAND) [its arguments]"
    parser.allow_abbrev = False  # or the program's own flags could be ambiguous
    defaults = {name: value.default for name, value in inspect.signature(Guard).parameters.items()}
    for name, settings in _FLAGS.items():
        settings = settings | {"help": settings["help"].format(**defaults)}
        parser.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **settings)
    parser.add_argument(
        "-m",
        dest="is_module",
        action="store_true",
        help="run the program as a module, as python -m does",
    )
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        help="a script such as train.py, or a command such as torchrun, with its arguments",
    )


def run(args: argparse.Namespace) -> int:
    """Replace this process with the program. This returns only for bad usage, with code 2."""
    flags = {name: value for name, value in vars(args).items() if name in _FLAGS}
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    try:
        Guard(**flags)  # refuses bad options here, and not in each process of the job
        command = _command(program, args.is_module)
    except ValueError as error:
        print(f"syncguard run: error: {error}", file=sys.stderr)
        return 2
    if "dirpath" in flags:
        flags["dirpath"] = str(Path(flags["dirpath"]).expanduser().absolute())
    environment = dict(os.environ)
    if options.switch() is not False:
        paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
        environment |= {"SYNCGUARD": "on", "PYTHONPATH": os.pathsep.join(paths)}
        environment[options.FLAGS_VARIABLE] = json.dumps(flags)
    os.execve(command[0], command, environment)


def _command(program: list[str], is_module: bool) -> list[str]:
    """Return the command line that starts a script, a module or an executable."""
    if not program:
        raise ValueError("name a program, as in: syncguard run train.py")
    if is_module:
        return [sys.executable, "-m", *program]
    executable = None if program[0].endswith(".py") else shutil.which(program[0])
    if executable is not None:
        return [executable, *program[1:]]
    if not os.path.exists(program[0]):
        raise ValueError(f"there is no script or command named {program[0]!r}")
    return [sys.executable, *program]
