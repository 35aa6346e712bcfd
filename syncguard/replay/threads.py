"""Pauses the job's other threads during a check. A paused thread is called *held*.

A rollback cannot tell their writes from a replay's, nor their draws from the global random
generators. So a thread that is about to run the job's code waits, in a tracing callback,
until the state is real again. To the job that is a thread which was not scheduled for a while.

A thread is never held inside Python's own modules or a logger's, where it may have a lock that the
step needs. Threads that belong to loggers and other services are not held at all.
"""

from __future__ import annotations

import concurrent.futures.thread
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from syncguard.base import python_private, stacks, torch_private
from syncguard.base.errors import CannotReplay, exclude_it
from syncguard.base.process import OWN_THREAD
from syncguard.cuda import kernel_overrides
from syncguard.replay import calls
from syncguard.state import policy, stop_types
from syncguard.state.bytecode import names_in

_BACKGROUND = (*stacks.PACKAGES, *torch_private.BACKGROUND_MODULES)
_PLUMBING = ("multiprocessing", "concurrent.futures.process")
_WITH_LOCKS = ("logging", kernel_overrides.__name__)
_FILLING = frozenset(
    ("readinto", "readinto1", "recv_into", "recvfrom_into", "recvmsg_into", "readv")
)
_POOL = concurrent.futures.thread.__name__
_LONGEST_HOLD_S, _SETTLING_S, _LOCK_WAIT_S, _GLANCE_S = 60.0, 2.0, 0.5, 0.001
_LET_IT_RUN = "If it shares nothing with the step, pass the thread in exclude=."


class HeldThreads:
    """`HeldThreads` finds the threads that run the job's code, and pauses them during one check.

    Args:
        exclude: The guard's `exclude=`. A thread that is in it is not paused.
    """

    def __init__(self, exclude: Sequence[object]) -> None:
        frames, own = stacks.frames_of_others(), threading.current_thread()
        others = [each for each in threading.enumerate() if each.ident in frames]
        self.threads = [
            each
            for each in others
            if each.name != OWN_THREAD
            and not any(each is excluded for excluded in exclude)
            and _runs_the_job(frames[each.ident or 0])
        ]
        self._free = {each.ident for each in (own, *others) if each not in self.threads}
        self._released = threading.Event()
        self._released.set()
        self._waiting: dict[int, float] = {}
        self._hooks = ExitStack()

    @property
    def are_at_work(self) -> bool:
        """Return whether any of the threads is more than an idle worker of a pool."""
        if self.threads:
            time.sleep(_GLANCE_S)
        frames = stacks.frames_of_others()
        innermost = (frames.get(each.ident or 0) for each in self.threads)
        return any(frame and calls.module_of(frame) != _POOL for frame in innermost)

    def hold(self) -> None:
        """Pause the threads, and wait until each is paused, or is asleep and pauses on waking."""
        if not self.threads:
            return
        if not python_private.can_hook_threads():
            reason = "a debugger or a coverage tool is tracing the job's other threads"
            raise CannotReplay(reason, _LET_IT_RUN)
        self._released = threading.Event()
        self._free |= {each.ident for each in threading.enumerate() if each.name == OWN_THREAD}
        frames = stacks.frames_of_others()
        innermost = (frames.get(thread.ident or 0) for thread in self.threads)
        running = [frame for top in innermost for frame in stacks.all_frames(top)]
        places = list(filter(_is_a_place_to_wait, running))
        self._hooks = python_private.hooking_threads(self._on_event, places)
        deadline = time.monotonic() + _SETTLING_S
        while True:
            time.sleep(_GLANCE_S)
            frames = stacks.frames_of_others()
            free = (each for each in self.threads if each.ident not in self._waiting)
            busy = [t for t in free if _is_running(t) or _is_reading_into(frames.get(t.ident or 0))]
            if not busy:
                return
            if time.monotonic() > deadline:
                raise CannotReplay(f"another thread is busy ({busy[0].name})", _LET_IT_RUN)

    def release(self) -> None:
        """Resume the paused threads, and remove the tracing hooks that paused them."""
        self.let_go()
        self._hooks.close()

    def let_go(self) -> None:
        """Resume the paused threads, but leave their hooks. Any thread may call this."""
        self._released.set()

    def have_any_of(self, locks: Sequence[tuple[str, Any]]) -> bool:
        """Return whether one of the step's locks is taken, perhaps by a thread that is now held."""
        for _, lock in locks if self.threads else ():
            if not lock.acquire(False):
                return True
            lock.release()
        return False

    def refuse_if_taken(self, locks: Sequence[tuple[str, Any]]) -> None:
        """Skip the check if a lock found during a replay is taken, perhaps by a held thread."""
        for path, lock in locks:
            if self.have_any_of([(path, lock)]):
                raise _taken(path)

    def hold_again_without(self, locks: Sequence[tuple[str, Any]]) -> None:
        """Resume the threads, and pause them again at a time when none has any of `locks`.

        This thread acquires the locks meanwhile, so that no other can be paused with one.
        """
        self.release()
        with ExitStack() as stack:
            for path, lock in locks:
                if not lock.acquire(timeout=_LOCK_WAIT_S):
                    raise _taken(path)
                stack.callback(lock.release)
            self.hold()

    def check_patience(self) -> None:
        """Skip the rest of the check if the threads were resumed early, or paused too long.

        This is called between replays.
        """
        if self.threads and self._released.is_set():
            raise CannotReplay("the step needs a lock that another thread has", _LET_IT_RUN)
        for thread in self.threads:
            since = self._waiting.get(thread.ident or 0)
            if since is not None and time.monotonic() - since > _LONGEST_HOLD_S:
                reason = f"another thread cannot be kept waiting any longer ({thread.name})"
                raise CannotReplay(reason, _LET_IT_RUN)

    @torch_private.never_compiled
    def _on_event(self, where: object, *_: object) -> None:
        ident = threading.get_ident()
        if ident in self._free or self._released.is_set():
            return
        depth = torch_private.CALLER_DEPTH
        if _may_wait_in(where if isinstance(where, FrameType) else sys._getframe(depth)):
            self._waiting[ident] = time.monotonic()
            self._released.wait()
            self._waiting.pop(ident, None)


