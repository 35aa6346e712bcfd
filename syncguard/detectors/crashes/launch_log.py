"""Reads the log of the latest launches, and tells from its markers which were running at a fault.

Layout, format 1: a header, the latest marker that each stream has reached, a ring of launches, and
their names and stacks. `cuda/_recorder.c` writes all but the markers, which the streams write.

A marked launch has its stream write twice the launch's number, once all earlier work on that stream
is done. A marker that is one higher says that the launch has ended.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from syncguard.base import stacks, torch_private
from syncguard.base.stacks import Stack
from syncguard.cuda import kernel_names
from syncguard.findings import Frame

FORMAT = 1
SIZE, STREAMS, LAUNCHES = 2 << 20, 256, 1 << 14
MARKED, OF_A_GRAPH = 1, 2

_MAGIC = b"synclog\0"
HEADER = struct.Struct("<8s5Q")
MARKERS = struct.Struct(f"<{STREAMS}Q")
ENTRY = struct.Struct("<QQ5IHH")
ENTRIES_AT = HEADER.size + MARKERS.size
TEXT_AT = ENTRIES_AT + LAUNCHES * ENTRY.size
_LENGTH, _LINE = struct.Struct("<I"), struct.Struct("<i4I")
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
"""This maps the width of a Python string's characters, in bytes, to the codec that decodes it. The
log copies strings as Python stores them.
"""
_ERRORS = {
    700: "an illegal memory access was encountered",
    710: "device-side assert triggered",
    715: "an illegal instruction was encountered",
    716: "misaligned address",
    717: "operation not supported on global/shared address space",
}
_GRAPH = "a CUDA graph"


class Header(NamedTuple):
    """A `Header` holds the first fields of the launch log: its format, counters and error."""

    magic: bytes = _MAGIC
    format: int = FORMAT
    first: int = 1
    """Logging has gone on with no gap since the launch with this number."""
    launches: int = 0
    suspects: int = 0
    """This counts the launches of suspect kernels, the few kinds that faults come from."""
    error: int = 0
    """This is the driver's code for the fault, if any call has returned it."""


class Entry(NamedTuple):
    """An `Entry` is one launch as the log stores it.

    Its `name` and `stack` are byte offsets into the log's text area.
    """

    number: int
    grid: int = 0
    turn: int = 0
    name: int = 0
    stack: int = 0
    node: int = 0
    """In a backward pass, this is one more than the number of the running autograd node."""
    next_node: int = 0
    """This is the sequence number that the launching thread would give its next autograd node."""
    stream: int = 0
    flags: int = 0


class Launch(NamedTuple):
    """A `Launch` is a kernel launch that may have faulted, with its Python stack."""

    symbol: str
    grid: int
    turn: int
    stack: Stack
    """This is the launch's Python stack. For a backward kernel, it has only the frames inside the
    backward pass.
    """
    forward: Stack = ()
    """The forward call of a backward kernel had this stack."""
    is_backward: bool = False

    @property
    def name(self) -> str:
        return self.symbol if self.symbol == _GRAPH else kernel_names.short(self.symbol)


class Running(NamedTuple):
    """`Running` holds the launches that the GPU may have been running when it stopped."""

    suspects: Sequence[Launch] = ()
    """These are the launches of suspect kernels that may have been running. If only one launch may
    have been, it is listed here whatever its kernel.
    """
    others: Sequence[Launch] = ()
    is_pinned_down: bool = False
    """This is True if the markers single out one launch: there is one suspect, and its stream has
    no other launch between the same markers.
    """


