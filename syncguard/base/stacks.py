"""Whose code a frame is, and how a stack becomes a site."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

from syncguard.base import libraries, torch_private
from syncguard.base.process import process
from syncguard.findings import Frame, LibraryLine, Site

Stack = tuple[Frame, ...]
_F = TypeVar("_F", bound=Callable[..., Any])

PACKAGES = ("syncguard", "lightning_syncguard", "ignite_syncguard", "transformers_syncguard")
_HOME = os.path.abspath(os.path.join(__file__, os.pardir, os.pardir, os.pardir))
_GUARD = tuple(os.path.join(_HOME, package, "") for package in PACKAGES)
_DEMO = os.path.join(_HOME, "syncguard", "demo", "")
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_LIBRARIES = tuple(
    os.path.join(folder, "") for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages())
)
FRAMEWORKS = {"torch", "numpy", "transformers", "timm", "torchvision", "torchmetrics"}
"""Never the user's code. Each framework's profile adds its own packages."""

_boundaries: set[int] = set()
_boundary_names: set[tuple[str, str]] = set()


def boundary(function: _F) -> _F:
    """Mark a function that calls the user's step. Stacks end there."""
    _boundaries.add(id(function.__code__))
    _boundary_names.add((function.__code__.co_filename, function.__name__))
    return function


def is_boundary(frame: Frame) -> bool:
    return (frame.file, frame.function) in _boundary_names


@functools.lru_cache(maxsize=4096)
def is_guard(file: str) -> bool:
    if file.replace(os.sep, "/").endswith(torch_private.DISPATCH_FILES):
        return True
    return file.startswith(_GUARD) and not file.startswith(_DEMO)


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    if is_guard(file) or file.startswith(("<frozen", "<eval_with_key")) or "torchinductor" in file:
        return False
    package = library_of(file)
    return not package or package in process.users_packages or file.startswith(_DEMO)


def library_of(file: str) -> str:
    """The installed package that a file belongs to, or "" for a file outside any."""
    parts = file.split(os.sep)
    for index in reversed(range(len(parts) - 1)):
        if parts[index] in _PACKAGE_FOLDERS:
            return parts[index + 1].removesuffix(".py")
    if package := libraries.installed_package(file):
        return package
    if file.startswith(_LIBRARIES):
        return "python"
    return next((name for name in FRAMEWORKS if _holds(name, file)), "")


def _holds(package: str, file: str) -> bool:
    """Covers frameworks installed from a source tree."""
    start = getattr(sys.modules.get(package), "__file__", None)
    return bool(start) and file.startswith(os.path.join(os.path.dirname(str(start)), ""))


def claim(owner: object) -> None:
    """Count the package that defines the step as the user's, even if pip installed it."""
    while isinstance(owner, functools.partial):
        owner = owner.func
    package = str(getattr(owner, "__module__", "")).partition(".")[0]
    if package not in FRAMEWORKS and package not in process.users_packages:
        process.users_packages.add(package)
        is_users.cache_clear()


def _is_generated(frame: FrameType) -> bool:
    """A dataclass's `__init__`, say. The code of `python -c` has the same file name."""
    return frame.f_code.co_filename == "<string>" and frame.f_globals.get("__name__") != "__main__"


def runs_users_code(frame: FrameType) -> bool:
    return is_users(frame.f_code.co_filename) and not _is_generated(frame)


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The calls between here and the start of the step, innermost first, less the guard's."""
    frame = frame or sys._getframe(1)
    while frame is not None and id(frame.f_code) not in _boundaries:
        if not (is_guard(frame.f_code.co_filename) or _is_generated(frame)):
            yield frame
        frame = frame.f_back


def all_frames(frame: FrameType | None) -> list[FrameType]:
    """A thread's whole stack, innermost first. Empty for None."""
    return [each for each, _ in traceback.walk_stack(frame)] if frame else []


def capture(frame: FrameType | None = None) -> Stack:
    return tuple(
        Frame(each.f_code.co_filename, each.f_lineno or 0, each.f_code.co_name)
        for each in frames(frame)
    )


def fingerprint(frame: FrameType | None) -> tuple[int, ...]:
    """Tells stacks apart, at a fraction of the cost of `capture`."""
    marks = []
    while frame is not None and (code := id(frame.f_code)) not in _boundaries:
        marks.append(code + frame.f_lasti)
        frame = frame.f_back
    return tuple(marks)


def innermost(stack: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's code, or of any code where the user has none."""
    return next((frame for frame in stack if is_users(frame.file)), stack[0] if stack else None)


def library_line(stack: Sequence[Frame]) -> LibraryLine | None:
    """The innermost frame below the user's code that does more than pass a call on."""
    below = itertools.takewhile(lambda frame: not is_users(frame.file), stack)
    if (frame := next((each for each in below if not libraries.is_thin(each.file)), None)) is None:
        return None
    package, source = library_of(frame.file), linecache.getline(frame.file, frame.line).strip()
    version = libraries.version_of(package, frame.file)
    return LibraryLine(frame.file, frame.line, frame.function, source, package, version)


def site_of(
    role: str, stack: Sequence[Frame], operation: str = "", lane: str = "", layer: str = ""
) -> Site:
    library, frame = library_line(stack), innermost(stack) or Frame("<unknown>", 0, "<unknown>")
    if library is not None and not is_users(frame.file):
        frame = library
    source = linecache.getline(frame.file, frame.line).strip()
    place = frame.file, frame.line, frame.function
    return Site(role, *place, tuple(stack), source, operation, lane, layer, library)


def where(place: Site | Frame) -> str:
    return f"{os.path.basename(place.file)}:{place.line}" if place.line else "code outside Python"
