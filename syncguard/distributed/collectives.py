"""This module keeps the ranks' collectives matched when their replays differ.

A rank may have to abandon a replay while the others are already in a collective with it. So each
rank posts every collective that its replays issue. One whose replay is over issues, with zeros,
whatever another has posted and it has not. A replay ends only when all ranks are done and all
counts agree, and by then no collective of the replay is pending.

A *channel* is a process group, or a group with a sender, a receiver and a tag. Within one,
operations pair up in order, so counting them is enough.
"""

from __future__ import annotations

import json
import time
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from syncguard.base import torch_private
from syncguard.base.errors import GUARD_IT, CannotReplay
from syncguard.base.process import is_replaying, own_work
from syncguard.cuda import health
from syncguard.cuda.bounds import Arguments
from syncguard.cuda.kernel_overrides import Kernel, Overrides
from syncguard.distributed import dummy_collectives
from syncguard.distributed.coordinator import Coordinator, StoreCoordinator
from syncguard.distributed.dummy_collectives import Operation

IN_FLIGHT = "a send or a receive is in flight between steps"
IN_FLIGHT_WAY_OUT = "A step is checked if each message is received in the step that sends it."
_UNKNOWN_HISTORY = (
    "the step sends or receives, and a message of an earlier step may be in flight",
    f"Set {torch_private.FLIGHT_RECORDER_VARIABLE}=20000 before the job starts, to rule that out.",
)
_LOOK_EVERY = 64
"""This is the number of collectives between a replay's tests for another rank's failure. Each test
costs a round trip to the store."""
_PENDING_S = 5.0
"""This is the time, in seconds, that a check waits for earlier steps' collectives. One that is
still pending then is assumed to be waiting for a later step."""
_HISTORIES_READ = 3
"""This is how many of a loop's first checks count NCCL's sends and receives. Later checks reuse the
result, to save reading the Flight Recorder."""


@dataclass
class RankMemory:
    """A `RankMemory` holds the facts about a loop's collectives that last from check to check."""

    waits_for_collectives: bool = True
    """This says whether replays may sync after a collective. A timeout turns it off."""
    in_flight: bool = False
    """This is true if the ranks' NCCL sends and receives differed in number when last counted."""
    histories_read: int = 0
    knows_history: bool = False
    """This is true once every rank's Flight Recorder was found to hold all of its NCCL operations.
    Until then, a replay under NCCL may not send or receive."""
    has_counted_hosts: bool = False


def wait_for_earlier(works: list[tuple[str, Any]]) -> None:
    """Wait for the collectives that an earlier step left pending, or raise CannotReplay.

    They would write into the tensors while the snapshot is taken.
    """
    deadline = time.monotonic() + _PENDING_S
    for path, work in works:
        while not work.is_completed():
            if time.monotonic() > deadline:
                raise CannotReplay(f"{IN_FLIGHT} ({path})", IN_FLIGHT_WAY_OUT)
            time.sleep(0.001)


def are_in_flight(coordinator: Coordinator, memory: RankMemory) -> bool:
    """Return whether some rank has sent a message that has not been received. All ranks must ask.

    NCCL completes a small send before it is received, and a replay would take that message.
    """
    has_nccl_peers = coordinator.size > 1 and torch_private.uses_nccl()
    if has_nccl_peers and memory.histories_read < _HISTORIES_READ:
        memory.histories_read += 1
        names = torch_private.nccl_history()
        surplus = sum((":send" in name) - (":recv" in name) for name in names or ())
        everyone = coordinator.share(None if names is None else surplus)
        if None not in everyone:
            memory.in_flight, memory.knows_history = sum(everyone) != 0, True
    return memory.in_flight


class Collectives:
    """A `Collectives` matches the collectives of one check's replays across ranks.

    This base class serves a single process, where there is nothing to match.
    """

    latest_is_pairwise = False
    """This is true if the latest operation was a send or a receive."""

    def finish(self, outcome: Any) -> list[Any]:
        """End a replay on all ranks, even if it failed on this one, and return their outcomes."""
        return [outcome]

    def close(self) -> None:
        """Undo the patches, at the end of the check."""


