"""The probe that comes first. It delays nothing, and finds out which others are worth running."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from syncguard.base import stacks, torch_private
from syncguard.base.patching import patched
from syncguard.cuda.dispatch import EXPLICIT_SYNCS
from syncguard.detectors.dataloader.probe import Fields, Probe

_ORDERING = (
    *EXPLICIT_SYNCS,
    torch_private.SET_STREAM,
    (torch.cuda.Event, "record"),
    (torch.cuda.Event, "wait"),
)


class Discovery(Probe):
    """Notes whether the loader keeps its pinned memory, and whether the step uses streams."""

    delays_streams = False

    def __init__(self, watches_step: bool) -> None:
        """`watches_step`: the step cannot be replayed, so what it does is seen in real steps."""
        super().__init__()
        self._sources: list[weakref.ref[torch.UntypedStorage]] = []
        self._arrivals = 0
        self._watches_step, self._orders = watches_step, False
        self._running_step = True
        """Only the first step is watched, before the guard has work of its own to do."""

    def open(self) -> None:
        super().open()
        for owner, name in _ORDERING if self._watches_step else ():
            self._taps.enter_context(patched(owner, name, self._noting(getattr(owner, name))))

    def _noting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @torch_private.never_compiled
        def noting(*args: Any, **kwargs: Any) -> Any:
            if self._running_step and self.on_step_thread() and not stacks.called_by_sharding():
                self._orders = True
            return function(*args, **kwargs)

        return noting

    def after_upload(self, source: torch.Tensor, stream: torch.cuda.Stream) -> None:
        if not self._arrivals:
            self._sources.append(weakref.ref(source.untyped_storage()))

    def leave(self, fields: Fields) -> None:
        self._running_step = False

    def arrive(self, fields: Fields) -> None:
        self._arrivals += 1
        self.done = self._arrivals == 2

    @property
    def keeps_pinned_memory(self) -> bool:
        return any(source() is not None for source in self._sources)

    @property
    def step_is_plain(self) -> bool:
        """It keeps to one stream, so a delay cannot make it race, and it waits for no loader."""
        return not (self._orders or self._downloading)
