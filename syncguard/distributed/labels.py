"""This module labels a framework's collectives with the key or metric that they reduce.

The stack cannot tell them apart, since one line of the framework reduces all logged keys.
"""

from __future__ import annotations

import functools
import itertools
import sys
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from syncguard.base.patching import patched

_LOOKS_UP = 10
spans: deque[tuple[int, int, str]] = deque(maxlen=2048)
"""This holds the start, the end and the label of each recent call that `labelling` has labelled.
The times are on the Flight Recorder's clock."""
_NOT_YET = sys.maxsize
_users: Counter[tuple[int, str]] = Counter()
_patches: dict[tuple[int, str], ExitStack] = {}


@contextmanager
def labelling(owner: object, name: str, label_in: Callable[[FrameType], str]) -> Iterator[None]:
    """Patch the function `owner.name` in the block, to record each call's times and label.

    The label is the first that `label_in` finds in a calling frame. Blocks may overlap and end in
    any order, so the last to end removes the patch.
    """
    if not _users[key := (id(owner), name)]:
        _patches[key] = ExitStack()
        _patches[key].enter_context(patched(owner, name, _labelled(getattr(owner, name), label_in)))
    _users[key] += 1
    try:
        yield
    finally:
        _users[key] -= 1
        if not _users[key]:
            _patches.pop(key).close()


def _labelled(function: Any, label_in: Callable[[FrameType], str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def labelled(*args: Any, **kwargs: Any) -> Any:
        callers = itertools.islice(traceback.walk_stack(sys._getframe(1)), _LOOKS_UP)
        if not (label := next(filter(None, (label_in(frame) for frame, _ in callers)), "")):
            return function(*args, **kwargs)
        spans.append((started := time.time_ns(), _NOT_YET, label))
        try:
            return function(*args, **kwargs)
        finally:
            spans[-1] = (started, time.time_ns(), label)

    return labelled
