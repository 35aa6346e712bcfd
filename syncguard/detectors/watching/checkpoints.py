"""Finds a checkpoint whose tensors change between the request for it and its being written.

Only a save on another thread than the loop's can be torn. Version counters show the change, so no
value is read and nothing waits for the GPU.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from syncguard.base import stacks, torch_private
from syncguard.base.process import is_replaying, process
from syncguard.detectors.watching import saves
from syncguard.detectors.watching.shared_patches import SharedPatches
from syncguard.findings import Finding
from syncguard.state import memory

_SAMPLES = 16  # of a state dict's tensors, since an average of the weights asks for one every step
_MOST_REQUESTS = 16
_FIX = """\
Copy the state before training goes on, and hand the copy to the saver:
state = {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}
Do the same for the optimizer's state, or wait for the save before the next step."""

_Versions = dict[int, int]
"""The version of each tensor, by its address."""


class _Request(NamedTuple):
    """One call of `Module.state_dict`, whose result shares its memory with the module."""

    state: weakref.ref[Any]
    versions: _Versions
    boundaries: int
    stack: stacks.Stack


class TornCheckpoints:
    """Watches from its creation until it is closed."""

    def __init__(self) -> None:
        self.boundaries = 0
        """Counts the starts and ends of steps. A change with none around it is not training's."""
        self._loop_thread = threading.get_ident()
        self._requests: list[_Request] = []
        self._findings: deque[Finding] = deque(maxlen=_MOST_REQUESTS)
        saves.listeners.add(self)
        _state_dicts.add(self)

    def close(self) -> None:
        saves.listeners.remove(self)
        _state_dicts.remove(self)

    def take_findings(self) -> list[Finding]:
        return [self._findings.popleft() for _ in range(len(self._findings))]

    def note_request(self, state: Mapping[str, object]) -> None:
        values = list(state.values())
        versions = _versions_of(values[:: -(len(values) // _SAMPLES + 1)])
        kept = [each for each in self._requests if each.state() is not None]
        request = _Request(weakref.ref(state), versions, self.boundaries, stacks.capture())
        self._requests = [*kept[-_MOST_REQUESTS:], request]

    @contextmanager
    def saving(self, saved: object) -> Iterator[None]:
        parts, request, versions, is_reported = [], None, {}, False
        boundaries = self.boundaries
        if threading.get_ident() != self._loop_thread:
            with suppress(Exception):  # whatever a checkpoint holds, its save must go on
                parts = saves.parts_of(saved)
                versions = _versions_of([value for _, value in parts])
                request = self._take_request({id(value) for _, value in parts})
                if request is not None and request.boundaries < boundaries:
                    is_reported = self._compare(parts, request.versions, request)
        yield
        if not is_reported and boundaries < self.boundaries:
            with suppress(Exception):
                self._compare(parts, versions, request)

    def _take_request(self, saved_ids: set[int]) -> _Request | None:
        """A state dict that is saved a second time is kept as a live view on purpose."""
        alive = [each for each in self._requests if each.state() is not None]
        self._requests = [each for each in alive if id(each.state()) not in saved_ids]
        return next((each for each in alive if id(each.state()) in saved_ids), None)

    def _compare(
        self, parts: list[tuple[str, object]], before: _Versions, request: _Request | None
    ) -> bool:
        """Reports the tensors that have changed since `before`, and returns whether any has."""
        changed = [
            name
            for name, value in parts
            for address, version in _versions_of([value]).items()
            if version > before.get(address, version)
        ]
        if not changed or process.one_check.locked():  # a replay's changes are undone
            return False
        sites = [stacks.site_of("requested", request.stack)] if request else []
        sites.append(stacks.site_of("saved", stacks.capture()))
        finding = Finding(
            kind="torn-checkpoint",
            message="Training changes a checkpoint's tensors before another thread has saved them.",
            fix=_FIX,
            sites=tuple(sites),
            evidence={"values": changed[:_SAMPLES], "value_count": len(changed)},
        )
        self._findings.append(finding)
        return True


def _versions_of(values: list[object]) -> _Versions:
    versions: _Versions = {}
    for each in values:
        if isinstance(each, torch.Tensor) and memory.is_dense(each) and each.numel():
            address, version = each.data_ptr(), torch_private.version(each) or 0
            versions[address] = max(versions.get(address, 0), version)  # aliases may differ
    return versions


def _noting_requests(state_dict: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(state_dict)
    def noting(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = state_dict(module, *args, **kwargs)
        if args or kwargs.get("destination") is not None:  # a child's part of it
            return state
        if not (torch.compiler.is_compiling() or is_replaying()):
            for watcher in _state_dicts.users:
                with suppress(Exception):  # a hook may have made anything of it
                    watcher.note_request(state)
        return state

    return noting


_state_dicts: SharedPatches[TornCheckpoints] = SharedPatches(
    {(torch.nn.Module, "state_dict"): _noting_requests}
)
