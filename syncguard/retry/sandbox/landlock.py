"""Has the kernel refuse this process and its descendants any write outside a few places."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable

from . import libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION = _PATH_BENEATH = 1
# Version 1 forbids all moves between folders, which Triton's cache needs. Version 2 lets any file
# be truncated.
_OLDEST_VERSION = 3
_WRITE_FILE = 1 << 1 | 1 << 14
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 14))


def is_available() -> bool:
    try:
        return libc.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION) >= _OLDEST_VERSION
    except OSError:
        return False


def restrict(folder: str, devices: Iterable[str]) -> None:
    """Allow any change in `folder`, and writes to the existing files at or below `devices`."""
    everything = _WRITE_FILE | _CHANGE_FOLDER
    rules = libc.call("syscall", _CREATE_RULESET, struct.pack("Q", everything), 8, 0)
    for path, rights in {**dict.fromkeys(devices, _WRITE_FILE), folder: everything}.items():
        # It stays open: a rule is tied to an inode, and /proc makes new ones for unused paths.
        place = os.open(path, os.O_PATH)
        libc.call("syscall", _ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, place), 0)
    libc.call("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)
