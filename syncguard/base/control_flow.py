"""Tells from a thread's stack whether it is still inside a plain `for` or `while` loop."""

from __future__ import annotations

import bisect
import dis
import functools
import inspect
from collections.abc import Iterable
from types import CodeType, FrameType

from syncguard.base import stacks

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_NEVER_FALLS_THROUGH = (
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "JUMP_ABSOLUTE",
    "RETURN_",
    "RAISE_",
    "RERAISE",
)


class PlainLoops:
    """This object remembers the Python `for` and `while` loops from which steps were started."""

    def __init__(self) -> None:
        self._places: set[tuple[CodeType, int]] = set()

    def note(self, frame: FrameType | None) -> None:
        """Remember the innermost loop around a frame, skipping loops in torch or in generators."""
        while frame is not None and (place := (frame.f_code, frame.f_lasti)) not in self._places:
            code, offset = place
            if _is_in_own_loop(code, offset):
                self._places.add(place)
            elif code.co_name == "<module>":  # beyond it lie a notebook's or a launcher's own loops
                return
            else:
                frame = frame.f_back

    def are_running_in(self, stack: Iterable[FrameType]) -> bool:
        """Return whether a frame of a stack is still in a remembered loop, so may start a step."""
        places = self._places.copy()
        return any(
            frame.f_code is code and _leads_to(code, frame.f_lasti, offset)
            for frame in stack
            for code, offset in places
        )


@functools.lru_cache(maxsize=1024)
def _is_in_own_loop(code: CodeType, offset: int) -> bool:
    """Return whether an instruction is in a loop that belongs to neither torch nor a generator."""
    only_feeds = code.co_flags & _SUSPENDS or stacks.library_of(code.co_filename) == "torch"
    return not only_feeds and _leads_to(code, offset, offset)


@functools.lru_cache(maxsize=1024)
def _leads_to(code: CodeType, start: int, goal: int) -> bool:
    """Return whether execution can get from bytecode offset `start` to `goal` with no error."""
    instructions = list(dis.get_instructions(code))
    offsets = [instruction.offset for instruction in instructions]

    def index_of(offset: int) -> int:
        return bisect.bisect(offsets, offset) - 1  # a frame's offset may lie in an inline cache

    reached: set[int] = set()
    waiting = [index_of(start)]
    while waiting:
        instruction = instructions[index := waiting.pop()]
        following = {index_of(instruction.argval)} if instruction.opcode in _JUMPS else set()
        if not instruction.opname.startswith(_NEVER_FALLS_THROUGH) and index + 1 < len(offsets):
            following.add(index + 1)
        waiting += following - reached
        reached |= following
    return index_of(goal) in reached
