"""Provides context managers that temporarily change attributes, warnings and garbage collection."""

from __future__ import annotations

import functools
import gc
import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

_INHERITED = object()


@contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute of an object, class or module during a `with` block, then restore it."""
    before = vars(owner).get(name, _INHERITED)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if before is not _INHERITED:
            setattr(owner, name, before)
        elif name in vars(owner):
            delattr(owner, name)


class Wrapper(functools.partial[Any]):
    """A `Wrapper` is a callable that replaces `original`, but pickles and copies as `original`.

    So an object that holds one can still be sent to a spawned worker.
    """

    original: object

    @classmethod
    def of(cls, original: object, function: Callable[..., Any]) -> Wrapper:
        """Return a wrapper that calls `function` in place of `original`."""
        wrapper = cls(function)
        wrapper.original = original
        return wrapper

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.original,), 0)


def warnings_ignored() -> AbstractContextManager[None]:
    return warning_filter("ignore")


@contextmanager
def warning_filter(action: str, pattern: object = None) -> Iterator[None]:
    """Put a warnings filter in front of the other filters while a block runs.

    Unlike `catch_warnings`, this does not make warnings that were shown once show again.
    """
    rule = (action, pattern, Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, rule)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(rule)


@contextmanager
def no_collections() -> Iterator[None]:
    """Turn the cyclic garbage collector off while a block runs."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
