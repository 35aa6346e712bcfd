"""What all probes share: a view of uploads and streams, and care not to corrupt a real step."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from syncguard.base import stacks, torch_private
from syncguard.base.patching import patched
from syncguard.cuda import streams
from syncguard.cuda.bounds import Arguments
from syncguard.cuda.kernel_overrides import Kernel, Overrides
from syncguard.findings import Site
from syncguard.replay.plan import QUEUE_DEPTH
from syncguard.state import memory

Fields = Mapping[str, torch.Tensor]
WINDOW = 8
"""How many steps a probe may span, and so how deep a ring it can see into."""


@dataclass(frozen=True)
class Hit:
    kind: str
    field: str
    sites: tuple[Site, ...]
    delay_s: float
    steps: int = 0
    """How many batches later it happened."""


def steps_ahead(launches_per_step: int) -> int:
    """How far the host gets while a stream is delayed: it stops when the launch queue is full."""
    return min(WINDOW, 1 + math.ceil(QUEUE_DEPTH / max(1, launches_per_step)))


def delay_for(steps: int, step_seconds: float) -> float:
    return min(max(1.5 * steps * (step_seconds + 0.005), 0.04), 1.5)


class Probe:
    """One test of the loader, over several real steps. It sets `done`, and `hit` on a bug."""

    delays_streams = True
    """Whether a check, which syncs, would spoil it."""

    def __init__(self) -> None:
        self.main = torch.cuda.current_stream()
        self.done = False
        self.hit: Hit | None = None
        self.delayed_s = 0.0
        self.in_step = True
        self.loader_streams: dict[torch.cuda.Stream, Site] = {}
        self._thread = threading.get_ident()
        self._taps = ExitStack()
        self._delays: list[torch.cuda.Event] = []
        self._downloading = False
        self._inside = threading.local()
        self.error: Exception | None = None

    def open(self) -> None:
        """Called as a step arrives."""
        torch.cuda.synchronize()
        owner, name = torch_private.SET_STREAM
        self._taps.enter_context(patched(owner, name, self._switching(getattr(owner, name))))
        self._taps.callback(Overrides(self._copy, ["copy_"]).close)

    def arrive(self, fields: Fields) -> None:
        """A batch has been fetched, and its step is not yet queued."""

    def leave(self, fields: Fields) -> None:
        """The step has been queued."""

    def close(self, wait: bool) -> None:
        self.done = True
        try:
            if wait:
                self.drain()
        finally:
            self._taps.close()

    def delay(self, stream: torch.cuda.Stream, seconds: float) -> None:
        streams.delay(stream, seconds)
        self._delays.append(stream.record_event())
        self.delayed_s = max(self.delayed_s, seconds)

    @property
    def is_delaying(self) -> bool:
        return not all(event.query() for event in self._delays)

    def drain(self) -> None:
        for event in self._delays:
            event.synchronize()

    def on_loader_stream(self, stream: torch.cuda.Stream) -> None:
        """The loader is about to queue work on a stream of its own."""

    def before_upload(self) -> None:
        pass

    def after_upload(self, source: torch.Tensor, stream: torch.cuda.Stream) -> None:
        """An upload from pinned memory has been queued, and the host runs on."""

    def _switching(self, set_stream: Any) -> Any:
        @torch_private.never_compiled
        def switching(*args: Any, **kwargs: Any) -> None:
            set_stream(*args, **kwargs)
            self._safely(self._note_stream)

        return switching

    def _safely(self, action: Any, *args: Any) -> None:
        """This runs inside the user's own calls, which must not get the guard's errors."""
        if self.done or getattr(self._inside, "now", False):
            return
        self._inside.now = True
        try:
            if not torch.cuda.is_current_stream_capturing():
                action(*args)
        except Exception as error:
            self.error, self.done = error, True
        finally:
            self._inside.now = False

    def on_step_thread(self) -> bool:
        return self.in_step and (
            threading.get_ident() == self._thread or torch_private.in_backward()
        )

    def _note_stream(self) -> None:
        stream = torch.cuda.current_stream()
        if not self.on_step_thread() and stream != self.main and stream.device == self.main.device:
            if stream not in self.loader_streams:
                self.loader_streams[stream] = stacks.site_of("filled", stacks.capture())
            self.on_loader_stream(stream)

    def _copy(self, _: str, args: Arguments, kernel: Kernel) -> Any:
        target, source, runs_on = args[0], args[1], len(args) > 2 and args[2]
        if source.is_cuda == target.is_cuda:
            return kernel(*args)
        if source.is_cuda:
            self._downloading |= bool(runs_on)
            return kernel(*args)
        self._safely(self._note_stream)
        direct = bool(runs_on) and _uploads_directly(target, source)
        if direct:
            self._safely(self.before_upload)
        result = kernel(target, self._shielded(source) if direct else source, *args[2:])
        if direct:
            self._safely(self.after_upload, source, torch.cuda.current_stream(target.device))
        else:
            self._safely(self._note_stream)  # a blocking upload has outlasted the delay
        return result

    def _shielded(self, source: torch.Tensor) -> torch.Tensor:
        """An upload that waits behind our delay must not see later writes to its source."""
        if not self.is_delaying or torch.cuda.is_current_stream_capturing():
            return source
        if self._downloading:  # the source may itself be waiting to be filled
            self.drain()
            self.done = True
            return source
        return torch.empty_like(source, pin_memory=True).copy_(source)


def _uploads_directly(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Otherwise torch uploads a temporary copy, and the source is free at once."""
    if not (memory.is_dense(source) and source.numel() and source.is_pinned()):
        return False
    alike = (target.dtype, target.shape) == (source.dtype, source.shape)
    return alike and memory.fills_extent(source)
