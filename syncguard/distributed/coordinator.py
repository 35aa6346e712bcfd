"""This module lets ranks agree with one another, through the process group's store.

The store is used, not a collective, so that a rank which never arrives costs a wait and no more,
and so that the guard cannot disturb the order of the user's collectives.

A store can outlive the job, as torchrun's does across restarts. So all keys lie under a random name
that rank 0 draws, and each other rank asks for that under a random name of its own.
"""

from __future__ import annotations

import json
import math
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from syncguard.base import torch_private
from syncguard.base.errors import CannotReplay, GuardDisabled
from syncguard.base.process import has_ranks, process
from syncguard.distributed.timeouts import timeouts
from syncguard.state import host_memory

_SHARE_TIMEOUT_S = 1800.0
"""This is the time, in seconds, that ranks wait for one another after a rendezvous. It equals
gloo's default timeout for a collective."""
_GO, _MISSED = b"go", b"missed"

Place = tuple[float, float]
"""A `Place` is a point in a loop: the number of its restarts, and of steps since the latest one."""
LOOP_END: Place = (math.inf, math.inf)


class Coordinator:
    """A `Coordinator` lets ranks agree on a check. This base class serves a single process."""

    rank, size = 0, 1
    long_waits = 0
    """This counts the failed rendezvous since the last successful one, leaving out those at which
    another rank was outside the loop or already past the place."""

    def announce(self, place: Place | None) -> None:
        """Post the earliest place at which this rank can join a rendezvous.

        A place of None says that this rank has left the loop.
        """

    def rendezvous(self, place: Place) -> bool:
        """Wait for all ranks to arrive at a place in the loop, and return whether they did.

        All ranks get the same answer.
        """
        return True

    def share(self, value: Any) -> list[Any]:
        """Return each rank's value. All ranks must call this, and only after a rendezvous."""
        return [value]

    def skip(self, refusal: CannotReplay) -> None:
        """Make the other ranks' next `share` raise CannotReplay, in place of sharing a value.

        This does nothing on a rank whose own `share` has just raised.
        """

    def is_first_with(self, news: str) -> bool:
        """Return whether this rank is the first to call this method with the text `news`.

        No rendezvous is needed.
        """
        return True

    def disable(self, reason: str) -> None:
        """Make the others' next `rendezvous` or `share` raise GuardDisabled."""

    @property
    def is_current(self) -> bool:
        """Return whether the default process group is the same as at this coordinator's start."""
        return not has_ranks()


