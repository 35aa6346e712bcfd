"""`syncguard run`: becomes the user's program, with an environment that starts the guard in it."""

from __future__ import annotations

import argparse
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
    "every_n_steps": {"type": int, "metavar": "N", "help": "check every n-th batch"},
    "budget": {"type": float, "metavar": "SHARE", "help": "of wall time, for checks"},
    "on_finding": {"choices": ("warn", "stop", "raise"), "help": "what a bug leads to"},
    "provoke": {**_OFF_OR_ON, "help": "run delayed replays"},
    "ignore": {"action": "append", "metavar": "RULE", "help": "findings to leave out"},
    "exclude": {"action": "append", "metavar": "NAME", "help": "not to be rolled back"},
    "disable": {"action": "append", "choices": options.PARTS, "help": "a part to turn off"},
    "dirpath": {"metavar": "DIR", "help": "where the files go"},
    "breadcrumbs": {**_OFF_OR_ON, "help": "note the extremes of indices and labels"},
    "retry_timeout_s": {"type": _seconds, "metavar": "S", "help": "for a retry, or none"},
    "hang_timeout_s": {"type": _seconds, "metavar": "S", "help": "for a hang, or none"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Run a program with a guard in each of its processes."
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE | COMMAND) [its arguments]"
    parser.allow_abbrev = False  # or the program's own flags could be ambiguous
    for name, settings in _FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **settings)
    parser.add_argument("-m", dest="is_module", action="store_true", help="as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="such as train.py or torchrun")


def run(args: argparse.Namespace) -> int:
    flags = {name: value for name, value in vars(args).items() if name in _FLAGS}
    try:
        Guard(**flags)
        command = _command(args.program[args.program[:1] == ["--"] :], args.is_module)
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
