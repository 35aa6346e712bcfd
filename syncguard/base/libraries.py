"""Tells which installed library a file belongs to, and which release of it that is."""

from __future__ import annotations

import csv
import functools
import importlib.metadata
import os
import sys
from contextlib import suppress
from pathlib import Path, PurePath


def installed_package(file: str) -> str:
    """Return the package whose installation record (`RECORD`) covers a file, or "" if none does."""
    path = PurePath(file)
    for entry in (path, *path.parents) if path.is_absolute() else ():
        if entry.name in _installed_in(entry.parent):
            return entry.name.partition(".")[0]
    return ""


@functools.lru_cache(maxsize=1024)
def _installed_in(folder: PurePath) -> frozenset[str]:
    """Return the top-level names that installers have recorded in a folder.

    An editable install records no source, so a checkout of the user's is never among these.
    """
    names: set[str] = set()
    with suppress(OSError, ValueError):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            rows = csv.reader(record.read_text("utf-8").splitlines())
            names.update(row[0].partition("/")[0] for row in rows if row)
    return frozenset(names)


@functools.lru_cache(maxsize=256)
def version_of(package: str, file: str) -> str:
    """Return the version of the copy of `package` that contains `file`, or "" if it is unknown.

    That copy need not be the one that pip knows.
    """
    home, found, _ = file.rpartition(f"{os.sep}{package}{os.sep}")
    if not found:
        return ""
    module = getattr(sys.modules.get(package), "__dict__", {})
    is_loaded = str(module.get("__file__")).startswith(home + found)
    if is_loaded and isinstance(version := module.get("__version__"), str):
        return str(version)
    beside = importlib.metadata.distributions(name=package, path=[home])
    return next((distribution.version for distribution in beside), "")
