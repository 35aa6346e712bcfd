"""Is a batch's memory refilled while its step could still be reading it?

Once the real step has finished, a delay and then a shadow copy are queued where its last read
was. A loader that waits for the step waits for those too. No reference to the batch is kept,
since freeing it is one way to lose it.
"""

from __future__ import annotations

import time
from dataclasses import dataclass

import torch

from syncguard.cuda import streams
from syncguard.detectors.dataloader.probe import WINDOW, Fields, Hit, Probe, delay_for
from syncguard.findings import Site
from syncguard.state import memory
from syncguard.state.batch import same_bits

_WRITE_LATENCY_S = 0.005
_SLOWEST_BYTES_PER_S = 4e9


@dataclass
class _Watched:
    path: str
    address: int
    in_place: torch.Tensor
    control: torch.Tensor
    """The same read, but waited for before the loader ran again."""
    late: torch.Tensor


class Overwritten(Probe):
    def __init__(
        self, paths: frozenset[str], step_seconds: float, reach: int, may_sync: bool
    ) -> None:
        """`may_sync`: no replay has shown whether the step syncs, which makes reuse correct."""
        super().__init__()
        self._may_sync = may_sync
        self._paths, self._step_seconds, self._reach = paths, step_seconds, reach
        self._watched: list[_Watched] = []
        self._own_stream = torch.cuda.Stream(priority=-1)  # a pool that loaders seldom draw from
        self._arrivals = 0
        self._patience_s = _WRITE_LATENCY_S

    def open(self) -> None:
        super().open()
        if self._may_sync:
            self.delay(self.main, delay_for(2, self._step_seconds))

    def leave(self, fields: Fields) -> None:
        if self._watched:
            return
        if self._may_sync and not self.is_delaying:  # the step has waited for that first delay
            self.done = True
            return
        self._watched = [_watch(path, fields[path]) for path in fields if path in self._paths]
        self.main.synchronize()
        if not self._watched or self._changed():  # also loads the kernels, which would sync later
            self.done = True
            return
        self._patience_s += sum(w.control.nbytes for w in self._watched) / _SLOWEST_BYTES_PER_S
        self.delay(self.main, delay_for(self._reach, self._step_seconds + self._patience_s))
        for watched in self._watched:
            watched.late.copy_(watched.in_place)

    def arrive(self, fields: Fields) -> None:
        """Ends at the first change, before a real step is queued whose batch could be next."""
        self._arrivals += 1
        self._let_the_loader_write()
        addresses = {tensor.data_ptr() for tensor in fields.values()}
        came_round = all(watched.address in addresses for watched in self._watched)
        # The memory may have gone back to CUDA, but not while the delay is still running.
        if self.is_delaying and not (self._changed() or came_round or self._arrivals >= WINDOW):
            return
        self.done = True
        self.main.synchronize()
        for watched in self._watched:
            if not same_bits(watched.late, watched.control):
                sites: tuple[Site, ...] = tuple(self.loader_streams.values())[:1]
                kind = "batch-overwritten"
                self.hit = Hit(kind, watched.path, sites, self.delayed_s, self._arrivals)
                return

    def _let_the_loader_write(self) -> None:
        deadline = time.perf_counter() + self._patience_s
        for stream in list(self.loader_streams):
            while not stream.query() and time.perf_counter() < deadline:
                time.sleep(1e-4)

    def _changed(self) -> bool:
        self._inside.now = True  # this is not one of the loader's streams
        try:
            with torch.cuda.stream(self._own_stream):
                return not all(same_bits(w.in_place, w.control) for w in self._watched)
        finally:
            self._inside.now = False


def _watch(path: str, tensor: torch.Tensor) -> _Watched:
    (span,) = memory.spans_of([tensor]).values()
    raw = streams.bytes_at(span.storage.data_ptr() + span.start, span.stop - span.start)
    in_place = memory.view_like(tensor, span, raw)
    control = in_place.clone()
    return _Watched(path, tensor.data_ptr(), in_place, control, control.clone().copy_(in_place))
