"""Shares monkeypatches among several guards, which may start and stop using them in any order."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

from syncguard.base.patching import patched

_User = TypeVar("_User")


class SharedPatches(Generic[_User]):
    """This object applies monkeypatches when its first user is added, until the last is removed.

    Args:
        wrappers: This maps an owner and an attribute to a function that wraps the original.
    """

    def __init__(self, wrappers: Mapping[tuple[Any, str], Callable[[Any], Any]]) -> None:
        self.users: tuple[_User, ...] = ()
        self._wrappers, self._patches, self._lock = wrappers, ExitStack(), threading.Lock()

    def add(self, user: _User) -> None:
        with self._lock:
            if not self.users:
                for (owner, name), wrap in self._wrappers.items():
                    self._patches.enter_context(patched(owner, name, wrap(getattr(owner, name))))
            self.users += (user,)

    def remove(self, user: _User) -> None:
        with self._lock:
            self.users = tuple(other for other in self.users if other is not user)
            if not self.users:
                self._patches.close()
