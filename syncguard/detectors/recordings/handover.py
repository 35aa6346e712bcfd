"""Tells from a thread's stacks whether it had already been given the state dict that it saves.

A state dict is free to change until a thread is handed it. Nothing shows that moment, but a thread
that has been handed one moves towards its `torch.save`, and one that waits for work does not.
"""

from __future__ import annotations

import ast
import functools
import linecache
import threading
from types import CodeType, FrameType
from typing import NamedTuple

from syncguard.base import stacks
from syncguard.base.process import OWN_THREAD

_POOLS = ("concurrent.futures", "multiprocessing.pool")


class _Call(NamedTuple):
    """A `_Call` is one running function, at the line that it has reached."""

    code: CodeType
    line: int
    is_pool_code: bool
    """The function belongs to one of Python's thread pools."""


Place = tuple[_Call, ...]
"""A `Place` is a thread's stack, outermost call first."""
Places = dict[threading.Thread, Place]


def place_of(frame: FrameType | None) -> Place:
    """Return the stack that ends in a live frame, as a `Place`."""
    return tuple(
        _Call(
            each.f_code, each.f_lineno or 0, each.f_globals.get("__name__", "").startswith(_POOLS)
        )
        for each in reversed(stacks.all_frames(frame))
    )


def places_of_others() -> Places:
    """Return the current stack of each of the job's other threads, by thread."""
    frames = stacks.frames_of_others()
    threads = (each for each in threading.enumerate() if each.name != OWN_THREAD)
    return {each: place_of(frames[each.ident]) for each in threads if each.ident in frames}


def was_on_its_way(at_request: Place, seen: Place, save: Place) -> bool:
    """Return whether a thread had already been handed the state dict to save when it was seen.

    Args:
        at_request: Its stack when the state dict was made. It is empty if it has started since.
        seen: Its stack at some later time.
        save: Its stack when it saves the state dict in the end.
    """
    earlier, path = _path_to(save, at_request), _path_to(save, seen)
    if any(map(_is_in_own_loop, path[len(earlier) :])):  # a new loop may await its first job
        return False
    if any(call.is_pool_code for call in path) and not any(map(_is_in_own_loop, path)):
        return any(
            call.is_pool_code and call in save for call in path
        )  # it runs this job or another
    before, now, then = ([call.line for call in each] for each in (earlier, path, save))
    return before < now <= then


def _is_in_own_loop(call: _Call) -> bool:
    """Return whether a call is at a line in a loop, other than the one that runs a pool's jobs."""
    loops = () if call.is_pool_code else _loops_in(call.code.co_filename)
    return any(call.code.co_firstlineno <= loop.start and call.line in loop for loop in loops)


@functools.lru_cache(maxsize=64)
def _loops_in(file: str) -> list[range]:
    """Return the range of lines of each `for` or `while` loop in a source file.

    They are read from the source, since in bytecode an `except` may jump backwards too.
    """
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    loops = (node for node in nodes if isinstance(node, ast.For | ast.AsyncFor | ast.While))
    return [range(loop.lineno, (loop.end_lineno or loop.lineno) + 1) for loop in loops]


def _path_to(save: Place, place: Place) -> Place:
    """Return the outer calls that a stack shares with the stack of a save.

    The last may be in the same function as the save's call, but at another line.
    """
    path = []
    for ours, theirs in zip(place, save, strict=False):
        if ours.code is theirs.code:
            path.append(ours)
        if ours != theirs:
            break
    return tuple(path)
