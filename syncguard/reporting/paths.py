"""This module gives source files names that stay the same on another machine."""

from __future__ import annotations

import os
import re

from syncguard.findings import Finding, Frame, Site

CELL = "<cell>"
"""This name stands for every notebook cell, since a cell's file name changes with each edit."""

_CELL_FILE = re.compile(r"^<ipython-input-|^Cell In ?\[|/(ipykernel|xpython)_\d+/[^/]+\.py$")
_INSTALLED = re.compile(r"^.*/(?:site|dist)-packages/")


def matching_path(file: str) -> str:
    """Return the part of a path that rules are matched against, with forward slashes."""
    path = file.replace("\\", "/")
    return CELL if _CELL_FILE.search(path) else _INSTALLED.sub("", path)


def short_path(file: str) -> str:
    """Return the path from the top of the file's package, or the bare name of a script."""
    path = matching_path(file)
    if path != file.replace("\\", "/"):
        return path
    parts = path.split("/")
    start = len(parts) - 1
    while start > 0 and parts[start - 1] not in ("", ".", ".."):
        if not os.path.isfile("/".join([*parts[:start], "__init__.py"])):
            break
        start -= 1
    return "/".join(parts[start:])


def file_and_line(place: Site | Frame) -> str:
    return f"{short_path(place.file)}:{place.line}"


def where(place: Site | Frame) -> str:
    return file_and_line(place) + (f" in {place.function}" if place.function else "")


def frames_within(site: Site) -> tuple[Frame, ...]:
    """Return the library frames that the site's line called into, innermost first."""
    for depth, frame in enumerate(site.stack):
        if (frame.file, frame.line) == (site.file, site.line):
            return site.stack[:depth]
    return ()


def origin(finding: Finding, site: Site) -> Site | Frame:
    """Return the library's own frame if the finding blames a library, and otherwise the site."""
    library, function = finding.evidence.get("library"), finding.evidence.get("library_function")
    if site.library is not None and site.library.package == library:
        return site.library
    for frame in frames_within(site):
        if frame.function == function and _package(frame) == library:
            return frame
    return site


def _package(place: Site | Frame) -> str:
    return short_path(place.file).split("/")[0].removesuffix(".py")


def library_caller(finding: Finding) -> Frame | None:
    """Return the user's line that reached a library's host sync, or None if none is known."""
    library = finding.evidence.get("library")
    if not (library and finding.sites):
        return None
    site = finding.sites[0]
    own = Frame(site.file, site.line, site.function)
    if frames_within(site) and _package(site) != library:
        return own
    for frame in (own, *site.stack):
        installed = _INSTALLED.match(frame.file.replace("\\", "/"))
        if not (installed or _package(frame) == library or frame.file.startswith("<frozen")):
            return frame
    return None
