"""Describes what a replay is to do to the step's launches, and what it saw of them."""

from __future__ import annotations

import bisect
import functools
import itertools
import sys
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from syncguard.base.stacks import Stack, inside_backward, is_users, library_line
from syncguard.cuda.events import Work as Work

NEVER = sys.maxsize
QUEUE_DEPTH = 2048
"""A delayed stream accepts fewer launches than this before the host has to wait.

It is twice CUDA's limit.
"""


@dataclass(frozen=True)
class Plan:
    """A `Plan` lets launches run freely inside a window, and in the program's order outside it.

    Launch `i` has two positions: `2 * i` just before it and `2 * i + 1` just after it.
    """

    delays: Mapping[int, float] = field(default_factory=dict)
    """For a launch's index, this has the seconds for which to delay its stream just before it."""
    start: int = 0
    """This is the first launch that the host does not wait for."""
    end: int = NEVER
    """This is the position of the sync that closes the window."""
    line: int | None = None
    """If this is set, the window closes this many lines after the last launch before `end`."""
    idle_s: float = 0.0
    """The stream of the launch before `start` is delayed this long, once that launch is done."""
    describe: bool = False
    """This says whether the trace gets a stack for each launch and each wait."""
    step_s: float = 0.0
    """The undisturbed step takes this many seconds, or 0 if unknown. No launch should take
    longer."""

    @property
    def longest_wait_s(self) -> float:
        """Return how long the GPU may stay busy, unless it waits for something yet to come."""
        return 1.25 * self.step_s + sum(self.delays.values()) + self.idle_s


NORMAL = Plan()
SYNCHRONIZED = Plan(end=0)


@dataclass(slots=True)
class Launch:
    """A `Launch` is one kernel, CUDA graph or copy in a trace."""

    stream: int
    """This numbers the stream by first use, since `torch.cuda.Stream()` rotates through a pool."""
    work: Work
    fresh: bool
    """The host or another stream may have caught up with this stream since its last launch."""
    operation: str = ""
    source: int = 0
    """This is the host address that an upload reads."""
    time: float = 0.0
    """The host reached the launch at this time."""
    stack: Stack = ()
    place: Hashable = None
    """This identifies the launch in later steps, where its index may differ."""
    node: tuple[str, int] | None = None
    """In the backward pass, this is the name and the number of the running autograd node."""
    next_node: int = 0
    """This is the number that autograd was about to give its next node."""
    module: int = 0
    """This is the id of the module that was running."""


@dataclass(slots=True)
class Wait:
    """A `Wait` is one time that the host waited for the GPU."""

    position: int
    """This many launches came before the wait."""
    seconds: float
    copy: Work | None = None
    operation: str = ""
    stack: Stack = ()
    node: tuple[str, int] | None = None
    is_truth_value: bool = False
    """The number that was waited for is a bool, as a branch needs."""
    is_unpinned: bool = False
    """The upload that was waited for is known to read pageable memory."""
    cost: float | None = None
    """Removing the wait would save about so many seconds. Only a recording can tell."""


@dataclass
class Trace:
    """A `Trace` holds what one replay asked of the GPU, in the order of the program."""

    launches: list[Launch] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    records: list[int] = field(default_factory=list)
    """For each event that Python code recorded, this has how many launches came before it."""
    lines: list[Stack] = field(default_factory=list)
    """These lines of the user's ran between the last launch and the window's end."""
    handles: list[int | None] = field(default_factory=list)
    """This has each stream's CUDA handle, or None for the streams hidden inside an operator."""
    general_streams: set[int] = field(default_factory=set)
    """These streams got other work than that of cuBLAS and cuDNN."""
    pinned_blocks: Counter[int] = field(default_factory=Counter)
    """This counts the downloads to a pinned block of each size."""
    raised: bool = False
    left_running: bool = False
    """A kernel seemed to wait for a later launch, so the replay went on without it."""
    host_seconds: float = 0.0
    seconds: float = 0.0

    def origin(self, event: Launch | Wait) -> tuple[Stack, str]:
        """Return the stack and the operation that a finding should show for a launch or a wait.

        Autograd's own work gets its forward line and its node. A library's hook is taken as called
        from that line.
        """
        hook = inside_backward(event.stack)
        if event.node is None or any(is_users(frame.file) for frame in hook):
            return event.stack, event.operation
        forward = self.forward_of(event)
        stack = (forward.stack if forward else ()) + event.stack[len(hook) :]
        if library_line(hook):
            return hook + stack, event.operation or event.node[0]
        return stack, event.node[0]

    def forward_of(self, event: Launch | Wait) -> Launch | None:
        """Return the forward launch of the autograd node that a launch or a wait belongs to.

        A node gets its number just before its forward launches, which come before its own. Where a
        custom backward pass recomputes a layer, they lie in the backward pass too.
        """
        if (node := event.node) is None:
            return None
        index = bisect.bisect_right(self._nodes_made, node[1])
        end = event.position if isinstance(event, Wait) else self._indices.get(id(event), NEVER)
        return self.launches[index] if index < min(end, len(self.launches)) else None

    @functools.cached_property
    def _nodes_made(self) -> list[int]:
        """For each launch, this is the highest `next_node` so far. The trace must be complete."""
        return list(itertools.accumulate((launch.next_node for launch in self.launches), max))

    @functools.cached_property
    def _indices(self) -> dict[int, int]:
        return {id(launch): index for index, launch in enumerate(self.launches)}


@dataclass(frozen=True)
class Workaround:
    """A `Workaround` stands in for the fix of a known race, so that replays can look past it."""

    place: Hashable
    awaited: int | None = None
    """Launches at `place` wait for this stream. If it is None, a sync follows each of them."""
