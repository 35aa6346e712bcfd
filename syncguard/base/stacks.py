"""Captures Python stacks, tells whose code each frame is, and turns a stack into a site.

A `Stack` is the one form in which the guard keeps a call stack. Every conversion to it, from live
frames, from a traceback or from stored rows, is in this module.
"""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import site
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

from syncguard.base import libraries, torch_private
from syncguard.base.process import process
from syncguard.findings import Frame, LibraryLine, Site

Stack = tuple[Frame, ...]
"""A stack lists the innermost call first. It holds no live frame, so it keeps no tensor alive."""
Rows = tuple[tuple[str, int, str], ...]
"""`Rows` is a stack as plain tuples, for JSON and native code: each call's file, line, function."""
_F = TypeVar("_F", bound=Callable[..., Any])

PACKAGES = ("syncguard", "lightning_syncguard", "ignite_syncguard", "transformers_syncguard")
_HOME = os.path.abspath(os.path.join(__file__, os.pardir, os.pardir, os.pardir))
_GUARD = tuple(os.path.join(_HOME, package, "") for package in PACKAGES)
_DEMO = os.path.join(_HOME, "syncguard", "demo", "")
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_CYTHON_SUFFIXES = (".pyx", ".pxi", ".pxd")
_LIBRARIES = tuple(
    os.path.join(folder, "") for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages())
)
FRAMEWORKS = {"torch", "numpy", "transformers", "timm", "torchvision", "torchmetrics", "triton"}
"""These packages are never the user's code. Each framework's profile adds its own."""
_WRAPPER_PACKAGES = ("python", "triton", "wrapt", "decorator", "typing_extensions")
"""These packages only pass calls on to other code, so a kernel launch is never attributed to
them."""

_boundaries: set[int] = set()
_boundary_names: set[tuple[str, str]] = set()


def boundary(function: _F) -> _F:
    """Mark a function that calls the user's step, so that captured stacks end there."""
    _boundaries.add(id(function.__code__))
    _boundary_names.add((function.__code__.co_filename, function.__name__))
    return function


def is_boundary(frame: Frame) -> bool:
    """Return whether a frame belongs to a function that is marked with `boundary`."""
    return (frame.file, frame.function) in _boundary_names


@functools.lru_cache(maxsize=4096)
def is_guard(file: str) -> bool:
    """Return whether a file is SyncGuard's, or is torch's code that calls its dispatch modes."""
    if file.replace(os.sep, "/").endswith(torch_private.DISPATCH_FILES):
        return True
    return file.startswith(_GUARD) and not file.startswith(_DEMO)


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    """Return whether a file is the user's: it is not installed, or its package defines the step."""
    if is_guard(file) or _has_no_author(file):
        return False
    package = library_of(file)
    return not package or package in process.users_packages or file.startswith(_DEMO)


def _has_no_author(file: str) -> bool:
    """Return whether a file is frozen into Python, is Cython's, or was written by torch.compile.

    A traceback names Cython's files by their paths at build time, which look like the user's.
    """
    path = file.replace(os.sep, "/")
    is_built_in = path.startswith("<frozen") or path.endswith(_CYTHON_SUFFIXES)
    return is_built_in or bool(torch_private.GENERATED_FILES.search(path))


def is_wrapper(frame: Frame) -> bool:
    """Return whether a frame only passes a call on, so that its work belongs to its caller."""
    return _is_launcher(frame) or _is_wrapper_file(frame.file)


def _is_launcher(frame: Frame) -> bool:
    """Return whether a frame is Inductor's launcher, whose file name looks like the user's.

    A captured stack has no such frame, but a recording or a traceback does.
    """
    return (frame.file, frame.function) == torch_private.INDUCTORS_LAUNCHER


@functools.lru_cache(maxsize=4096)
def _is_wrapper_file(file: str) -> bool:
    """Return whether all the code in a file only passes calls on.

    This goes by the package first, since other libraries have folders named `triton` or `torch`.
    """
    package, path = library_of(file), file.replace(os.sep, "/")
    if package == "torch":
        return any(f"/{start}" in path for start in torch_private.WRAPPER_PATHS)
    return package in _WRAPPER_PACKAGES or _has_no_author(file)


def _is_users_frame(frame: Frame) -> bool:
    return is_users(frame.file) and not _is_launcher(frame)


def library_of(file: str) -> str:
    """Return the installed package that a file belongs to, or "" if it is in none.

    The standard library is the package "python".
    """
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
    """Return whether a file lies in an imported package's folder, as in a source checkout."""
    start = getattr(sys.modules.get(package), "__file__", None)
    return bool(start) and file.startswith(os.path.join(os.path.dirname(str(start)), ""))


def claim(owner: object) -> None:
    """Count the package that defines `owner`, the step, as the user's, even if pip installed it."""
    while isinstance(owner, functools.partial):
        owner = owner.func
    package = str(getattr(owner, "__module__", "")).partition(".")[0]
    if package not in FRAMEWORKS and package not in process.users_packages:
        process.users_packages.add(package)
        is_users.cache_clear()


