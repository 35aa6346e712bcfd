"""The process's one recorder of CUDA calls, which all guards and the user's profiler share."""

from __future__ import annotations

import struct
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, TypeVar

import torch

from syncguard.base import stacks
from syncguard.cuda import cupti, driver, polls
from syncguard.cuda.driver_calls import LAYOUTS, Flag, Kind
from syncguard.cuda.memory_history import HistoryKeeper
from syncguard.cuda.native import IS_BUILT, native, own_work
from syncguard.cuda.profilers import ProfilerHooks
from syncguard.cuda.recording import Entry, Kernel, Recording, entries_of

_T = TypeVar("_T")
_TEARDOWN_S = 1.0
NOT_BUILT = "the recorder was not built, for want of a C compiler or of Python's headers"
NOT_FREE = "a profiler or a debugger had CUPTI"
NO_CUPTI = "the recorder needs Linux and CUPTI"


class Totals(NamedTuple):
    """Counts since the process began, which say cheaply whether a recording is worth reading."""

    position: int = 0
    calls: int = 0
    new_patterns: int = 0
    stream_switches: int = 0
    downloads: int = 0
    """Those that the host did not wait for at once."""
    changed_sources: int = 0
    waited_ns: int = 0
    """The time that the host has spent ahead of the GPU, waiting."""
    exposed_calls: int = 0
    """Those between two syncs, with too little waiting among them to hide their cost."""
    questions: int = 0
    """The times that the callback has had to ask the driver about a kernel, stream or address."""
    backward_graphs: int = 0
    """The launches of CUDA graphs by autograd's thread."""


class _Lazy(dict[int, _T]):
    def __init__(self, make: Callable[[int], _T]) -> None:
        self._make = make

    def __missing__(self, key: int) -> _T:
        return self.setdefault(key, self._make(key))


class Recorder:
    """Holds CUPTI from a guard's first `want` until its `leave`, and records while any wants to."""

    def __init__(self) -> None:
        self.history = HistoryKeeper()
        self.is_on = self.reads_arguments = False
        self.stretch = 0
        """Counts the times that it was turned on. Calls between two stretches went unseen."""
        self._wishes: dict[object, bool] = {}
        self._subscription: cupti.Subscription | None = None
        self._hooks: ProfilerHooks | None = None
        self._lock = threading.RLock()
        self._is_lent = False
        """A profiler has CUPTI, or is about to take it."""
        self.is_lent_to_proton = False
        self._stacks = _Lazy(lambda key: stacks.from_rows(native.stack(key)))
        self._asks_for_poll = _Lazy(lambda key: polls.is_asked_for(native.callers_of_poll(key)))
        self._kernels = _Lazy(_kernel)

    @property
    def obstacle(self) -> str:
        """Why it cannot record, if it cannot."""
        if not IS_BUILT:
            return NOT_BUILT
        return "" if self._subscription else NOT_FREE if driver.available() else NO_CUPTI

    def want(self, user: object, records: bool) -> None:
        """Only once CUDA has started. A wish that cannot be met now may be by a later call."""
        if not IS_BUILT or (self._wishes.get(user) is records and self._subscription):
            return
        with self._lock:
            if not self._wishes:
                for number, layout in LAYOUTS.items():
                    native.describe(number, *layout)
                self._hooks = ProfilerHooks(self)
            self._wishes[user] = records
            self._follow_wishes()

    def leave(self, user: object) -> None:
        with self._lock:
            if self._wishes.pop(user, None) is not None:
                self._follow_wishes()
                if not self._wishes and self._hooks is not None:
                    self._hooks.close()
                    self._hooks, self._is_lent, self.is_lent_to_proton = None, False, False

    def _follow_wishes(self) -> None:
        subscribes = bool(self._wishes) and not self._is_lent
        if subscribes and self._subscription is None:
            self._subscription = cupti.Subscription.take(native.CALLBACK)
        if (subscription := self._subscription) is None:
            return
        if self.is_on != (subscribes and any(self._wishes.values())):
            self.is_on = not self.is_on
            self.stretch += self.is_on
            self.reads_arguments = native.turn(self.is_on)
            subscription.enable(LAYOUTS) if self.is_on else subscription.disable()
            self.history.start() if self.is_on else self.history.stop()
        if not subscribes:
            self._subscription = None
            subscription.close()

    def give_way(self, to_proton: bool) -> None:
        with self._lock:
            self._is_lent, self.is_lent_to_proton = True, to_proton
            self._follow_wishes()

    def take_back(self, is_torn_down: bool) -> None:
        """Torch's profiler lets go of CUPTI on a thread that waits for some CUDA call.

        If CUPTI is not free by the time that this returns, the next `want` tries again.
        """
        was_ours, self._is_lent, self.is_lent_to_proton = self._is_lent, False, False
        deadline, before = time.perf_counter() + _TEARDOWN_S, own_work(True)
        with self._lock, suppress(RuntimeError):
            while was_ours and is_torn_down and time.perf_counter() < deadline:
                time.sleep(0.01)
                torch.cuda.default_stream().query()
                time.sleep(0.01)
                self._follow_wishes()
                if self._subscription or not self._wishes:
                    break
        own_work(before)

    def mark(self, kind: Kind, loop: int, serial: int) -> Totals:
        """A pattern is new once for each `loop`."""
        return Totals._make(native.mark(kind, loop, serial))

    def read(self, position: int, with_memory: bool) -> Recording | None:
        """From a mark until now. None if the buffer has overflowed since."""
        if (log := native.read(position)) is None:
            return None
        entries = [each for each in entries_of(log) if not _is_probe(each)]
        memory = self.history.read(entries[0].time) if with_memory else None
        return Recording(entries, self._stacks, self._kernels, self._asks_for_poll, memory)

    def probe(self, launch: Callable[[], object]) -> Recording:
        """Records the kernels that the guard itself launches in a function, and nothing else."""
        was_own, position = own_work(True), native.probe(True)
        try:
            launch()
        finally:
            native.probe(False)
            own_work(was_own)
        entries = [each for each in entries_of(native.read(position) or b"") if _is_probe(each)]
        return Recording(entries, self._stacks, self._kernels, self._asks_for_poll)

    def calls_for_replays(self) -> cupti.CallSource | None:
        if self._subscription is None:
            return None if self._is_lent else cupti.Subscription.take(cupti.CALLBACK)
        return _Loan(self, self._subscription)


class _Loan:
    """Passes the replaying thread's calls on to Python, while other threads are still recorded."""

    def __init__(self, owner: Recorder, subscription: cupti.Subscription) -> None:
        self._owner, self._subscription = owner, subscription

    def enable(self, ids: Iterable[int]) -> None:
        wanted = set(ids)
        native.forward(cupti.CALLBACK, bytes(each in wanted for each in range(max(wanted) + 1)))
        if not self._owner.is_on:
            self._subscription.enable(wanted)

    def disable(self) -> None:
        native.forward(0, b"")
        if not self._owner.is_on:
            self._subscription.disable()

    def close(self) -> None:
        pass


def _kernel(key: int) -> Kernel:
    name, spans = native.kernel(key)
    return Kernel(name.decode(errors="replace"), tuple(struct.iter_unpack("<II", spans)))


def _is_probe(entry: Entry) -> bool:
    return entry.kind == Kind.KERNEL and bool(entry.flags & Flag.OWN)


recorder = Recorder()
