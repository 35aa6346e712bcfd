"""Whose code has to change: that of whoever chose the side stream or the non-blocking copy."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from syncguard.base import libraries, stacks
from syncguard.base.patching import warnings_ignored
from syncguard.findings import Frame, LibraryLine, Site

_NON_BLOCKING = re.compile(r"non_blocking['\]]*\s*=\s*True")


@dataclass(frozen=True)
class Blame:
    sites: tuple[Site, ...]
    """Moved to the lines that a fix should speak of."""
    library: LibraryLine | None = None
    is_certain: bool = False

    @classmethod
    def of(cls, kind: str, sites: Sequence[Site]) -> Blame:
        if kind.startswith("early-host"):
            choosers = [_asks_not_to_block(sites[0])]
        else:
            choosers = [_stream_block(each)[0] for each in sites if each.lane.startswith("side")]
        owners = [stacks.library_line([each] if each else []) for each in choosers]
        library = next(filter(None, owners), None)
        is_one_line = len({(each.file, each.line) for each in sites}) == 1
        moved = (
            _at_library(each) if is_one_line or _is_in(each, library) else each for each in sites
        )
        return cls(tuple(moved), library, all(owners))

    @property
    def preface(self) -> str:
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


def stream_name(site: Site) -> str:
    """As the code names it, where it does."""
    if site.lane == "default stream":
        return "torch.cuda.default_stream()"
    for node in ast.walk(_stream_block(site)[1] or ast.Pass()):
        if isinstance(node, ast.Call) and node.args and ast.unparse(node.func).endswith(".stream"):
            return ast.unparse(node.args[0])
    return site.lane.replace(" ", "_")


def _is_in(site: Site, library: LibraryLine | None) -> bool:
    return bool(library and site.library and site.library.package == library.package)


def _at_library(site: Site) -> Site:
    return replace(site, file=site.library.file, line=site.library.line) if site.library else site


def _enclosing(site: Site) -> Iterator[tuple[Frame, ast.AST]]:
    for frame in site.stack:
        if not libraries.is_thin(frame.file):
            yield from ((frame, node) for node in _statements_around(frame.file, frame.line))


@functools.lru_cache(maxsize=256)
def _statements_around(file: str, line: int) -> list[ast.stmt]:
    """Up to the line's function, innermost first."""
    around: list[ast.stmt] = []
    with suppress(SyntaxError, ValueError), warnings_ignored():  # a notebook's cell, say
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
                around = [node] if isinstance(node, ast.FunctionDef) else [node, *around]
    return around


def _stream_block(site: Site) -> tuple[Frame | None, ast.expr | None]:
    """The innermost `with` that names a stream. The user's may name one without saying so."""
    is_past_users = False
    for frame, node in _enclosing(site):
        is_users = stacks.is_users(frame.file)
        is_past_users |= is_users
        for item in node.items if isinstance(node, ast.With) else ():
            if "stream" in ast.unparse(item.context_expr).lower():
                return None if is_past_users and not is_users else frame, item.context_expr
    return None, None


def _asks_not_to_block(site: Site) -> Frame | None:
    for frame, node in _enclosing(site):
        if stacks.is_users(frame.file):
            break
        if isinstance(node, ast.FunctionDef) and any(
            _NON_BLOCKING.search(ast.unparse(each)) for each in node.body
        ):
            return frame
    return None
