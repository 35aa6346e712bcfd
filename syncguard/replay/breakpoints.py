"""Stops a replay at chosen instructions of the step's functions, just before they run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

from syncguard.base import python_private, torch_private
from syncguard.base.process import is_replaying
from syncguard.state.bytecode import CodePlace

Visit = Callable[[], None]


class Breakpoints:
    """`Breakpoints` holds the instructions at which one check's replays stop to run a callback.

    Each breakpoint lasts until a replay has got past it.
    """

    def __init__(self) -> None:
        self._visits: dict[int, dict[int, list[Visit]]] = {}
        """This maps a code object's id and an instruction's offset to that breakpoint's
        callbacks."""
        self._lines: dict[int, set[int | None]] = defaultdict(set)
        self._hook: python_private.InstructionHook
        self._run: Callable[[Visit], bool]

    def add(self, code: CodeType, place: CodePlace, visit: Visit) -> None:
        offset, line = place
        self._visits.setdefault(id(code), {}).setdefault(offset, []).append(visit)
        self._lines[id(code)].add(line)

    def are_in(self, code: CodeType) -> bool:
        return bool(self._visits.get(id(code)))

    def arm(self, frame: FrameType) -> None:
        """Have a running function stop at its breakpoints."""
        if self.are_in(frame.f_code):
            self._hook.cover(frame, self._lines[id(frame.f_code)])

    @contextmanager
    def active(self, run: Callable[[Visit], bool]) -> Iterator[None]:
        """Stop at the breakpoints during one replay.

        Args:
            run: The function that runs each callback of a breakpoint. If it returns False, the
                breakpoint stays.
        """
        self._run, self._hook = run, python_private.InstructionHook(self._on_instruction)
        try:
            yield
        finally:
            self._hook.close()
            del self._run, self._hook  # a cycle would keep the snapshot alive

    def clear(self) -> None:
        self._visits.clear()

    @torch_private.never_compiled
    def _on_instruction(self, code: CodeType, offset: int) -> None:
        visits = self._visits[id(code)]
        if offset in visits and is_replaying() and all(map(self._run, visits[offset])):
            del visits[offset]
