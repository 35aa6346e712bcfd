"""Ranks leave messages for one another in the process group's store, with no collective."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from syncguard.base import torch_private
from syncguard.base.process import has_ranks
from syncguard.distributed.timeouts import timeouts


class Message(NamedTuple):
    """A `Message` is the latest value that any rank has posted on one topic."""

    time: float
    value: Any


class Mailbox:
    """A `Mailbox` posts and reads messages without ever waiting for another rank.

    A store can outlive its job, so whatever is older than `since` is passed over. The process that
    hosts the store may also exit first. From then on nothing is posted and nothing is found.
    """

    _current: Mailbox | None = None
    _next_since = time.time()

    @classmethod
    def current(cls) -> Mailbox:
        """Return the mailbox of the default process group, which must have several ranks."""
        if cls._current is not None and not cls._current.is_current:
            cls._current.close()
        if cls._current is None:
            cls._current = Mailbox(cls._next_since)
        return cls._current

    def __init__(self, since: float) -> None:
        self.since, self.world = since, dist.group.WORLD
        store: Any = torch_private.default_store()
        # On one connection, the job's own waits would block these. An older torch cannot clone.
        with suppress(RuntimeError, AttributeError):
            store = store.clone()
        self._store: Any = dist.PrefixStore("syncguard/mailbox", store)

    @property
    def is_current(self) -> bool:
        """Return whether the process group that this was made for is still the default one."""
        return has_ranks() and dist.group.WORLD is self.world

    @property
    def has_store(self) -> bool:
        """Return whether the store has answered every request so far."""
        return self._store is not None

    def close(self) -> None:
        """Retire this mailbox, so that `current` makes a new one for the next process group.

        Ranks notice a group's end at different times, so the next mailbox accepts messages that
        were posted shortly before this call.
        """
        if Mailbox._current is self:
            Mailbox._current, Mailbox._next_since = None, time.time() - timeouts.stall

    def post(self, topic: str, value: Any) -> None:
        """Replace the message on a topic. The value must be one that JSON can hold."""
        self.post_text(topic, json.dumps([time.time(), value]))

    def read(self, topic: str) -> Message | None:
        """Return this job's latest message on a topic, or None if there is none."""
        return self.read_all([topic])[0]

    def read_all(self, topics: list[str]) -> list[Message | None]:
        """Return what `read` would for each topic, in two round trips once all have a message."""
        posted = {topic: Message(*json.loads(text)) for topic, text in self.texts(topics).items()}
        recent = {topic: message for topic, message in posted.items() if message.time >= self.since}
        return [recent.get(topic) for topic in topics]

    def post_text(self, key: str, text: str) -> None:
        """Store a text under a key with no timestamp added, so the caller must include its own."""
        with self._noticing_a_lost_store():
            if (store := self._store) is not None:
                store.set(key, text)

    def texts(self, keys: list[str]) -> dict[str, bytes]:
        """Return the text of each key that has one, whichever job stored it."""
        with self._noticing_a_lost_store():
            if (store := self._store) is not None:
                if not store.check(keys):
                    keys = [key for key in keys if len(keys) > 1 and store.check([key])]
                return dict(zip(keys, store.multi_get(keys) if keys else (), strict=True))
        return {}

    @contextmanager
    def _noticing_a_lost_store(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            self._store = None
