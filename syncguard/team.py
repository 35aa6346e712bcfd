"""Agreement between ranks, through the process group's store.

The store is used, not a collective, so that a rank which never arrives costs a wait and no more,
and so that the guard cannot disturb the order of the user's collectives.
"""

from __future__ import annotations

import json
import time
from typing import Any

import torch.distributed as dist

from syncguard import torch_private
from syncguard.state.snapshot import CannotReplay

MEETING_TIMEOUT_S = 30.0
_SHARE_TIMEOUT_S = 1800.0
_GO, _MISSED = b"go", b"missed"


class StoodDown(Exception):
    """The guard has failed on another rank."""


class Team:
    """One process. Every question has the answer that it gives itself."""

    rank, size = 0, 1

    def meet(self, name: str) -> bool:
        """Whether all ranks have come to this point. They all get the same answer."""
        return True

    def share(self, value: Any) -> list[Any]:
        """Each rank's value. Valid only after a meeting, with all ranks calling it in step."""
        return [value]

    def skip(self, reason: str) -> None:
        """In place of this rank's next `share`: make the others' raise CannotReplay.
        It does nothing on a rank whose own `share` has just raised."""

    def all_raised_at(self, place: str) -> bool:
        """Whether the replay raised there on every rank, so that none waits in a collective."""
        return True

    def is_first_with(self, news: str) -> bool:
        """True on one rank only. It needs no meeting."""
        return True

    def stand_down(self, reason: str) -> None:
        """Make the others' next `meet` or `share` raise StoodDown."""


class Ranks(Team):
    def __init__(self, name: str) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._store = dist.PrefixStore(f"syncguard/{name}", torch_private.default_store())
        self._meeting, self._turn, self._skipped = "", 0, False
        self._litter: list[str] = []

    def meet(self, name: str) -> bool:
        verdict = f"{name}/verdict"
        if self._store.add(f"{name}/arrived", 1) == self.size:
            self._store.compare_set(verdict, "", _GO.decode())
        self._wait([verdict], MEETING_TIMEOUT_S)
        if self._store.compare_set(verdict, "", _MISSED.decode()) != _GO:
            return False
        self._meeting, self._turn, self._skipped = name, 0, False
        while self._litter:  # every rank is past the last meeting
            self._store.delete_key(self._litter.pop())
        if self.rank == 0:
            self._litter += [verdict, f"{name}/arrived"]
        return True

    def share(self, value: Any) -> list[Any]:
        keys = self._say({"value": value})
        if not self._wait(keys, _SHARE_TIMEOUT_S):
            raise TimeoutError("another rank stopped answering in the middle of a check")
        messages = [json.loads(text) for text in self._store.multi_get(keys)]
        for message in messages:
            if "skip" in message:
                self._skipped = True
                raise CannotReplay(message["skip"])
        return [message["value"] for message in messages]

    def skip(self, reason: str) -> None:
        if not self._skipped:
            self._wait(self._say({"skip": reason}), _SHARE_TIMEOUT_S)

    def all_raised_at(self, place: str) -> bool:
        keys = self._post(f"{self._turn}/raised", place)
        return self._wait(keys, MEETING_TIMEOUT_S) and len(set(self._store.multi_get(keys))) == 1

    def is_first_with(self, news: str) -> bool:
        return self._store.add(f"news/{news}", 1) == 1

    def stand_down(self, reason: str) -> None:
        self._store.set("down", f"on rank {self.rank}: {reason}")

    def _say(self, message: dict[str, Any]) -> list[str]:
        self._turn += 1
        return self._post(str(self._turn), json.dumps(message))

    def _post(self, topic: str, text: str) -> list[str]:
        """Returns every rank's key for that topic."""
        keys = [f"{self._meeting}/{topic}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], text)
        self._litter.append(keys[self.rank])
        return keys

    def _wait(self, keys: list[str], timeout_s: float) -> bool:
        """What the others have said counts before news of a failure: they may be acting on it."""
        started = time.monotonic()
        while not self._store.check(keys):
            if self._store.check(["down"]) and not self._store.check(keys):
                raise StoodDown(self._store.get("down").decode())
            if (waited := time.monotonic() - started) > timeout_s:
                return False
            time.sleep(min(0.02, 1e-4 + waited / 20))
        return True


def current(name: str) -> Team:
    several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return Ranks(name) if several else Team()
