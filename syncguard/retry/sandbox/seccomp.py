"""Filters the system calls that can affect anything outside a process, other than file writes."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import socket
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from . import libc

ALLOW, TRACE = 0x7FFF0000, 0x7FF00000
FAIL = 0x00050000
"""This action fails a call, with the error number that is added to it."""
_PRETEND = FAIL
"""This action skips a call, which seems to succeed because its error number is 0."""

_SET_SECCOMP, _SET_NO_NEW_PRIVS, _FILTER_MODE = 22, 38, 2
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_FIRST_X32_CALL = 0x40000000

# Each call has its number on the architectures above, or None where it does not exist.
_METADATA = {
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "setxattrat": (463, 463),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "removexattrat": (466, 466),
    "file_setattr": (469, 469),
}
_SIGNALS = {
    "kill": (62, 129),
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "pidfd_send_signal": (424, 424),
}
_PROCESS_GROUPS = {"setsid": (112, 157), "setpgid": (109, 154)}
_SYSTEM_V = {"shmget": (29, 194), "semget": (64, 190), "msgget": (68, 186)}
_ABSENT = {
    "io_uring_setup": (425, 425),
    "openat2": (437, 437),
    "open_by_handle_at": (304, 265),
    "mq_open": (240, 180),
    "mq_unlink": (241, 181),
    "mount": (165, 40),
    "umount2": (166, 39),
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
}
_OTHERS = {"socket": (41, 198), "connect": (42, 203), "flock": (73, 32), "fcntl": (72, 25)}
_NUMBERS = _METADATA | _SIGNALS | _PROCESS_GROUPS | _SYSTEM_V | _ABSENT | _OTHERS
_SET_LOCK = (fcntl.F_SETLK, fcntl.F_SETLKW, 37, 38)  # the last two are F_OFD_SETLK and its wait


class Rule(NamedTuple):
    """A `Rule` gives the seccomp action for the system call with this `number`.

    If `argument` is set, it applies only when the argument at that index, masked by `mask`, equals
    `value`.
    """

    number: int
    action: int
    argument: int | None = None
    value: int = 0
    mask: int = 0xFFFFFFFF


def isolation() -> Iterator[Rule]:
    """Yield the rules that cut this process off from the network and from other processes."""
    column = list(_ARCHITECTURES).index(_machine())

    def rules(names: Iterable[str], action: int, *condition: int) -> Iterator[Rule]:
        numbers = (_NUMBERS[name][column] for name in names)
        return (Rule(number, action, *condition) for number in numbers if number is not None)

    # CUDA listens on a local socket as it starts, and takes ENOENT to mean that MPS is not running.
    yield from rules(["socket"], FAIL + errno.EACCES, 1, socket.SOCK_DGRAM, 0xE)  # and SOCK_RAW
    yield from rules(["socket"], ALLOW, 0, socket.AF_UNIX)
    yield from rules(["socket"], FAIL + errno.EACCES)
    yield from rules(["connect"], FAIL + errno.ENOENT)
    yield from rules(_SYSTEM_V, ALLOW, 0, 0)  # IPC_PRIVATE
    yield from rules([*_SYSTEM_V, *_ABSENT], FAIL + errno.ENOSYS)
    yield from rules(_SIGNALS, ALLOW, 0, os.getpid())
    yield from rules(["kill"], ALLOW, 1, 0)  # which only asks whether a process exists
    # Even a reader's lock on a file could hold the job up.
    for command in _SET_LOCK:
        yield from rules(["fcntl"], _PRETEND, 1, command)
    # Descendants stay in one process group, so that one signal ends them all.
    yield from rules(["flock", *_SIGNALS, *_METADATA, *_PROCESS_GROUPS], _PRETEND)


def install(rules: Iterable[Rule]) -> None:
    """Install a permanent seccomp filter on this thread and its descendants.

    The first rule that matches a system call decides its action.
    """
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE_AT),
        (_IF_EQUAL, 0, 2, _ARCHITECTURES[_machine()]),
        (_LOAD, 0, 0, _NUMBER_AT),
        (_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL),
        (_RETURN, 0, 0, FAIL + errno.ENOSYS),
    ]
    for rule in rules:
        body = [(_RETURN, 0, 0, rule.action)]
        if rule.argument is not None:
            load = (_LOAD, 0, 0, _ARGUMENTS_AT + 8 * rule.argument)
            body = [load, (_AND, 0, 0, rule.mask), (_IF_EQUAL, 0, 1, rule.value), *body]
        program += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_EQUAL, 0, len(body), rule.number), *body]
    program.append((_RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    libc.prctl(_SET_NO_NEW_PRIVS, 1)
    libc.prctl(_SET_SECCOMP, _FILTER_MODE, struct.pack("HP", len(program), ctypes.addressof(code)))


def _machine() -> str:
    if (machine := os.uname().machine) not in _ARCHITECTURES:
        raise OSError(errno.ENOSYS, f"the system calls of {machine} are not known")
    return machine