def _taken(path: str) -> CannotReplay:
    return CannotReplay(f"a lock that the step reaches is taken ({path})", exclude_it(path))


def _is_serving(module: object) -> bool:
    return policy.is_service(module) or stop_types.in_packages(module, _BACKGROUND)


def _is_reading_into(frame: FrameType | None) -> bool:
    """Return whether the job's code may be in a call that fills a buffer when its data comes."""
    if frame is None or not _is_a_place_to_wait(frame):
        return False
    named = names_in(frame.f_code).attributes
    places = (place for name in _FILLING.intersection(named) for place in named[name])
    return any(line == frame.f_lineno for _, line in places)


def _runs_the_job(frame: FrameType) -> bool:
    """Return whether a thread belongs to the job, given its innermost frame.

    A thread belongs to whoever's code it ran first, unless the user's is on its stack.
    """
    stack = stacks.all_frames(frame)
    if any(map(stacks.runs_users_code, stack)):
        return True
    owner = next((calls.module_of(each) for each in stack[::-1] if not _is_standard(each)), None)
    if owner is None:
        return not any(stop_types.in_packages(calls.module_of(each), _PLUMBING) for each in stack)
    return not _is_serving(owner)


def _is_standard(frame: FrameType) -> bool:
    return stop_types.is_standard(calls.module_of(frame)) and not stacks.runs_users_code(frame)


def _is_a_place_to_wait(frame: FrameType) -> bool:
    module = calls.module_of(frame)
    if module == "random" or (frame.f_code.co_name == "run" and module in ("threading", _POOL)):
        return True  # it is about to draw, or to call a task that may be written in C
    return not (_is_standard(frame) or _is_serving(module))


def _may_wait_in(frame: FrameType) -> bool:
    """Return whether the calling thread can be paused in a frame without blocking the step."""
    if not _is_a_place_to_wait(frame):
        return False
    stack = stacks.all_frames(frame)
    if (
        calls.module_of(stack[-1]) != "threading"
        and threading.get_ident() != threading.main_thread().ident
    ):
        return False  # a thread of C++ code, such as the one that completes a collective
    if threading.current_thread().name == OWN_THREAD:
        return False
    return not any(calls.is_compiling(f) or calls.module_of(f) in _WITH_LOCKS for f in stack)


def _is_running(thread: threading.Thread) -> bool:
    """Return whether Linux reports a thread as running, or in an uninterruptible wait.

    It may be in the middle of a long operator, which has let go of the GIL.
    """
    with suppress(OSError):
        status = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
        return status.rpartition(b") ")[2][:1] in (b"R", b"D")
    return False
