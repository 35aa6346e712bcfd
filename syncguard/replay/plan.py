"""Defines a replay's plan of delays and syncs, and the trace of its launches and waits."""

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
"""This is an upper bound on the launches that a delayed stream queues before the host blocks.

It is twice CUDA's limit.
"""


@dataclass(frozen=True)
class Plan:
    """A `Plan` gives a replay's delays, and the window of launches outside which it syncs.

    Launch `i` has two positions: `2 * i` just before it and `2 * i + 1` just after it.
    """

    delays: Mapping[int, float] = field(default_factory=dict)
    """This maps a launch's index to the seconds for which its stream is delayed just before it."""
    start: int = 0
    """This is the index of the window's first launch, the first that the host does not wait for."""
    end: int = NEVER
    """This is the position of the sync that closes the window."""
    line: int | None = None
    """If set, this is how many of the user's lines run between the last launch before `end` and the
    sync that closes the window."""
    idle_s: float = 0.0
    """This is a delay, in seconds, for the stream of the launch before `start`. It begins once that
    launch is done."""
    describe: bool = False
    """This says whether the trace gets a stack for each launch and each wait."""
    step_s: float = 0.0
    """The undisturbed step takes this many seconds, or 0 if unknown. No launch should take
    longer."""

    @property
    def longest_wait_s(self) -> float:
        """Return the most seconds that the GPU may stay busy, unless it awaits a later launch."""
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
    """This says whether the host or another stream may have caught up with this launch's stream
    since that stream's previous launch."""
    operation: str = ""
    source: int = 0
    """This is the host address that an upload reads."""
    time: float = 0.0
    """This is the `time.perf_counter()` reading, in seconds, when the host made the launch."""
    stack: Stack = ()
    place: Hashable = None
    """This is the launch's source line or autograd node name. It identifies the launch in later
    steps, where its index may differ."""
    node: tuple[str, int] | None = None
    """In the backward pass, this is the name and the number of the running autograd node."""
    next_node: int = 0
    """This is the number that autograd was about to give its next node."""
    module: int = 0
    """This is the id of the `nn.Module` that was running."""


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
    """This says whether the host waited to read a bool from a tensor, as an `if` does."""
    is_unpinned: bool = False
    """This says whether the host waited for an upload that is known to read pageable memory."""
    cost: float | None = None
    """This estimates the seconds that removing the wait would save. Only a recording can supply
    it."""


@dataclass
class Trace:
    """A `Trace` holds one replay's launches and waits, in program order."""

    launches: list[Launch] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    records: list[int] = field(default_factory=list)
    """For each event that Python code recorded, this has how many launches came before it."""
    lines: list[Stack] = field(default_factory=list)
    """These are the stacks of the user's lines that ran between the window's last launch and its
    end."""
    handles: list[int | None] = field(default_factory=list)
    """This has each stream's CUDA handle, or None for the streams hidden inside an operator."""
    general_streams: set[int] = field(default_factory=set)
    """These are the numbers of the streams that ran work from outside cuBLAS and cuDNN."""
    pinned_blocks: Counter[int] = field(default_factory=Counter)
    """This maps a pinned block's size in bytes to the number of downloads to blocks of that
    size."""
    raised: bool = False
    left_running: bool = False
    """This says whether the replay stopped waiting for a kernel that seemed to await a later
    launch."""
    host_seconds: float = 0.0
    seconds: float = 0.0

    def origin(self, event: Launch | Wait) -> tuple[Stack, str]:
        """Return the stack and the operation that a finding should show for a launch or a wait.

        For autograd's own work, these are the forward operation's stack and the node's name. A
        library's hook is taken as called from that line.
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
    """This is the number of the stream that launches at `place` wait for. If it is None, a sync
    follows each of those launches instead."""
