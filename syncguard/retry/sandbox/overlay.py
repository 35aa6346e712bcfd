"""Gives the Python code of a retry a copy-on-write view of the file system.

What the code writes goes to a tree of the retry's own, and what it deletes is only hidden, so it
reads back what it expects. Safety does not rest on this: the kernel refuses what gets past it.
"""

from __future__ import annotations

import errno
import os
import posix
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from .supervisor import is_within

_LARGEST_COPY = 64 << 20


class Overlay:
    """An `Overlay` maps the paths that the code uses to real ones, and carries out its changes.

    It calls `posix`, whose functions are the originals of those that are replaced in `os`.
    """

    def __init__(self, root: str, writable: Sequence[str]) -> None:
        """Store all changes below `root`, except changes at or below the `writable` paths."""
        self._root, self._writable = root, writable
        self._hidden: set[str] = set()
        self._is_used = False

    def covers(self, path: Any) -> bool:
        """Return whether `path` is a path, not a descriptor, and lies outside the writable ones."""
        if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            return False
        name = _absolute(path)
        return not any(is_within(name, place) for place in (*self._writable, "/proc/self"))

    def for_reading(self, path: Any) -> Any:
        if not (self._is_used and self.covers(path)):
            return path
        name = _absolute(path)
        held = _mode(self._root + name)
        is_replaced = held and not (stat.S_ISDIR(held) and _mode(name))
        return self._root + name if is_replaced or self._is_hidden(name) else path

    def for_writing(self, path: Any, keeps: bool = False) -> Any:
        """Return the path to write to in place of `path`.

        With `keeps`, the file's contents are copied there first, unless the file is too large.
        """
        if not self.covers(path):
            return path
        source, held = self.for_reading(path), self._place_for(path)
        if keeps and source != held and os.path.isfile(source) and not self.is_large(path):
            with open(posix.open(source, os.O_RDONLY), "rb") as old, open(held, "wb") as new:
                shutil.copyfileobj(old, new)
        return held

    def is_large(self, path: Any) -> bool:
        """Return whether this is a real file that is too large to copy, such as a data set."""
        is_real = self.covers(path) and self.for_reading(path) is path
        return is_real and os.path.isfile(path) and os.path.getsize(path) > _LARGEST_COPY

    def make_folder(self, path: Any) -> None:
        """Make a folder in the overlay.

        It is no error if the real folder exists, since the job made it when it ran this same line.
        """
        if not os.path.isdir(os.path.dirname(_absolute(path))):
            raise _error(errno.ENOENT, path)
        posix.mkdir(self._place_for(path))

    def remove(self, path: Any) -> None:
        """Hide a file or a whole folder. One that is missing may have been removed by the job."""
        name = _absolute(path)
        self._hidden.add(name)
        self._is_used = True
        if stat.S_ISDIR(held := _mode(self._root + name)):
            shutil.rmtree(self._root + name)
        elif held:
            posix.unlink(self._root + name)

    def remove_if_empty(self, path: Any) -> None:
        """Hide an empty folder, or raise.

        `os.removedirs` goes on to each parent until this fails.
        """
        if any(self.entries(path)):
            raise _error(errno.ENOTEMPTY, path)
        self.remove(path)

    def move(self, source: Any, target: Any) -> None:
        """Move a file or a folder.

        A real one stays where it is, and is linked to from its new place.
        """
        if not _mode(found := self.for_reading(source)):
            raise _error(errno.ENOENT, source)
        if self.covers(target):
            self.remove(target)
        if self.covers(found):
            posix.symlink(_absolute(found), self.for_writing(target))
        else:
            posix.replace(found, self.for_writing(target))
        if self.covers(source):
            self.remove(source)

    def entries(self, path: Any) -> Iterator[os.DirEntry[Any]]:
        """List a folder as the code has left it."""
        name, entries = _absolute(path), {}
        for entry in posix.scandir(self.for_reading(path)):
            if not self._is_hidden(os.path.join(name, os.fsdecode(entry.name))):
                entries[os.fsdecode(entry.name)] = entry
        with suppress(OSError):
            for entry in posix.scandir(self._root + name):
                if entry.name not in entries or not entry.is_dir():
                    entries[entry.name] = entry
        return iter(entries.values())

    def has_changed(self, path: Any) -> bool:
        return self._is_used and self.covers(path)

    def _place_for(self, path: Any) -> str:
        held, self._is_used = self._root + _absolute(path), True
        os.makedirs(os.path.dirname(held), exist_ok=True)
        return held

    def _is_hidden(self, name: str) -> bool:
        while self._hidden and name not in self._hidden and name.strip("/"):
            name = os.path.dirname(name)
        return name in self._hidden


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _mode(path: Any) -> int:
    """Return a real path's `st_mode`, which is its type and permissions, or 0 if it is missing."""
    try:
        return posix.lstat(path).st_mode
    except OSError:
        return 0


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))