class RankCollectives(Collectives):
    """A `RankCollectives` posts this rank's collectives, and issues missing ones on zeros."""

    def __init__(self, coordinator: StoreCoordinator, memory: RankMemory) -> None:
        self._may_send = memory.knows_history or not torch_private.uses_nccl()
        self._coordinator, self._store = coordinator, coordinator.store
        self._status_keys = coordinator.keys_for("status")
        self._log_keys = coordinator.keys_for("log")
        self._groups = torch_private.process_groups()
        self._counts: Counter[str] = Counter()
        self._works: list[tuple[Any, bool]] = []
        self._replay = 0
        self._outcome: list[Any] = []
        """This list holds the outcome of this rank's replay once that is over."""
        # Not empty: a FileStore drops an append that equals all that the key holds.
        self._store.set(self._log_keys[coordinator.rank], "\n")
        self._post_status()
        devices = ("CPU", "CUDA") if torch.cuda.is_initialized() else ("CPU",)
        self._overrides = [
            Overrides(self._issue, dummy_collectives.operators(backend), backend)
            for backend in (*devices, *(f"Sparse{device}" for device in devices))
        ]

    def close(self) -> None:
        for overrides in self._overrides:
            overrides.close()

    def _issue(self, operator: str, args: Arguments, kernel: Kernel) -> Any:
        """Run a c10d operator, and tell the other ranks first if a replay has called it."""
        if not is_replaying():
            return kernel(*args)
        self._announce(operator, args)
        result = kernel(*args)
        self._note_work(result, args)
        return result

    @own_work
    def _announce(self, operator: str, args: Arguments) -> None:
        """Post a collective that is about to be issued, or refuse one that cannot be matched."""
        if operator == dummy_collectives.FROM_ANYONE:
            raise CannotReplay("the step receives from any rank", f"Name the source. {GUARD_IT}")
        entry = dummy_collectives.describe(operator, args)
        self.latest_is_pairwise = entry["pair"] is not None
        if self.latest_is_pairwise and not self._may_send:
            raise CannotReplay(*_UNKNOWN_HISTORY)
        # The others' zeros could keep a loop going for ever. A grouped launch must not be cut.
        may_stop = not entry["coalesced"] and self._counts.total() % _LOOK_EVERY == _LOOK_EVERY - 1
        if may_stop and any(self._has_failed(status) for status in self._statuses()):
            raise CannotReplay("")
        self._post(entry)

    def _post(self, entry: Operation) -> None:
        self._counts[entry["channel"]] += 1
        self._store.append(self._log_keys[self._coordinator.rank], json.dumps(entry) + "\n")
        self._post_status()

    @own_work
    def _note_work(self, result: Any, args: Arguments) -> None:
        self._keep(dummy_collectives.gloo_work(result, args))

    def _keep(self, work: Any) -> None:
        """Store a gloo `Work` to wait for later. An NCCL one needs no wait once the GPU is idle."""
        if work is not None:
            self._works.append((work, self.latest_is_pairwise))

    def _post_status(self) -> None:
        status = {"replay": self._replay, "counts": self._counts, "outcome": self._outcome}
        self._store.set(self._status_keys[self._coordinator.rank], json.dumps(status))

    def _statuses(self) -> list[dict[str, Any]]:
        return [json.loads(text) for text in self._store.multi_get(self._status_keys)]

    def _is_over(self, status: dict[str, Any]) -> bool:
        return bool(status["outcome"]) and status["replay"] == self._replay

    def _has_failed(self, status: dict[str, Any]) -> bool:
        return self._is_over(status) and status["outcome"][0] is not None

    def finish(self, outcome: Any) -> list[Any]:
        self._outcome = [outcome]
        self._post_status()
        outcomes: list[Any] = []

        def is_matched() -> bool:
            statuses = self._statuses()
            if self._catch_up(statuses) or not all(map(self._is_over, statuses)):
                return False
            outcomes[:] = [status["outcome"][0] for status in statuses]
            return True

        self._coordinator.wait_for_all(is_matched)
        works, self._works = self._works, []
        for work, is_pairwise in works:
            if not (is_pairwise and work.is_completed()):  # gloo would wait for a second message
                work.wait(timedelta(seconds=health.PATIENCE_S))
        self._replay, self._outcome = self._replay + 1, []  # posted with the next collective
        return outcomes

    def _catch_up(self, statuses: list[dict[str, Any]]) -> bool:
        """Issue, on zeros, the collectives that only other ranks have issued so far.

        Return whether this rank was behind any other.
        """
        ahead = [
            rank
            for rank, status in enumerate(statuses)
            if any(self._lacks(channel, count) for channel, count in status["counts"].items())
        ]
        if not ahead:
            return False
        logs = [
            _numbered(text.decode().splitlines()[1:])
            for text in self._store.multi_get(self._log_keys)
        ]
        for rank in ahead:
            for (channel, number), entry in logs[rank].items():
                if not self._lacks(channel, number):
                    continue
                group = self._groups[entry["group"]]
                members = dist.get_process_group_ranks(group)
                theirs = [logs[member].get((channel, number)) for member in members]
                is_known = (
                    issued or self._is_over(statuses[member])
                    for issued, member in zip(theirs, members, strict=True)
                )
                if dummy_collectives.needs_all_sizes(entry) and not all(is_known):
                    break
                self._issue_dummy(dummy_collectives.counterpart(entry, theirs, group), group)
        return True

    def _lacks(self, channel: str, count: int) -> bool:
        """Return whether this rank takes part in a channel, and has issued fewer than `count`."""
        name, _, pair = channel.partition("|")
        if name not in self._groups or count <= self._counts[channel]:
            return False
        return not pair or self._groups[name].rank() in json.loads(pair)[:2]

    def _issue_dummy(self, entry: Operation, group: Any) -> None:
        self._post(entry)
        self.latest_is_pairwise = entry["pair"] is not None
        self._keep(dummy_collectives.issue(entry, group))


def _numbered(lines: list[str]) -> dict[tuple[str, int], Operation]:
    """Return a rank's posted collectives in order, by channel and by their number in it from 1."""
    counts: Counter[str] = Counter()
    numbered = {}
    for entry in map(json.loads, lines):
        channel = entry["channel"]
        counts[channel] += 1
        numbered[channel, counts[channel]] = entry
    return numbered


def for_check(coordinator: Coordinator, memory: RankMemory) -> Collectives:
    """Return the object that matches up the ranks' collectives during one check's replays."""
    return (
        RankCollectives(coordinator, memory)
        if isinstance(coordinator, StoreCoordinator)
        else Collectives()
    )
