"""Runs the process's one recorder of CUDA calls, which shares CUPTI with the user's profiler."""

from __future__ import annotations

import enum
import functools
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, TypeVar

import torch
import wrapt

from syncguard.base import stacks
from syncguard.base.process import is_replaying
from syncguard.cuda import cupti, driver, polls
from syncguard.cuda.driver_calls import LAYOUTS, LOGGED_IDS, Flag, Kind
from syncguard.cuda.memory_history import HistoryKeeper
from syncguard.cuda.native import IS_BUILT, native, set_own_work
from syncguard.cuda.profilers import ProfilerHooks
from syncguard.cuda.recording import Entry, KernelInfo, Recording, entries_of

_T = TypeVar("_T")
_TEARDOWN_S = 1.0
NOT_BUILT = "the recorder was not built, for want of a C compiler or of Python's headers"
NOT_FREE = "a profiler or a debugger had CUPTI"
NO_CUPTI = "the recorder needs Linux and CUPTI"


class Wish(enum.IntEnum):
    """A `Wish` is the level of recording that a detector requests. Each includes the lower ones."""

    NOTHING = 0
    LAUNCH_LOG = 1
    RECORDING = 2


class Totals(NamedTuple):
    """`Totals` are the recorder's counts since the process began.

    They show cheaply whether a recording would hold anything new.
    """

    position: int = 0
    """This is the recorder's position in its buffer, from which `CudaRecorder.read` can start."""
    calls: int = 0
    new_patterns: int = 0
    """This counts the pairs of consecutive CUDA calls that their loop had not made before."""
    stream_switches: int = 0
    downloads: int = 0
    """This counts the downloads that the host did not wait for at once."""
    changed_sources: int = 0
    """This counts the uploads whose pinned source changed before a sync had waited for them."""
    waited_ns: int = 0
    """This is the time, in nanoseconds, that the host has spent waiting for the GPU to catch up."""
    exposed_calls: int = 0
    """This counts the calls between two syncs whose recording cost was not hidden by a wait."""
    questions: int = 0
    """This counts the callback's queries to the driver about a kernel, a stream or an address."""
    backward_graphs: int = 0
    """This counts the launches of CUDA graphs by autograd's thread."""


class _Lazy(dict[int, _T]):
    """This dictionary makes each value the first time that it is asked for."""

    def __init__(self, make: Callable[[int], _T]) -> None:
        self._make = make

    def __missing__(self, key: int) -> _T:
        return self.setdefault(key, self._make(key))


