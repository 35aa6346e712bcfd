"""Passes positions between ranks through the store and through files, never by a collective."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from syncguard.base import torch_private
from syncguard.detectors.ranks.position import Position

_FILE = "position-rank{}.json"
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError)


class Exchange:
    """A store can outlive its job, so whatever is older than `since` is passed over."""

    def __init__(self, since: float) -> None:
        self.dirpath: Path | None = None
        self._since, self._size = since, dist.get_world_size()
        store: Any = torch_private.default_store()
        # On one connection, the job's own waits would block these. An older torch cannot clone.
        with suppress(RuntimeError, AttributeError):
            store = store.clone()
        self._store: Any = dist.PrefixStore("syncguard/positions", store)

    @property
    def has_store(self) -> bool:
        return self._store is not None

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            self._store = None

    def post(self, position: Position, to_file: bool) -> None:
        text = position.to_json()
        if to_file and self.dirpath is not None:
            path = self.dirpath / _FILE.format(position.rank)
            with suppress(OSError):
                path.with_suffix(".new").write_text(text)
                os.replace(path.with_suffix(".new"), path)
        with self._surviving():
            if self._store is not None:
                self._store.set(str(position.rank), text)

    def say(self, topic: str, value: Any) -> None:
        with self._surviving():
            if self._store is not None:
                self._store.set(topic, json.dumps([time.time(), value]))

    def heard(self, topic: str) -> Any:
        """The time and the value of the latest word on a topic, or None."""
        return self.heard_of_each([topic])[0]

    def heard_of_each(self, topics: list[str]) -> list[Any]:
        """Return what `heard` would for each topic, in two round trips once all have been said."""
        with self._surviving():
            if self._store is not None:
                said = {topic: json.loads(text) for topic, text in self._values(topics).items()}
                recent = {
                    topic: tuple(each) for topic, each in said.items() if each[0] >= self._since
                }
                return [recent.get(topic) for topic in topics]
        return [None] * len(topics)

    def _values(self, keys: list[str]) -> dict[str, bytes]:
        store = self._store
        if not store.check(keys):
            keys = [key for key in keys if len(keys) > 1 and store.check([key])]
        return dict(zip(keys, store.multi_get(keys) if keys else (), strict=True))

    def positions(self) -> list[Position]:
        with self._surviving():
            if self._store is not None:
                posted = self._values(list(map(str, range(self._size))))
                found = map(Position.from_json, posted.values())
                return [each for each in found if each.time >= self._since]
        stored = stored_positions(self.dirpath, []) if self.dirpath else []
        return [each for each in stored if each.time >= self._since]


def stored_positions(dirpath: Path, warnings: list[str]) -> list[Position]:
    """Those of the latest job that used the folder."""
    positions = []
    for path in sorted(dirpath.glob(_FILE.format("*"))):
        try:
            positions.append(Position.from_json(path.read_bytes()))
        except _UNREADABLE as error:
            warnings.append(f"{path.name} cannot be read ({error}), so that rank is not compared.")
    since = max((each.since for each in positions), default=0.0)
    return sorted((each for each in positions if each.time >= since), key=lambda each: each.rank)
