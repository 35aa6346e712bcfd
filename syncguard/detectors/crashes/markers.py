"""Turns on the launch log and the streams' progress markers, as far as the budget allows."""

from __future__ import annotations

import math
import mmap
from contextlib import suppress

from syncguard.base import torch_private
from syncguard.base.process import process
from syncguard.cuda import driver, kernel_names
from syncguard.cuda.native import IS_BUILT, native
from syncguard.cuda.recorder import Wish, recorder
from syncguard.detectors.crashes import launch_log
from syncguard.detectors.crashes.shared_memory import SharedMemory

_LAUNCH_S, _MARKER_S = 1e-6, 3e-6
"""These are the estimated seconds of host time to log one launch, and of GPU time to write one
marker.
"""


class _SharedLog:
    """A `_SharedLog` holds the process's one launch log, for as long as any guard wants markers."""

    def __init__(self) -> None:
        self.memory = SharedMemory(launch_log.SIZE, pinned=mmap.PAGESIZE)
        self.log = launch_log.LaunchLog(self.memory.on_host, new=True)
        self.users = 0
        native.open_log(self.memory.address, self.memory.on_device, driver.current_context())

    def close(self, gpu_idle: bool) -> None:
        self.memory.unlink()
        if native.close_log() and gpu_idle:
            self.memory.close()
        else:
            process.abandoned_rings.append(self.memory)


_shared: _SharedLog | None = None


class Markers:
    """`Markers` keeps the launch log going for one run, and thins it to fit the budget.

    Raises:
        DriverError: The log's memory cannot be pinned.
    """

    def __init__(self) -> None:
        global _shared
        self._shared = _shared = _shared or _SharedLog()
        self._shared.users += 1
        self.log, self.path = self._shared.log, self._shared.memory.path
        self._stride, self._wish = 1, Wish.LAUNCH_LOG
        self._counted, self.follows_autograd = self.log.header, False
        self._turns, self._launches_s = 0, 0.0
        self.is_thinned = False

    @classmethod
    def open(cls) -> Markers | None:
        """Return a new `Markers`, or None if the native extension, driver or pinning is missing."""
        if IS_BUILT and driver.available():
            with suppress(driver.DriverError):
                return cls()
        return None

    @property
    def is_logging(self) -> bool:
        return bool(recorder.granted) and (recorder.is_on or self._wish is Wish.LAUNCH_LOG)

    def begin(self, serial: int) -> None:
        """Log the launches that follow as those of a new turn."""
        self._turns += 1
        recorder.want(self, self._wish)
        native.begin_turn(serial, self._stride, _is_suspect)

    def follow_autograd(self) -> None:
        """Tie backward launches to their forward lines. Call this only in a job that trains."""
        self.follows_autograd = True
        if not torch_private.compiles_autograd() and (layout := torch_private.autograd_layout()):
            native.follow_autograd(*layout)

    def count_anew(self, in_a_turn: bool = False) -> None:
        """Restart the count of launches, so that the next review leaves out untypical turns."""
        self._counted, self._turns = self.log.header, int(in_a_turn)

    def review(self, allowance: float) -> float:
        """Fit logging and markers to `allowance` seconds a turn, and return the seconds spent.

        The result covers the turns since the count was last restarted. Logging during a recording
        is left out: it happens in any case, and is charged to the recording.
        """
        before, now, turns = self._counted, self.log.header, max(1, self._turns)
        self.count_anew()
        launches_s = (now.launches - before.launches) * _LAUNCH_S
        every_marker_s = (now.suspects - before.suspects) * 2 * _MARKER_S
        spent = launches_s * (not recorder.is_on) + every_marker_s / self._stride
        if launches_s:
            self._launches_s = launches_s / turns
            self._stride = max(1, math.ceil(every_marker_s / turns / max(allowance, 1e-9)))
        self._wish = Wish.LAUNCH_LOG if self._launches_s <= allowance else Wish.NOTHING
        self.is_thinned |= self._stride > 1 or not self.is_logging
        return spent

    def close(self, gpu_idle: bool) -> None:
        global _shared
        recorder.leave(self)
        self._shared.users -= 1
        if not self._shared.users:
            _shared = None
            self._shared.close(gpu_idle)


def _is_suspect(symbol: bytes) -> bool:
    return kernel_names.is_suspect(symbol.decode(errors="replace"))
