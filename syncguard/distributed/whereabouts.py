"""This module passes the ranks' positions from the detector that tracks them to a hang's report."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_sources: list[Callable[[], dict[str, Any]]] = []


@contextmanager
def provided_by(source: Callable[[], dict[str, Any]]) -> Iterator[None]:
    """Make `as_evidence` get the ranks' positions from `source`, until the block ends."""
    _sources.append(source)
    try:
        yield
    finally:
        _sources.remove(source)


def as_evidence() -> dict[str, Any]:
    """Return every rank's position as a finding's evidence, or nothing if none is tracked."""
    source = next(reversed(_sources), None)
    return source() if source else {}
