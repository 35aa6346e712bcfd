"""Defines `Position`: a rank's progress in its loops, its stack and its latest collectives.

It is stored as JSON, in format 1. The names of the fields are the keys, and the named tuples are
stored as lists, so neither can change without a new format.
"""

from __future__ import annotations

import bisect
import json
import linecache
import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from syncguard.base import stacks, torch_private
from syncguard.base.stacks import Stack
from syncguard.findings import Frame
from syncguard.replay import replayer

FORMAT = 1
RUNNING, WAITING, FAILED, CUT_OFF = "running", "waiting", "failed", "cut off"
"""These are the states of a rank. One that is cut off has failed inside a collective."""
UNKNOWN = -1
"""This index stands for a collective that is missing from the Flight Recorder."""
# One line would make all callers of a helper such as `def reduce(x)` look alike. Many lines would
# tell apart ranks that only came to the same code from different places.
_USERS_LINES = 3
_VARIANTS = re.compile(r"^_|_(base|into_tensor|tensor|coalesced|oop)")
_OF_ONE_SIZE = ("allreduce", "reduce", "broadcast")


class Progress(NamedTuple):
    """A `Progress` says how far a rank has come in one loop."""

    loop: str = ""
    run: int = 0
    """This counts how often the loop has started."""
    batches: int = 0
    """This counts the batches that the loop has begun, over all of its runs."""
    is_in_step: bool = False
    step: int = 0
    batch_index: int = 0
    kind: str = "train"
    is_in_loop: bool = False
    """The rank is in a step, or in a framework's hooks around one. Between the steps of a plain
    loop this is False, since nothing tells when such a loop ends."""

    @property
    def batch(self) -> tuple[str, int, int]:
        """Return a key that is equal within one batch, and greater for a loop's later batches."""
        return self.loop, self.run, self.batches


class Collective(NamedTuple):
    """A `Collective` describes one call of a collective operator, less its sequence number."""

    operator: str
    size: str
    """This gives the count of elements, with their dtype except in a broadcast. It is empty unless
    the operator needs the same size on every rank.
    """
    label: str
    """This is the name of the value that a framework reduces, such as a logged key, or is empty."""
    stack: int
    """This is the index in `Position.stacks` of the stack that issued the collective."""
    code: str
    """This is the text of the user's lines that issued the collective. It is empty for those that
    are never compared: a replay's, and those that stand in for a rank under DDP's `join`."""


@dataclass
class GroupHistory:
    """A `GroupHistory` lists a rank's latest collectives in one process group, in order."""

    first: int = 0
    """The first collective in `calls` has this sequence number."""
    calls: list[int] = field(default_factory=list)
    """Each collective is given by its index in `Position.calls`, or is `UNKNOWN`."""
    progress: list[int] = field(default_factory=list)
    """The rank's progress at each collective is given by its index in `Position.progress`."""
    waits_in: int | None = None
    """This is the sequence number of the first unfinished collective, or None if all are done."""
    is_blocked: bool = False
    """The loop's thread is still inside the call that issued the collective `waits_in`."""

    @property
    def last(self) -> int:
        """Return the sequence number of the latest collective."""
        return self.first + len(self.calls) - 1