class LaunchLog:
    """A `LaunchLog` reads the launches and progress markers in a buffer with format 1's layout."""

    def __init__(self, memory: Any, new: bool = False) -> None:
        self._memory = memory
        if new:
            HEADER.pack_into(memory, 0, *Header())
        elif len(memory) != SIZE or self.header[:2] != (_MAGIC, FORMAT):
            raise ValueError("it is not a launch log of a format that this version reads")

    @property
    def header(self) -> Header:
        return Header._make(HEADER.unpack_from(self._memory))

    @property
    def error(self) -> str:
        """Return CUDA's words for the fault, or "" if no call has failed."""
        code = self.header.error
        return f"CUDA error: {_ERRORS.get(code, f'a kernel failed (code {code})')}" if code else ""

    def running(self, turns: range) -> Running:
        """Return the launches of the latest turns that may have begun, and may not have ended."""
        entries, by_stream = self._entries(), defaultdict(list)
        forwards, stack_at = _forward_stacks(entries), functools.cache(self._stack)
        for entry in itertools.takewhile(lambda each: each.turn in turns, reversed(entries)):
            by_stream[entry.stream].append(entry)
        reached = MARKERS.unpack_from(self._memory, HEADER.size)
        suspects: list[Launch] = []
        others: list[Launch] = []
        is_alone = False
        for stream, own in by_stream.items():
            between = list(_up_to_the_next_marker(own[::-1], reached[stream]))
            for entry in between:
                launch = self._launch(
                    entry, stack_at(entry.stack), stack_at(forwards[entry.number])
                )
                is_suspect = kernel_names.is_suspect(launch.symbol)
                (suspects if is_suspect else others).append(launch)
                is_alone |= is_suspect and len(between) == 1
        if not suspects and len(others) == 1:
            return Running(others, (), is_pinned_down=True)
        return Running(suspects, others, is_alone and len(suspects) == 1)

    def _entries(self) -> list[Entry]:
        header, stored = self.header, self._memory[ENTRIES_AT:TEXT_AT]
        entries = sorted(map(Entry._make, ENTRY.iter_unpack(stored)))
        return [each for each in entries if header.first <= each.number <= header.launches]

    def _launch(self, entry: Entry, stack: Stack, forward: Stack) -> Launch:
        name = _GRAPH if entry.flags & OF_A_GRAPH else self._text(entry.name, 1) or "a kernel"
        if not entry.node:
            return Launch(name, entry.grid, entry.turn, stack)
        inside = stacks.inside_backward(stack)
        if any(map(_applies_a_function, inside)):  # its caller says more than its `forward` does
            forward = tuple(itertools.dropwhile(lambda f: not _applies_a_function(f), forward))
        return Launch(name, entry.grid, entry.turn, inside, forward, is_backward=True)

    def _bytes(self, place: int) -> bytes:
        if not place:
            return b""
        (length,), start = _LENGTH.unpack_from(self._memory, TEXT_AT + place), TEXT_AT + place
        return bytes(self._memory[start + _LENGTH.size : start + _LENGTH.size + length])

    def _text(self, place: int, width: int) -> str:
        return self._bytes(place).decode(_ENCODINGS[width], errors="replace")

    def _frame(self, place: int) -> Frame:
        line, file_width, file, function_width, function = _LINE.unpack(self._bytes(place))
        return Frame(self._text(file, file_width), line, self._text(function, function_width))

    def _stack(self, place: int) -> Stack:
        """Decode the stack at an offset in the log's text, out to the frame that starts the step.

        The stack is empty if the text area had no room for it.
        """
        places = [each for (each,) in _LENGTH.iter_unpack(self._bytes(place))]
        frames = map(self._frame, places if all(places) else ())
        return stacks.without_guard(
            itertools.takewhile(lambda f: not stacks.is_boundary(f), frames)
        )


def _applies_a_function(frame: Frame) -> bool:
    """Return whether a frame calls one of the two passes of a custom `autograd.Function`."""
    file, function = torch_private.APPLIES_A_FUNCTION
    return frame.function == function and frame.file.endswith(file)


def _up_to_the_next_marker(entries: Sequence[Entry], reached: int) -> Iterator[Entry]:
    """Return one stream's launches from the marker that it reached to the first that it did not."""
    unfinished = (each for each in entries if 2 * each.number >= reached)
    return itertools.takewhile(
        lambda e: 2 * e.number == reached or not e.flags & MARKED, unfinished
    )


def _forward_stacks(entries: Sequence[Entry]) -> dict[int, int]:
    """Map each launch's number to the text offset of its forward call's stack, or to 0.

    Autograd makes a node just before its operator runs. So that operator's first launch is the
    first whose `next_node` is one above the node's number.
    """
    forwards, made_under, next_node = {}, dict[int, int](), None
    for entry in entries:
        forwards[entry.number] = made_under.get(entry.node, 0) if entry.node else 0
        if entry.stack and entry.next_node != next_node:
            next_node = entry.next_node
            made_under[next_node] = entry.stack
    return forwards
