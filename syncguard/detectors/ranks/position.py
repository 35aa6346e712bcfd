"""Where one rank is, and the latest collectives that it has issued. Stored as JSON, format 1."""

from __future__ import annotations

import bisect
import json
import linecache
import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from syncguard.base import stacks, torch_private
from syncguard.base.stacks import Stack
from syncguard.findings import Frame
from syncguard.replay import replayer

FORMAT = 1
RUNNING, WAITING, FAILED, CUT_OFF = "running", "waiting", "failed", "cut off"
"""`CUT_OFF`: it failed in a collective."""
_USERS_LINES = 3
_VARIANTS = re.compile(r"^_|_(base|into_tensor|tensor|coalesced|oop)")
_OF_ONE_SIZE = ("allreduce", "reduce", "broadcast")


class Progress(NamedTuple):
    loop: str = ""
    run: int = 0
    """How often that loop has started."""
    batches: int = 0
    """How many it has begun."""
    is_in_step: bool = False
    step: int = 0
    batch_index: int = 0
    kind: str = "train"
    is_in_loop: bool = False
    """In a step, or in a batch's turn under a framework. A plain loop's end is not seen."""


class Call(NamedTuple):
    """One collective, less its place in the order."""

    operator: str
    size: str
    """Where that must be the same on every rank."""
    label: str
    stack: int
    meaning: str
    """Its user's lines as text. Empty for the guard's own, and for one that stands in for a rank
    that has joined."""


@dataclass
class Group:
    first: int = 0
    """The number of its first entry."""
    calls: list[int] = field(default_factory=list)
    """By index in the position's tables, as is `progress`. -1 for one that is not known."""
    progress: list[int] = field(default_factory=list)
    waits_in: int | None = None
    """The number of the first that has not finished."""
    is_blocked: bool = False
    """The loop's thread is still inside that one."""

    @property
    def last(self) -> int:
        return self.first + len(self.calls) - 1


@dataclass
class Position:
    rank: int
    size: int
    since: float
    """Any older position is another job's."""
    time: float
    state: str = RUNNING
    now: Progress = field(default_factory=Progress)
    ended: dict[str, list[int]] = field(default_factory=dict)
    """By loop: its latest run that is over, and its batches by then."""
    stack: int = 0
    stacks: list[list[Any]] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    progress: list[Progress] = field(default_factory=list)
    groups: dict[str, Group] = field(default_factory=dict)
    has_recorder: bool = True
    uses_join: bool = False

    def frames(self, stack: int) -> Stack:
        return stacks.from_rows(self.stacks[stack])

    def to_json(self) -> str:
        groups = {name: vars(group) for name, group in self.groups.items()}
        return json.dumps({"format": FORMAT, **vars(self), "groups": groups}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> Position:
        fields = json.loads(text)
        if (found := fields.pop("format")) != FORMAT:
            raise ValueError(f"it has format {found}, and this version reads {FORMAT}")
        position = cls(**fields)
        position.now = Progress(*fields["now"])
        position.calls = [Call(*each) for each in fields["calls"]]
        position.progress = [Progress(*each) for each in fields["progress"]]
        position.groups = {name: Group(**each) for name, each in fields["groups"].items()}
        return position


class Filler:
    """Fills a position's tables, each item once."""

    def __init__(self, position: Position, stack: Stack) -> None:
        self._position, self._current = position, stack
        self._indices: dict[tuple[int, Hashable], int] = {}
        self._stacks: dict[Hashable, tuple[int, str]] = {}
        position.stack = self._stack(stacks.to_rows(stack))[0]

    def _index(self, table: list[Any], item: Hashable) -> int:
        if (index := self._indices.setdefault((id(table), item), len(table))) == len(table):
            table.append(item)
        return index

    def _stack(self, frames: Sequence[tuple[str, int, str]]) -> tuple[int, str]:
        if (key := tuple(frames)) not in self._stacks:
            stack = stacks.from_rows(frames)
            kept = stacks.without_guard(stack)
            files = [frame.file.replace("\\", "/") for frame in stack]
            joins = any(file.endswith(torch_private.JOIN_FILE) for file in files)
            self._position.uses_join |= joins
            users = _users(kept)[:_USERS_LINES]
            texts = (_code_at(frame.file, frame.line) for frame in users)
            is_own = any(frame.file == replayer.__file__ for frame in stack)
            meaning = "" if joins or is_own else " < ".join(texts) or "no line of the user's"
            self._stacks[key] = self._index(self._position.stacks, stacks.to_rows(kept)), meaning
        return self._stacks[key]

    def add(
        self,
        records: Iterable[torch_private.FlightRecord],
        groups: Mapping[str, str],
        marks: Sequence[tuple[int, Progress]],
        labels: Sequence[tuple[int, int, str]],
    ) -> None:
        """`groups` gives the name that all of a group's ranks use. The last two are by time."""
        position, times = self._position, [each[0] for each in marks]
        starts = [each[0] for each in labels]
        position.groups |= {name: Group() for name in groups.values()}
        for record in records:
            if record.group not in groups:
                continue
            group = position.groups[groups[record.group]]
            if group.calls and record.number <= group.last:  # one of a coalesced launch
                continue
            group.first = group.first if group.calls else record.number
            missing = [-1] * (record.number - group.last - 1)
            place = bisect.bisect(starts, record.time) - 1
            label = labels[place][2] if place >= 0 and record.time <= labels[place][1] else ""
            size = ""
            if (operator := same_operator(record.operator)) in _OF_ONE_SIZE and record.sizes:
                size = f"{sum(map(math.prod, record.sizes))} x {record.dtype}"
                size = size if operator != "broadcast" else size.partition(" ")[0]
            call = Call(record.operator, size, label, *self._stack(record.frames))
            mark = marks[max(0, bisect.bisect(times, record.time) - 1)][1]
            group.calls += [*missing, self._index(position.calls, call)]
            group.progress += [*missing, self._index(position.progress, mark)]
            if not record.is_done and group.waits_in is None:
                group.waits_in = record.number
                group.is_blocked = _users(position.frames(call.stack)) == _users(self._current)


def _code_at(file: str, line: int) -> str:
    return linecache.getline(file, line).partition(" #")[0].strip() or str(line)


def _users(stack: Stack) -> list[Frame]:
    return [each for each in stack if stacks.is_users(each.file)]


def same_operator(name: str) -> str:
    """One name for the forms of an operator that can meet."""
    return _VARIANTS.sub("", name).replace("_", "")
