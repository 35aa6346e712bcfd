"""Does Landlock's work where the kernel lacks it, by tracing the retry as a debugger would.

A seccomp filter stops a thread only at a call that could change a file. The parent then reads the
call's paths, and lets it go on or makes it fail. If the parent dies, so does all that it traces.
This guards against a program's ordinary effects, and not against one that tries to get out.
"""

from __future__ import annotations

import ctypes
import errno
import os
import re
import signal
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from . import libc, seccomp

_TRACE_ME, _PEEK, _CONTINUE, _GET_REGISTERS, _SET_REGISTERS, _SET_OPTIONS = 0, 2, 7, 12, 13, 0x4200
# Follow fork, vfork, clone and exec, stop where the filter says so, and kill on exit.
_OPTIONS = 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
_FILTER_EVENT, ALL_THREADS, _WORKING_DIRECTORY = 7, 0x40000000, -100
# These are places in x86-64's `user_regs_struct`.
_REGISTERS, _RESULT, _NUMBER, _ARGUMENTS = 27, 10, 15, (14, 13, 12, 7, 9, 8)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_OWN_PROC = re.compile(r"^/proc/(self|thread-self)(?=/)")


class _Call(NamedTuple):
    """A `_Call` says which arguments of a system call give the paths that it changes."""

    paths: Sequence[tuple[int | None, int]]
    """Each pair has two argument indices: that of a folder's descriptor, if any, and that of a path
    that the call changes."""
    opens: bool = False
    """This is true if the call follows a link and writes to its target. Other calls change the
    folder's entry."""
    flags: int | None = None
    makes: bool = False
    offset: int = 0
    """This is the path's offset, in bytes, in the structure that the argument points to."""


_FIRST, _FIRST_AT = [(None, 0)], [(0, 1)]
_BOTH, _BOTH_AT = [(None, 0), (None, 1)], [(0, 1), (2, 3)]
_CALLS = {
    2: _Call(_FIRST, opens=True, flags=1),  # open
    257: _Call(_FIRST_AT, opens=True, flags=2),  # openat
    85: _Call(_FIRST, opens=True),  # creat
    76: _Call(_FIRST, opens=True),  # truncate
    83: _Call(_FIRST, makes=True),  # mkdir
    258: _Call(_FIRST_AT, makes=True),  # mkdirat
    133: _Call(_FIRST, makes=True),  # mknod
    259: _Call(_FIRST_AT, makes=True),  # mknodat
    88: _Call([(None, 1)], makes=True),  # symlink
    266: _Call([(1, 2)], makes=True),  # symlinkat
    49: _Call([(None, 1)], offset=2),  # bind
    84: _Call(_FIRST),  # rmdir
    87: _Call(_FIRST),  # unlink
    263: _Call(_FIRST_AT),  # unlinkat
    82: _Call(_BOTH),  # rename
    264: _Call(_BOTH_AT),  # renameat
    316: _Call(_BOTH_AT),  # renameat2
    86: _Call(_BOTH),  # link
    265: _Call(_BOTH_AT),  # linkat
}


def submit() -> Iterator[seccomp.Rule]:
    """Have the parent trace this process, and yield the rules that stop it at each write."""
    if os.uname().machine != "x86_64":
        raise OSError(errno.ENOSYS, "there is no Landlock")
    libc.call("ptrace", _TRACE_ME, 0, 0, 0)
    os.kill(os.getpid(), signal.SIGSTOP)
    for number, call in _CALLS.items():
        if call.flags is not None:
            yield seccomp.Rule(number, seccomp.ALLOW, call.flags, 0, _WRITING)
        yield seccomp.Rule(number, seccomp.TRACE)


def wait(child: int, folder: str, devices: Sequence[str]) -> int:
    """Wait for a child to end, and return its wait status.

    If the child has called `submit`, each of its writes is allowed or refused in the meantime.
    """
    has_options = False
    while True:
        thread, status = os.waitpid(-1, ALL_THREADS)
        if not os.WIFSTOPPED(status):
            if thread == child:
                return status
            continue
        event, number = status >> 16, os.WSTOPSIG(status)
        with suppress(ProcessLookupError):  # it has been killed meanwhile
            if not has_options:
                libc.call("ptrace", _SET_OPTIONS, thread, 0, _OPTIONS)
                has_options = True
            if event == _FILTER_EVENT:
                _judge(thread, folder, [*devices, f"/proc/{child}", f"/proc/{thread}"])
            passed_on = 0 if event or number == signal.SIGSTOP else number
            libc.call("ptrace", _CONTINUE, thread, 0, passed_on)


def _judge(thread: int, folder: str, devices: Sequence[str]) -> None:
    registers = (ctypes.c_long * _REGISTERS)()
    libc.call("ptrace", _GET_REGISTERS, thread, 0, registers)
    call, arguments = _CALLS[registers[_NUMBER]], [registers[each] for each in _ARGUMENTS]
    try:
        for path in _paths(thread, call, arguments):
            is_device = path.startswith("/memfd:") or any(is_within(path, d) for d in devices)
            if not (
                path.startswith(f"{folder}/") or (call.opens and (is_device or path == folder))
            ):
                raise OSError(_refusal(call, arguments, path), path)
    except OSError as error:
        registers[_NUMBER], registers[_RESULT] = -1, -(error.errno or errno.EACCES)
        libc.call("ptrace", _SET_REGISTERS, thread, 0, registers)


def is_within(path: str, place: str) -> bool:
    return f"{path}/".startswith(f"{place}/")


def _refusal(call: _Call, arguments: Sequence[int], path: str) -> int:
    """Return the error number that Landlock would give for a refused call.

    `mkdir -p` and CUDA both carry on after Landlock's errors.
    """
    if os.path.lexists(path):
        return errno.EEXIST if call.makes else errno.EACCES
    needs_it = call.flags is not None and not arguments[call.flags] & os.O_CREAT
    return errno.ENOENT if needs_it else errno.EACCES


def _paths(thread: int, call: _Call, arguments: Sequence[int]) -> Iterator[str]:
    """Yield the real paths that a call would change. An abstract socket's path is empty."""
    for start, name in call.paths:
        if not (path := _read_text(thread, arguments[name] + call.offset)):
            continue
        at = _WORKING_DIRECTORY if start is None else ctypes.c_int(arguments[start]).value
        base = f"/proc/{thread}/" + ("cwd" if at == _WORKING_DIRECTORY else f"fd/{at}")
        path = os.path.join(base, _OWN_PROC.sub(f"/proc/{thread}", path))
        parent, entry = (path, "") if call.opens else os.path.split(path.rstrip("/"))
        yield os.path.normpath(os.path.join(os.path.realpath(parent), entry))


def _read_text(thread: int, address: int) -> str:
    """Return the null-terminated string at an address in a traced thread.

    It reads whole aligned words, so that none lies partly in a page that does not exist.
    """
    skipped, text = address % 8, b""
    while b"\0" not in text[skipped:]:
        word = libc.call("ptrace", _PEEK, thread, address - skipped + len(text), 0)
        text += struct.pack("l", word)
    return os.fsdecode(text[skipped:].partition(b"\0")[0])