class StoreCoordinator(Coordinator):
    """A `StoreCoordinator` lets several ranks agree, through the default process group's store."""

    def __init__(self, name: str) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._group = dist.group.WORLD
        self._lobby = dist.PrefixStore(f"syncguard/{name}", torch_private.default_store())
        self._token = uuid.uuid4().hex
        self._lobby.set(f"asks/{self.rank}", self._token)
        self._unanswered = self.rank == 0
        self._keys = dist.PrefixStore(self._token, self._lobby) if self.rank == 0 else None
        self._rendezvous, self._exchange_count, self._skipped = "", 0, False
        self._stale_keys: list[str] = []
        self._has_waited_for_latecomers = False

    @property
    def is_current(self) -> bool:
        return has_ranks() and dist.group.WORLD is self._group

    @property
    def store(self) -> Any:
        """Return this job's part of the store, which is known once there has been a rendezvous."""
        assert self._keys is not None
        return self._keys

    def _join(self) -> bool:
        """Read this job's key prefix if rank 0 has sent it, and return whether it is now known."""
        answer = f"answer/{self._token}"
        if self._keys is None and self._lobby.check([answer]):
            self._keys = dist.PrefixStore(self._lobby.get(answer).decode(), self._lobby)
        return self._keys is not None

    def _answer(self, answered: set[bytes]) -> None:
        """On rank 0, send this job's key prefix to each rank that has asked for it.

        A request left in the store by an earlier job gets an answer that nobody reads.
        """
        questions = [f"asks/{rank}" for rank in range(self.size)]
        if self._unanswered and self._lobby.check(questions):
            for token in set(self._lobby.multi_get(questions)) - answered:
                self._lobby.set(f"answer/{token.decode()}", self._token)
                answered.add(token)

    def announce(self, place: Place | None) -> None:
        with suppress(RuntimeError):  # the store's host may have exited
            self._lobby.set(f"at/{self.rank}", json.dumps(place))

    def _can_come_to(self, place: Place) -> bool:
        """Return whether the other ranks are in the loop, and not yet past a place.

        Rank 0 looks at all ranks, and the others at rank 0. An earlier job's stale places can only
        make a rank wait longer, or skip a check together with all the others.
        """
        keys = [f"at/{rank}" for rank in range(self.size if self.rank == 0 else 1)]
        places = map(json.loads, self._lobby.multi_get(keys)) if self._lobby.check(keys) else [None]
        return all(theirs is not None and tuple(theirs) <= place for theirs in places)

    def rendezvous(self, place: Place) -> bool:
        self.announce(place)
        patience = 0.0 if self._has_waited_for_latecomers else timeouts.latecomers
        started = time.monotonic()

        def is_hopeless() -> bool:
            """Return whether some rank cannot arrive at this rendezvous.

            Such a rank is blocked waiting for this rank, is outside the loop, or is past the place.
            """
            is_late = time.monotonic() - started >= patience
            return process.holds_up_a_rank() or (is_late and not self._can_come_to(place))

        name = f"{self._rendezvous} end" if place == LOOP_END else str(place)
        if self._meet(name, is_hopeless):
            self._has_waited_for_latecomers, self.long_waits = False, 0
            return True
        self._has_waited_for_latecomers = True
        self.long_waits += self._can_come_to(place)
        self.announce((place[0], place[1] + 1))
        return False

    def _meet(self, name: str, is_hopeless: Callable[[], bool]) -> bool:
        """Wait for all ranks at the rendezvous called `name`, and return whether they arrived.

        The last to arrive and the first to give up race to set one key, so all read one verdict.
        """
        _poll(lambda: self._join() or is_hopeless(), timeouts.rendezvous)
        if not self._join():
            return False
        store, verdict = self.store, f"{name}/verdict"
        if store.add(f"{name}/arrived", 1) == self.size:
            store.compare_set(verdict, "", _GO.decode())
        answered: set[bytes] = set()

        def has_verdict() -> bool:
            self._answer(answered)
            return bool(store.check([verdict])) or is_hopeless()

        self.wait(has_verdict, timeouts.rendezvous)
        if store.compare_set(verdict, "", _MISSED.decode()) != _GO:
            return False
        self._rendezvous, self._exchange_count = name, 0
        self._skipped = self._unanswered = False
        while self._stale_keys:  # every rank is past the last rendezvous
            store.delete_key(self._stale_keys.pop())
        if self.rank == 0:
            self._stale_keys += [verdict, f"{name}/arrived"]
        return True

    def share(self, value: Any) -> list[Any]:
        keys = self._say({"value": value})
        self.wait_for_all(lambda: self.store.check(keys))
        messages = [json.loads(text) for text in self.store.multi_get(keys)]
        for rank, message in enumerate(messages):
            if "skip" in message:
                self._skipped = True
                raise CannotReplay(*on_rank(rank, *message["skip"]))
        return [message["value"] for message in messages]

    def count_neighbours(self) -> None:
        """Count the ranks on this host, which share its memory. All ranks must call this."""
        hosts = self.share(socket.gethostname())
        host_memory.ranks_on_host = hosts.count(hosts[self.rank])

    def skip(self, refusal: CannotReplay) -> None:
        if not self._skipped:
            keys = self._say({"skip": [refusal.reason, refusal.way_out]})
            self.wait(lambda: self.store.check(keys), _SHARE_TIMEOUT_S)

    def is_first_with(self, news: str) -> bool:
        return not self._join() or self.store.add(f"news/{news}", 1) == 1

    def disable(self, reason: str) -> None:
        """Tell the others that this rank checks no more.

        Before the first rendezvous they may not see this, and time out instead.
        """
        self._answer(set())
        if self._join():
            self.store.set("down", f"on rank {self.rank}: {reason}")

    def _say(self, message: dict[str, Any]) -> list[str]:
        """Post this rank's message for the next exchange, and return every rank's key for it."""
        self._exchange_count += 1
        keys = self.keys_for(str(self._exchange_count))
        self.store.set(keys[self.rank], json.dumps(message))
        return keys

    def keys_for(self, topic: str) -> list[str]:
        """Return each rank's store key for a topic of the current rendezvous.

        This rank's key is deleted at the next rendezvous.
        """
        keys = [f"{self._rendezvous}/{topic}/{rank}" for rank in range(self.size)]
        self._stale_keys.append(keys[self.rank])
        return keys

    def wait_for_all(self, is_over: Callable[[], bool]) -> None:
        """Wait for a condition that the other ranks bring about, or raise TimeoutError."""
        if not self.wait(is_over, _SHARE_TIMEOUT_S):
            raise TimeoutError("another rank stopped answering in the middle of a check")

    def wait(self, is_over: Callable[[], bool], timeout_s: float) -> bool:
        """Return whether a condition came true in time. Raise GuardDisabled if a rank has failed.

        The others' messages count before the news of a failure, since they may be acting on them.
        """

        def is_over_or_down() -> bool:
            if is_over():
                return True
            if self.store.check(["down"]) and not is_over():
                raise GuardDisabled(self.store.get("down").decode())
            return False

        return _poll(is_over_or_down, timeout_s)


def on_rank(rank: int, reason: str, way_out: str) -> tuple[str, str]:
    """Return a reason for skipping and its remedy, saying which rank they come from."""
    return reason, f"That is on rank {rank}. {way_out}".strip()


def _poll(is_over: Callable[[], bool], timeout_s: float) -> bool:
    """Return whether a condition came true in time. The pauses grow with the wait, up to 20 ms."""
    started = time.monotonic()
    while not is_over():
        if (waited := time.monotonic() - started) > timeout_s:
            return False
        time.sleep(min(0.02, 1e-4 + waited / 20))
    return True


def current(name: str) -> Coordinator:
    """Return a new coordinator for the loop of this name, which suits the number of ranks."""
    return StoreCoordinator(name) if has_ranks() else Coordinator()
