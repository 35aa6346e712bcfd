"""Finds the guard's folder from the one that a user gives a command."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path

from syncguard.reporting.text import listed

HasFiles = Callable[[Path], object]
"""A `HasFiles` function says whether a folder holds the files that a command reads."""

_BESIDE_LOGS = ("", "syncguard", "_syncguard", "syncguard_logs")
_SEARCH_PATTERNS = ("*", "*/*", "*/*/*")
_SEARCH_LIMIT = 2000
"""The search for the guard's folders looks at no more than this many paths, because a folder given
by mistake may be a data set or a home folder."""


def guards_folder(given: Path, has_files: HasFiles) -> Path:
    """Return the guard's folder inside a logger's, or else the given folder itself.

    Raises:
        ValueError: The given path is not a folder.
    """
    if not given.exists():
        raise ValueError(f"{given} does not exist. Give the folder that the guard wrote to.")
    if not given.is_dir():
        raise ValueError(f"{given} is a file. Give its folder, {given.parent}.")
    return next(filter(has_files, (given / name for name in _BESIDE_LOGS)), given)


def where_else(given: Path, has_files: HasFiles) -> str:
    """Return a sentence that names the guard's folders further down, or "" if there are none."""
    below = itertools.chain.from_iterable(map(given.glob, _SEARCH_PATTERNS))
    nearby = (path for path in itertools.islice(below, _SEARCH_LIMIT) if path.name in _BESIDE_LOGS)
    found = sorted(filter(has_files, nearby))
    return f"Try {listed(found, 5)}." if found else ""
