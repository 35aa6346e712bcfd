"""Does the host write to pinned memory while its upload could still be queued?

The real upload is allowed to finish, and then its stream is delayed. Code that waits for the upload
waits for the delay too, so a change to the source while the delay runs would have spoilt it.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from syncguard.base import stacks, torch_private
from syncguard.detectors.dataloader.probe import WINDOW, Fields, Hit, Probe
from syncguard.findings import Site
from syncguard.state.batch import bits_of

_SAMPLES = 2048
_MAX_SOURCES = 16


@dataclass
class _Source:
    address: int
    sample: torch.Tensor
    uploaded: torch.Tensor
    released: torch.cuda.Event
    site: Site


class PinnedReuse(Probe):
    def __init__(self, seconds: float, find_writer: bool) -> None:
        super().__init__()
        self._seconds = seconds
        self._sources: list[_Source] = []
        self._delayed: set[torch.cuda.Stream] = set()
        self._arrivals = 0
        self._find_writer = find_writer
        self._last_line: stacks.Stack = ()

    def open(self) -> None:
        super().open()
        if self._find_writer and sys.gettrace() is None:
            self._taps.callback(sys.settrace, None)
            sys.settrace(self._on_trace_event)

    def after_upload(self, source: torch.Tensor, stream: torch.cuda.Stream) -> None:
        if len(self._sources) >= _MAX_SOURCES:
            return
        if stream not in self._delayed:
            if self.is_delaying:
                return  # its real upload may be waiting for the first delay
            self._delayed.add(stream)
            stream.synchronize()
            self.delay(stream, self._seconds)
        sample = _sample(source)
        site = stacks.site_of("uploaded", stacks.capture())
        released = stream.record_event()
        self._sources.append(_Source(source.data_ptr(), sample, sample.clone(), released, site))

    def before_upload(self) -> None:
        self._look()

    def leave(self, fields: Fields) -> None:
        self._look()

    def arrive(self, fields: Fields) -> None:
        self._arrivals += 1
        self._look()
        over = not self.is_delaying if self._sources else self._arrivals >= 2
        self.done |= over or self._arrivals >= WINDOW

    def _look(self) -> None:
        for source in self._sources:
            # In this order: a write after the delay has ended is allowed.
            if not torch.equal(source.sample, source.uploaded) and not source.released.query():
                sites: tuple[Site, ...] = (source.site,)
                if self._last_line:
                    sites += (stacks.site_of("written", self._last_line, lane="host"),)
                self.hit = Hit("early-host-write", "", sites, self._seconds, self._arrivals)
                self.done = True
                self.drain()
                return

    @torch_private.never_compiled
    def _on_trace_event(self, frame: FrameType, event: str, _: object) -> Any:
        if self.done or not stacks.runs_users_code(frame):
            return None
        if event != "call" and self._sources:
            self._safely(self._look)
            self._last_line = stacks.capture(frame.f_back if event == "return" else frame)
        return self._on_trace_event


def _sample(source: torch.Tensor) -> torch.Tensor:
    """An evenly spread view. A refill changes much of a buffer, so a part will show it."""
    flat = bits_of(source.as_strided((source.numel(),), (1,))).reshape(-1)
    return flat[:: max(1, len(flat) // _SAMPLES) | 1]