class CudaRecorder:
    """The `CudaRecorder` records the process's CUDA calls through CUPTI while any guard asks.

    It stays subscribed while it has a user. A guard is a user from its first `want` to its `leave`.
    """

    def __init__(self) -> None:
        self.history = HistoryKeeper()
        self.reads_arguments = False
        self.stretch = 0
        """This counts the times that recording began. Calls between two stretches went unseen."""
        self.granted = Wish.NOTHING
        """This is the level in force: the highest `Wish` of any user, or `NOTHING` without
        CUPTI."""
        self._users: dict[object, Wish] = {}
        self._subscription: cupti.Subscription | None = None
        self._hooks: ProfilerHooks | None = None
        self._lock = threading.RLock()
        self._is_lent = False
        """This says whether a profiler has CUPTI, or is about to take it."""
        self.is_lent_to_proton = False
        self._stacks = _Lazy(lambda key: stacks.from_rows(native.stack(key)))
        self._asks_for_poll = _Lazy(lambda key: polls.is_asked_for(native.callers_of_poll(key)))
        self._kernels = _Lazy(_kernel)

    @property
    def is_on(self) -> bool:
        return self.granted is Wish.RECORDING

    @property
    def obstacle(self) -> str:
        """Return why the recorder cannot record, or "" if it can."""
        if not IS_BUILT:
            return NOT_BUILT
        if self._subscription:
            return ""
        return NOT_FREE if driver.available() else NO_CUPTI

    def want(self, user: object, wish: Wish) -> None:
        """Register a user of the recorder, or update it, with the level of recording it wants.

        CUDA must have started. If CUPTI is taken, a later call tries again.
        """
        if not IS_BUILT or (self._users.get(user) is wish and self._subscription):
            return
        with self._lock:
            if not self._users:
                for number, layout in LAYOUTS.items():
                    native.describe(number, *layout)
                self._hooks = ProfilerHooks(self)
                _await_bindings()
            self._users[user] = wish
            self._update_subscription()

    def leave(self, user: object) -> None:
        """Remove a user. The last one to leave gives CUPTI up."""
        with self._lock:
            if self._users.pop(user, None) is not None:
                self._update_subscription()
                if not self._users and self._hooks is not None:
                    self._hooks.close()
                    self._hooks, self._is_lent, self.is_lent_to_proton = None, False, False

    def _update_subscription(self) -> None:
        """Subscribe, unsubscribe, start or stop, as the users and any profiler now require."""
        subscribes = bool(self._users) and not (self._is_lent or cupti.BINDINGS in sys.modules)
        if subscribes and self._subscription is None:
            self._subscription = cupti.Subscription.take(native.CALLBACK)
        if (subscription := self._subscription) is None:
            return
        if (wish := max(self._users.values()) if subscribes else Wish.NOTHING) != self.granted:
            self.granted = wish
            self.stretch += self.is_on
            self.reads_arguments = native.turn(self.is_on, wish >= Wish.LAUNCH_LOG)
            self.reset_callbacks(subscription)
            if self.is_on:
                self.history.start()
            else:
                self.history.stop()
        if not subscribes:
            self._subscription = None
            subscription.close()

    def reset_callbacks(self, subscription: cupti.Subscription) -> None:
        """Enable only the CUPTI callbacks that the granted level of recording needs."""
        if self.is_on:
            subscription.enable(LAYOUTS)
        else:
            subscription.disable()
            subscription.enable(LOGGED_IDS if self.granted else ())

    def give_way(self, to_proton: bool) -> None:
        """Give CUPTI up to a profiler that is about to subscribe."""
        with self._lock:
            self._is_lent, self.is_lent_to_proton = True, to_proton
            self._update_subscription()

    def give_way_to_bindings(self, _module: object = None) -> None:
        """Unsubscribe for good if `cupti-python` has been imported, but not during a replay."""
        if cupti.BINDINGS in sys.modules and not is_replaying():
            with self._lock:
                self._update_subscription()

    def take_back(self, is_torn_down: bool) -> None:
        """Subscribe again after a profiler has ended.

        Torch's profiler lets go of CUPTI on a thread that waits for some CUDA call, so this makes
        some. If CUPTI is not free by the time that this returns, the next `want` tries again.
        """
        was_ours, self._is_lent, self.is_lent_to_proton = self._is_lent, False, False
        deadline, before = time.perf_counter() + _TEARDOWN_S, set_own_work(True)
        with self._lock, suppress(RuntimeError):
            while was_ours and is_torn_down and time.perf_counter() < deadline:
                time.sleep(0.01)
                torch.cuda.default_stream().query()
                time.sleep(0.01)
                self._update_subscription()
                if self._subscription or not self._users:
                    break
        set_own_work(before)

    def mark(self, kind: Kind, loop: int, serial: int) -> Totals:
        """Record the start or the end of a step, or a check's start, and return the totals.

        A pattern of calls counts as new once for each `loop`.
        """
        return Totals._make(native.mark(kind, loop, serial))

    def read(self, position: int, with_memory: bool) -> Recording | None:
        """Return the recording from a mark until now, or None if the buffer has overflowed."""
        if (log := native.read(position)) is None:
            return None
        entries = [entry for entry in entries_of(log) if not _is_probe(entry)]
        memory = self.history.read(entries[0].time) if with_memory else None
        return Recording(entries, self._stacks, self._kernels, self._asks_for_poll, memory)

    def probe(self, launch: Callable[[], object]) -> Recording:
        """Call `launch`, and return a recording of only the kernels that it launches."""
        was_own, position = set_own_work(True), native.probe(True)
        try:
            launch()
        finally:
            native.probe(False)
            set_own_work(was_own)
        entries = [entry for entry in entries_of(native.read(position) or b"") if _is_probe(entry)]
        return Recording(entries, self._stacks, self._kernels, self._asks_for_poll)

    def calls_for_replays(self) -> cupti.CallSource | None:
        """Return a `CallSource` for a replay's driver calls, or None if CUPTI is unavailable."""
        if self._subscription is None:
            return None if self._is_lent else cupti.Subscription.take(cupti.CALLBACK)
        return _SharedSubscription(self, self._subscription)


class _SharedSubscription:
    """This `CallSource` passes a replay's calls on to Python, while other threads are recorded."""

    def __init__(self, owner: CudaRecorder, subscription: cupti.Subscription) -> None:
        self._owner, self._subscription = owner, subscription

    def enable(self, ids: Iterable[int]) -> None:
        wanted = set(ids)
        native.forward(cupti.CALLBACK, bytes(number in wanted for number in range(max(wanted) + 1)))
        if not self._owner.is_on:
            self._subscription.enable(wanted)

    def disable(self) -> None:
        native.forward(0, b"")
        if not self._owner.is_on:
            self._owner.reset_callbacks(self._subscription)

    def close(self) -> None:
        self._owner.give_way_to_bindings()


@functools.cache
def _await_bindings() -> None:
    wrapt.register_post_import_hook(recorder.give_way_to_bindings, cupti.BINDINGS)


def _kernel(key: int) -> KernelInfo:
    name, spans = native.kernel(key)
    return KernelInfo(name.decode(errors="replace"), tuple(struct.iter_unpack("<II", spans)))


def _is_probe(entry: Entry) -> bool:
    return entry.kind == Kind.KERNEL and bool(entry.flags & Flag.OWN)


recorder = CudaRecorder()
