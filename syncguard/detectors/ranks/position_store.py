"""Ranks pass their positions through the store and through files, and never by a collective."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from syncguard.detectors.ranks.position import Position
from syncguard.distributed.mailbox import Mailbox
from syncguard.reporting.text import not_utf8

_FILE = "position-rank{}.json"


class PositionStore:
    """A `PositionStore` posts this rank's position, and reads those of all ranks."""

    def __init__(self, mailbox: Mailbox, size: int) -> None:
        self.dirpath: Path | None = None
        self._mailbox = mailbox
        self._keys = [f"position/{rank}" for rank in range(size)]

    def post(self, position: Position, to_file: bool) -> None:
        """Write a position to the store, and with `to_file` to a file for `syncguard report`."""
        text = position.to_json()
        if to_file and self.dirpath is not None:
            path = self.dirpath / _FILE.format(position.rank)
            with suppress(OSError):
                path.with_suffix(".new").write_text(text)
                os.replace(path.with_suffix(".new"), path)
        self._mailbox.post_text(self._keys[position.rank], text)

    def read_all(self) -> list[Position]:
        """Return this job's positions. They come from the files once the store is gone."""
        positions = list(map(Position.from_json, self._mailbox.texts(self._keys).values()))
        if not self._mailbox.has_store and self.dirpath is not None:
            positions = stored_positions(self.dirpath, [])
        return [position for position in positions if position.time >= self._mailbox.since]


def stored_positions(dirpath: Path, warnings: list[str]) -> list[Position]:
    """Return the positions of the latest job that used a folder, by rank.

    A file that cannot be read adds a sentence to `warnings`.
    """
    positions = []
    for path in sorted(dirpath.glob(_FILE.format("*"))):
        try:
            positions.append(Position.from_json(path.read_text(encoding="utf-8-sig")))
        except (OSError, ValueError, RecursionError) as error:
            cause = not_utf8(error) if isinstance(error, UnicodeDecodeError) else error
            warnings.append(f"{path.name} cannot be read, so that rank is not compared: {cause}.")
    since = max((position.since for position in positions), default=0.0)
    latest = (position for position in positions if position.time >= since)
    return sorted(latest, key=lambda position: position.rank)