def _is_generated(frame: FrameType) -> bool:
    """Return whether a frame runs code that `exec` made, such as a dataclass's `__init__`.

    The code of `python -c` has the same file name, but is the user's.
    """
    return frame.f_code.co_filename == "<string>" and frame.f_globals.get("__name__") != "__main__"


def runs_users_code(frame: FrameType) -> bool:
    return is_users(frame.f_code.co_filename) and not _is_generated(frame)


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Yield a frame and its callers, out to the start of the step, leaving out the guard's.

    By default this starts at the caller's frame.
    """
    frame = frame or sys._getframe(1)
    while frame is not None and id(frame.f_code) not in _boundaries:
        if not (is_guard(frame.f_code.co_filename) or _is_generated(frame)):
            yield frame
        frame = frame.f_back


def all_frames(frame: FrameType | None) -> list[FrameType]:
    """Return a live frame and all of its callers, innermost first, or an empty list for None."""
    return [caller for caller, _ in traceback.walk_stack(frame)] if frame else []


def frame_at(frame: FrameType, line: int | None = None) -> Frame:
    """Return a `Frame` (file, line, function) for a live frame, at `line` or its current line."""
    line = frame.f_lineno if line is None else line
    return Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name)


def capture(frame: FrameType | None = None) -> Stack:
    """Return the stack from a frame, or from here, out to the start of the step."""
    return tuple(map(frame_at, frames(frame)))


def frames_of_others() -> dict[int, FrameType]:
    """Return the innermost frame of every thread but this one, by thread id.

    A caller that had its own frame in a local variable would keep its whole stack alive.
    """
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def of_thread(ident: int) -> Stack:
    """Return the whole stack of a thread, the guard's frames included."""
    return tuple(map(frame_at, all_frames(sys._current_frames().get(ident))))


def of_error(error: BaseException) -> Stack:
    """Return the stack of an error's traceback, innermost first, without the guard's frames."""
    calls = reversed(list(traceback.walk_tb(error.__traceback__)))
    return without_guard(itertools.starmap(frame_at, calls))


def without_guard(stack: Iterable[Frame]) -> Stack:
    return tuple(frame for frame in stack if not is_guard(frame.file))


def to_rows(stack: Iterable[Frame]) -> Rows:
    """Convert a stack to (file, line, function) tuples, the form in which it is stored."""
    return tuple((frame.file, frame.line, frame.function) for frame in stack)


def from_rows(rows: Iterable[Sequence[Any]]) -> Stack:
    """Convert stored (file, line, function) rows back to a stack."""
    return tuple(itertools.starmap(Frame, rows))


def fingerprint(frame: FrameType | None) -> tuple[int, ...]:
    """Return a key that tells stacks apart, at a fraction of the cost of `capture`."""
    marks = []
    while frame is not None and (code := id(frame.f_code)) not in _boundaries:
        marks.append(code + frame.f_lasti)
        frame = frame.f_back
    return tuple(marks)


def innermost(stack: Sequence[Frame]) -> Frame | None:
    """Return the innermost frame of the user's code, or of any code if the user has none."""
    return next(filter(_is_users_frame, stack), stack[0] if stack else None)


def inside_backward(stack: Iterable[Frame]) -> Stack:
    """Return the frames inside the innermost call of `backward`, or all if there is none."""
    return tuple(itertools.takewhile(lambda f: f.function != torch_private.ENTERS_BACKWARD, stack))


def _below_the_user(stack: Iterable[Frame]) -> Stack:
    return tuple(itertools.takewhile(lambda frame: not _is_users_frame(frame), stack))


def compiled_function(stack: Sequence[Frame]) -> Frame | None:
    """Return the user's innermost frame if it is running a torch.compile graph, or else None.

    The line number of a compiled frame says little about which operation is running.
    """
    below = _below_the_user(stack)
    is_compiled = any(frame.file.endswith(torch_private.COMPILED_CALL_FILES) for frame in below)
    return stack[len(below)] if is_compiled and len(below) < len(stack) else None


def library_line(stack: Sequence[Frame]) -> LibraryLine | None:
    """Return the innermost library line that the user's code led to, skipping wrappers, or None."""
    if (frame := next(itertools.filterfalse(is_wrapper, _below_the_user(stack)), None)) is None:
        return None
    package, source = library_of(frame.file), linecache.getline(frame.file, frame.line).strip()
    version = libraries.version_of(package, frame.file)
    return LibraryLine(frame.file, frame.line, frame.function, source, package, version)


def site_of(
    role: str, stack: Sequence[Frame], operation: str = "", lane: str = "", layer: str = ""
) -> Site:
    """Build a finding's `Site` from a stack, at the user's innermost line or else a library's."""
    library, frame = library_line(stack), innermost(stack) or Frame("<unknown>", 0, "<unknown>")
    if library is not None and not _is_users_frame(frame):
        frame = library
    source = linecache.getline(frame.file, frame.line).strip()
    place = frame.file, frame.line, frame.function
    return Site(role, *place, tuple(stack), source, operation, lane, layer, library)


def location(place: Site | Frame) -> str:
    """Format a site or a frame for a message, such as "train.py:12"."""
    return f"{os.path.basename(place.file)}:{place.line}" if place.line else "code outside Python"
