"""Decides whether the user or a library must fix a race: the one that chose the stream or copy.

The choice in question is of a side stream or a non-blocking copy. This reads the program's source
text. It affects only the wording of a fix, never a verdict.
"""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from syncguard.base import stacks
from syncguard.base.patching import warnings_ignored
from syncguard.base.stacks import Stack
from syncguard.findings import Frame, LibraryLine, Site

_NON_BLOCKING = re.compile(r"non_blocking['\]]*\s*=\s*True")


@dataclass(frozen=True)
class Blame:
    """A `Blame` says which library is at fault in a race, if one is."""

    sites: tuple[Site, ...]
    """These are the race's sites, moved to the lines that its fix should name."""
    library: LibraryLine | None = None
    """This is the library's line that chose a side stream or a non-blocking copy."""
    is_certain: bool = False
    """A library chose every side stream and non-blocking copy in the race, and the user none."""

    @classmethod
    def of(cls, kind: str, sites: Sequence[Site]) -> Blame:
        """Return the blame for a race of some kind between two sites."""
        if kind.startswith("early-host"):
            choosers = [_asks_not_to_block(sites[0].stack)]
        else:
            on_side_streams = (site for site in sites if site.lane.startswith("side"))
            choosers = [_stream_block(site.stack)[0] for site in on_side_streams]
        owners = [stacks.library_line([frame] if frame else []) for frame in choosers]
        library = next(filter(None, owners), None)
        is_one_line = len({(site.file, site.line) for site in sites}) == 1
        moved = (
            _at_library(site) if is_one_line or _is_in(site, library) else site for site in sites
        )
        return cls(tuple(moved), library, all(owners))

    @property
    def preface(self) -> str:
        """Return a fix's opening lines, which say that a library may have to make it, or ""."""
        if self.library is None:
            return ""
        release = self.library.release
        if not self.is_certain:
            return f"{release} chose one of the streams, so the fix may be its to make.\n"
        return (
            f"This fix is for {release} to make, unless its docs leave the wait to you.\n"
            "Try its latest release, or send its maintainers this finding.\n"
        )

    @property
    def evidence(self) -> dict[str, str]:
        return {"library": self.library.package} if self.library else {}


def stream_variable(stack: Stack) -> str:
    """Return the argument of the `with torch.cuda.stream(...)` that a stack is inside, or ""."""
    for node in ast.walk(_stream_block(stack)[1] or ast.Pass()):
        if isinstance(node, ast.Call) and node.args and ast.unparse(node.func).endswith(".stream"):
            return ast.unparse(node.args[0])
    return ""


def _is_in(site: Site, library: LibraryLine | None) -> bool:
    return bool(library and site.library and site.library.package == library.package)


def _at_library(site: Site) -> Site:
    return replace(site, file=site.library.file, line=site.library.line) if site.library else site


def _enclosing(stack: Stack) -> Iterator[tuple[Frame, ast.AST]]:
    """Yield the statements that each frame of a stack is inside, innermost first."""
    for frame in stack:
        if not stacks.is_wrapper(frame):
            yield from ((frame, node) for node in _statements_around(frame.file, frame.line))


@functools.lru_cache(maxsize=256)
def _statements_around(file: str, line: int) -> list[ast.stmt]:
    """Return the AST statements that enclose a source line, innermost first, up to its function."""
    around: list[ast.stmt] = []
    with suppress(SyntaxError, ValueError), warnings_ignored():  # a notebook's cell may not parse
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
                around = [node] if isinstance(node, ast.FunctionDef) else [node, *around]
    return around


def _stream_block(stack: Stack) -> tuple[Frame | None, ast.expr | None]:
    """Return the frame and the expression of the innermost `with` that mentions a stream.

    The frame is None for a library's `with` that lies outside the user's code, since the user's
    code may have switched streams since, in a way that does not mention one.
    """
    is_past_users = False
    for frame, node in _enclosing(stack):
        is_users = stacks.is_users(frame.file)
        is_past_users |= is_users
        for item in node.items if isinstance(node, ast.With) else ():
            if "stream" in ast.unparse(item.context_expr).lower():
                return None if is_past_users and not is_users else frame, item.context_expr
    return None, None


def _asks_not_to_block(stack: Stack) -> Frame | None:
    """Return the library's frame, below the user's code, whose function sets `non_blocking`."""
    for frame, node in _enclosing(stack):
        if stacks.is_users(frame.file):
            break
        if isinstance(node, ast.FunctionDef) and any(
            _NON_BLOCKING.search(ast.unparse(statement)) for statement in node.body
        ):
            return frame
    return None
