"""Defines and validates the options that every entry point takes."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, NoReturn

from syncguard.reporting.ignore import parse_rule

OnFinding = Literal["warn", "stop", "raise"]
DEFAULT_FOLDER = "syncguard_logs"
FLAGS_VARIABLE = "SYNCGUARD_FLAGS"
"""`syncguard run` passes its options to every process of the job in this variable."""
PARTS = {
    "replays": "replays of steps",
    "recordings": "recordings of real iterations",
    "loaders": "batches that change during their step",
    "host-syncs": "host syncs",
    "nondeterminism": "why results vary",
    "recomputation": "recomputed forward passes",
    "uninitialized": "reads of uninitialized memory",
    "crashes": "device-side asserts",
    "non-finite": "NaNs and infinities",
    "hangs": "hangs",
    "ranks": "whether ranks are in step, and hold the same weights",
    "journal": "the journal for `syncguard compare`",
}
"""This maps each name that `disable=` takes to the phrase by which the summary lists that part as
not checked."""
_SWITCH = {"": None, "on": True, "1": True, "true": True, "off": False, "0": False, "false": False}


@dataclass(frozen=True)
class Options:
    """`Options` holds a guard's arguments, and raises `ValueError` for one that is not valid."""

    every_n_steps: int | None
    budget: float
    on_finding: OnFinding
    provoke: bool
    watch: Sequence[Any]
    ignore: Sequence[str]
    dirpath: str | Path | None
    breadcrumbs: bool
    retry_timeout_s: float | None
    hang_timeout_s: float | None
    exclude: Sequence[Any] = ()
    disable: Sequence[str] = ()

    def __post_init__(self) -> None:
        every = self.every_n_steps
        if every is not None and not (_is_number(every, Integral) and every >= 1):
            _refuse("every_n_steps", every, "a whole number from 1 up, or None to go by the budget")
        if not (_is_number(self.budget) and 0 < self.budget <= 1):
            _refuse("budget", self.budget, "a share of wall time above 0 and up to 1, such as 0.01")
        if self.on_finding not in ("warn", "stop", "raise"):
            _refuse("on_finding", self.on_finding, "'warn', 'stop' or 'raise'")
        for name in ("provoke", "breadcrumbs"):
            if not isinstance(getattr(self, name), bool):
                _refuse(name, getattr(self, name), "True or False")
        for name in ("retry_timeout_s", "hang_timeout_s"):
            seconds = getattr(self, name)
            if seconds is not None and not (_is_number(seconds) and 0 < seconds < math.inf):
                _refuse(name, seconds, "a number of seconds above 0, or None to turn it off")
        if self.dirpath is not None:
            self._check_dirpath(self.dirpath)
        if not isinstance(self.watch, list | tuple):
            _refuse("watch", self.watch, "a list or tuple of objects, such as watch=[stats]")
        if not isinstance(self.exclude, list | tuple):
            _refuse("exclude", self.exclude, "a list of objects or names, such as ['self.cache']")
        object.__setattr__(self, "exclude", tuple(self.exclude))
        if isinstance(self.ignore, str | Mapping) or not isinstance(self.ignore, Iterable):
            _refuse("ignore", self.ignore, "a list of rules, such as ignore=['host-sync']")
        object.__setattr__(self, "watch", tuple(self.watch))
        object.__setattr__(self, "ignore", tuple(self.ignore))
        for rule in self.ignore:
            if not isinstance(rule, str):
                _refuse("each rule in ignore", rule, "a string, such as 'host-sync:transformers/*'")
            parse_rule(rule)
        object.__setattr__(self, "disable", self._checked_parts(self.disable))

    def unused_flags(self) -> list[str]:
        """Return the flags given to `syncguard run` whose values differ from these options."""
        if not (flags := from_flags()):
            return []
        ours, asked = vars(self), vars(replace(self, **flags))
        # `exclude` may hold arrays, which `!=` would compare by element.
        unused = (name for name in flags if repr(asked[name]) != repr(ours[name]))
        return [f"--{name.replace('_', '-')}" for name in unused]

    @staticmethod
    def _checked_parts(parts: object) -> tuple[str, ...]:
        if isinstance(parts, str | Mapping) or not isinstance(parts, Iterable):
            _refuse("disable", parts, "a list of parts, such as disable=['replays']")
        chosen = list(parts)
        for part in chosen:
            if not (isinstance(part, str) and part in PARTS):
                _refuse("each part in disable", part, f"one of {', '.join(map(repr, PARTS))}")
        return tuple(dict.fromkeys(chosen))

    @staticmethod
    def _check_dirpath(dirpath: object) -> None:
        if not isinstance(dirpath, str | os.PathLike) or "://" in str(dirpath) or dirpath == "":
            _refuse("dirpath", dirpath, "the path of a local folder")
        elif os.path.isfile(dirpath):
            _refuse("dirpath", dirpath, "a folder, not a file")


def _is_number(value: object, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _refuse(name: str, value: object, rule: str) -> NoReturn:
    shown = repr(value)
    shown = shown if len(shown) <= 80 and "\n" not in shown else f"a {type(value).__name__}"
    raise ValueError(f"SyncGuard: {name} must be {rule}, but got {shown}.")


def switch() -> bool | None:
    """Return whether the SYNCGUARD environment variable is on, or None if it is not set."""
    value = os.environ.get("SYNCGUARD", "")
    if value.strip().lower() not in _SWITCH:
        _refuse("the SYNCGUARD environment variable", value, "'on' or 'off'")
    return _SWITCH[value.strip().lower()]


def from_flags() -> dict[str, Any]:
    """Return the options of `syncguard run`, for a guard that the script did not make itself."""
    return dict(json.loads(os.environ.get(FLAGS_VARIABLE, "{}")))


def is_switched_off() -> bool:
    """Return whether SYNCGUARD is off.

    Unlike `switch`, this leaves a bad value for a guard to refuse.
    """
    return _SWITCH.get(os.environ.get("SYNCGUARD", "").strip().lower()) is False