@dataclass
class Position:
    """A `Position` holds a rank's progress, stack and latest collectives, for comparing ranks.

    Most collectives repeat in every step, so each stack, collective and progress is stored once in
    a table, and is referred to by its index.
    """

    rank: int
    size: int
    since: float
    """This is a Unix time, in seconds. A position made before it belongs to an earlier job."""
    time: float
    state: str = RUNNING
    now: Progress = field(default_factory=Progress)
    ended: dict[str, list[int]] = field(default_factory=dict)
    """This maps each loop's name to the number of its latest finished run, and to its count of
    batches by then.
    """
    stack: int = 0
    """The stack of the loop's thread has this index in `stacks`."""
    stacks: list[Any] = field(default_factory=list)
    calls: list[Collective] = field(default_factory=list)
    progress: list[Progress] = field(default_factory=list)
    groups: dict[str, GroupHistory] = field(default_factory=dict)
    has_recorder: bool = True
    """The rank's Flight Recorder is on."""
    uses_join: bool = False
    """The rank runs under DDP's `join`, which lets ranks have different numbers of batches."""

    def frames(self, stack: int) -> Stack:
        """Return the stack that has this index."""
        return stacks.from_rows(self.stacks[stack])

    def to_json(self) -> str:
        groups = {name: vars(group) for name, group in self.groups.items()}
        return json.dumps({"format": FORMAT, **vars(self), "groups": groups}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> Position:
        """Return the position that `to_json` stored, or raise ValueError."""
        try:
            fields = msgspec.convert(json.loads(text), dict[str, Any])
            if (found := fields.get("format")) != FORMAT:
                raise ValueError(f"it has format {found}, and this version reads {FORMAT}")
            return msgspec.convert(fields, cls)
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from None


class PositionBuilder:
    """A `PositionBuilder` fills a position's tables from the Flight Recorder, each item once."""

    def __init__(self, position: Position, stack: Stack) -> None:
        """Start a position's tables with the stack that the loop's thread has at this moment."""
        self._position, self._current = position, stack
        self._indices: dict[tuple[int, Hashable], int] = {}
        self._stacks: dict[Hashable, tuple[int, str]] = {}
        position.stack = self._add_stack(stacks.to_rows(stack))[0]

    def add(
        self,
        records: Iterable[torch_private.FlightRecord],
        groups: Mapping[str, str],
        marks: Sequence[tuple[int, Progress]],
        labels: Sequence[tuple[int, int, str]],
    ) -> None:
        """Add collectives to the position.

        Args:
            records: The entries of the Flight Recorder, oldest first.
            groups: For each record's group, the name that all of its ranks use.
            marks: Each change of the rank's progress with its time, oldest first.
            labels: The start, the end and the label of each labelled call, oldest first.
        """
        position = self._position
        mark_times = [time for time, _ in marks]
        label_starts = [start for start, _, _ in labels]
        position.groups |= {name: GroupHistory() for name in groups.values()}
        for record in records:
            if record.group not in groups:
                continue
            group = position.groups[groups[record.group]]
            if not group.calls:
                group.first = record.number
            elif record.number <= group.last:  # the parts of a coalesced launch share a number
                continue
            missing = [UNKNOWN] * (record.number - group.last - 1)
            latest = bisect.bisect(label_starts, record.time) - 1
            label = labels[latest][2] if latest >= 0 and record.time <= labels[latest][1] else ""
            stack, code = self._add_stack(record.frames)
            call = Collective(record.operator, _required_size(record), label, stack, code)
            _, progress = marks[max(0, bisect.bisect(mark_times, record.time) - 1)]
            group.calls += [*missing, self._index(position.calls, call)]
            group.progress += [*missing, self._index(position.progress, progress)]
            if not record.is_done and group.waits_in is None:
                group.waits_in = record.number
                issued_at = _users_frames(position.frames(stack))
                group.is_blocked = issued_at == _users_frames(self._current)

    def _index(self, table: list[Any], item: Hashable) -> int:
        """Return an item's index in a table, and append the item if it is new."""
        index = self._indices.setdefault((id(table), item), len(table))
        if index == len(table):
            table.append(item)
        return index

    def _add_stack(self, frames: Sequence[tuple[str, int, str]]) -> tuple[int, str]:
        """Return a stack's index in the position, and its text for `Collective.code`."""
        if (key := tuple(frames)) not in self._stacks:
            stack = stacks.from_rows(frames)
            kept = stacks.without_guard(stack)
            files = [frame.file.replace("\\", "/") for frame in stack]
            joins = any(file.endswith(torch_private.JOIN_FILE) for file in files)
            self._position.uses_join |= joins
            users = _users_frames(_within_the_script(kept))[:_USERS_LINES]
            texts = (_code_at(frame.file, frame.line) for frame in users)
            is_replay = any(frame.file == replayer.__file__ for frame in stack)
            code = "" if joins or is_replay else " < ".join(texts) or "no line of the user's"
            self._stacks[key] = self._index(self._position.stacks, stacks.to_rows(kept)), code
        return self._stacks[key]


def _required_size(record: torch_private.FlightRecord) -> str:
    """Return a collective's size as text if all ranks must match it, or "" if theirs may differ."""
    operator = operator_family(record.operator)
    if operator not in _OF_ONE_SIZE or not record.sizes:
        return ""
    elements = sum(map(math.prod, record.sizes))
    return str(elements) if operator == "broadcast" else f"{elements} x {record.dtype}"


def _code_at(file: str, line: int) -> str:
    return linecache.getline(file, line).partition(" #")[0].strip() or str(line)


def _within_the_script(stack: Stack) -> Stack:
    """Return a stack without the frames that called its script's top level.

    A wrapper script may have started one rank only.
    """
    tops = (depth for depth, frame in enumerate(stack) if frame.function == "<module>")
    return stack[: next(tops, len(stack)) + 1]


def _users_frames(stack: Stack) -> list[Frame]:
    return [frame for frame in stack if stacks.is_users(frame.file)]


def operator_family(name: str) -> str:
    """Return one name for all forms of an operator that can pair up, such as the coalesced one."""
    return _VARIANTS.sub("", name).replace("_", "")
