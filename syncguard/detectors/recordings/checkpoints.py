"""Finds a torn checkpoint: one whose tensors change after `state_dict` and before they are saved.

Only a save on another thread or in a forked process can be torn. On a thread, version counters show
the change, so no value is read and nothing waits for the GPU. They do not show who made it, so the
finding waits while the next steps are traced for the line that changes the same tensor again.

A forked process is held only to what changes during its `torch.save`. A change since the fork
proves nothing: memory is shared so that such a process can be told later to save the latest values.
"""

from __future__ import annotations

import functools
import inspect
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from syncguard.base import stacks, torch_private
from syncguard.base.process import is_replaying, process
from syncguard.base.stacks import Stack
from syncguard.detectors.recordings import forked_writers, handover, saves
from syncguard.detectors.recordings.shared_patches import SharedPatches
from syncguard.detectors.recordings.write_tracer import WriteTracer
from syncguard.findings import Finding
from syncguard.state import memory

_SAMPLES = 16
"""The comparisons at each step's start and end look at no more than this many tensors. They must be
cheap, since an EMA asks for a state dict at every step.
"""
_MOST_KEPT = 16
_HANDED_OVER_WITHIN = 3
"""The other threads are watched for this many starts and ends of steps after a state dict is made.
That spans a whole step, in which a thread that was handed the state dict wakes up.
"""
_TRACED_STEPS = 16
"""The line that changes a torn checkpoint's tensor is looked for in this many steps. With gradient
accumulation, most steps change no weight.
"""
_MESSAGE = "Training changes a checkpoint's tensors before another {} has saved them."
_NO_WRITE = "The line that changes them was not seen: it did not run again, or could not be traced."
_FIX = """\
Copy the state before training goes on, and hand the copy to the saver:
state = {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}
Do the same for the optimizer's state, or wait for the save before the next step."""

_Tensors = list[tuple[str, torch.Tensor]]
_Marks = dict[int, int]
"""This maps each tensor's address to its version, or in a forked process to a hash of its bytes."""


class _Request(NamedTuple):
    """A `_Request` is one call of `Module.state_dict`, whose result shares the module's memory."""

    state: weakref.ref[Any]
    boundaries: int
    stack: Stack
    threads: handover.Places
    """These are the stacks of the other threads when the state dict was made."""
    sightings: list[tuple[handover.Places, _Marks]]
    """This holds the other threads' stacks and a sample of the tensors' versions, at each of the
    next few starts and ends of steps.
    """

    def note_boundary(self) -> None:
        if (state := self.state()) is not None and (threads := handover.places_of_others()):
            self.sightings.append((threads, _sampled_versions(state)))

    def versions_when_handed_over(self) -> _Marks:
        """Return the tensors' versions when this thread was first seen heading for its save."""
        thread, save = threading.current_thread(), handover.place_of(inspect.currentframe())
        at_request = self.threads.get(thread, ())
        earliest: _Marks = {}
        for threads, versions in reversed(self.sightings):
            if not handover.was_on_its_way(at_request, threads.get(thread, ()), save):
                break
            earliest = versions
        return earliest


@dataclass(eq=False)
class _Save:
    """A `_Save` is one running call of `torch.save`, outside the loop's thread."""

    tensors: _Tensors
    marks: _Marks
    boundaries: int
    stack: Stack
    request: _Request | None
    is_reported: bool = False


class _Tear(NamedTuple):
    """A `_Tear` describes a checkpoint that changed before it was saved, and awaits its finding."""

    saver: str
    requested: Stack
    saved: Stack
    names: list[str]
    changed: int
    aliases: Callable[[], list[torch.Tensor]]
    """This function returns the tensors whose writes to trace. They all share the memory of one
    saved tensor that changed.
    """


class TornCheckpoints:
    """This object watches `state_dict` and `torch.save` for checkpoints that change before saving.

    It does so from its creation until it is closed. A *boundary* is the start or the end of a step.
    A change with no boundary around it is not training's.
    """

    def __init__(self) -> None:
        self._loop_thread = threading.get_ident()
        self._channel = forked_writers.ForkChannel()
        self._requests: list[_Request] = []
        self._saves: set[_Save] = set()
        self._tears: deque[_Tear] = deque()
        self._reported: set[tuple[Stack, Stack]] = set()
        self._tracer: WriteTracer | None = None
        self._traced_steps = 0
        saves.listeners.add(self)
        _state_dicts.add(self)

    def close(self) -> None:
        self._stop_tracing()
        saves.listeners.remove(self)
        _state_dicts.remove(self)

    def note_boundary(self) -> None:
        """Count a step's start or end, and look for changes to tensors that are being saved."""
        for request in self._requests:
            if self._channel.boundaries - request.boundaries < _HANDED_OVER_WITHIN:
                with suppress(Exception):
                    request.note_boundary()
        self._channel.count_boundary()
        for save in self._saves.copy():
            with suppress(Exception):  # whatever a checkpoint holds, training must go on
                if not save.is_reported and self._changed(_sample_of(save.tensors), save.marks):
                    self._compare(save, save.marks)

    def take_findings(self, is_last: bool = False) -> list[Finding]:
        """Return the findings that are complete, or at a loop's end all of them.

        Call this just before each real step, since it may start tracing that step.
        """
        if (message := self._channel.receive()) is not None:
            self._hold(_tear_in(message))
        findings = []
        while self._tears and (is_last or not self._traces_next_step()):
            findings.append(_finding(self._tears.popleft(), self._stop_tracing()))
        return findings

    def _traces_next_step(self) -> bool:
        """Trace the next step for the line that changes the oldest torn checkpoint's tensor.

        Return False if that line has been found, or the search is given up.
        """
        if self._tracer is None:
            self._tracer, self._traced_steps = WriteTracer(self._tears[0].aliases()), 0
        self._traced_steps += 1
        is_over = self._tracer.stack or self._traced_steps > _TRACED_STEPS
        return not is_over and self._tracer.start()

    def _stop_tracing(self) -> Stack:
        """Stop the tracer, and return the stack of the write if it has seen one."""
        tracer, self._tracer = self._tracer, None
        if tracer is None:
            return ()
        tracer.stop()
        return tracer.stack

    def note_request(self, state: Mapping[str, object]) -> None:
        """Remember where and when a state dict was made."""
        boundaries, threads = self._channel.boundaries, handover.places_of_others()
        request = _Request(weakref.ref(state), boundaries, stacks.capture(), threads, [])
        alive = [earlier for earlier in self._requests if earlier.state() is not None]
        self._requests = [*alive[-_MOST_KEPT:], request]

    @contextmanager
    def saving(self, saved: object) -> Iterator[None]:
        save = None
        if threading.get_ident() != self._loop_thread or self._channel.is_in_child:
            with suppress(Exception):  # whatever a checkpoint holds, its save must go on
                self._saves.add(save := self._start_save(saved))
        try:
            yield
        finally:
            self._saves.discard(save)
        if save and not save.is_reported and save.boundaries < self._channel.boundaries:
            with suppress(Exception):
                self._compare(save, save.marks)

    def _start_save(self, saved: object) -> _Save:
        boundaries, parts = self._channel.boundaries, saves.parts_of(saved)
        tensors, request = _dense(parts), self._take_request({id(value) for _, value in parts})
        save = _Save(tensors, self._marks_of(tensors), boundaries, stacks.capture(), request)
        if request and not self._channel.is_in_child:
            with suppress(SyntaxError):  # a file on the thread's stack is no longer as it was run
                self._compare(save, request.versions_when_handed_over())
        return save

    def _take_request(self, saved_ids: set[int]) -> _Request | None:
        """Return the record of the `state_dict` call whose result is being saved, and forget it.

        A state dict that is saved a second time is kept as a live view on purpose.
        """
        alive = [request for request in self._requests if request.state() is not None]
        self._requests = [request for request in alive if id(request.state()) not in saved_ids]
        return next((request for request in alive if id(request.state()) in saved_ids), None)

    def _marks_of(self, tensors: _Tensors) -> _Marks:
        if not self._channel.is_in_child:
            return _versions_of(tensors)
        return {tensor.data_ptr(): forked_writers.hash_of_shared(tensor) for _, tensor in tensors}

    def _changed(self, tensors: _Tensors, before: _Marks) -> _Tensors:
        """Return the tensors whose versions (hashes, in a forked process) differ from `before`."""
        if self._channel.is_in_child:
            now = self._marks_of(tensors)
            return [pair for pair in tensors if now[at := pair[1].data_ptr()] != before[at]]
        return [pair for pair in tensors if _is_newer(pair[1], before)]

    def _compare(self, save: _Save, before: _Marks) -> None:
        """Queue a torn checkpoint's report if a save's tensors have changed since `before`."""
        changed = self._changed(save.tensors, before)
        if not changed or process.one_check.locked():  # a replay's changes are undone
            return
        save.is_reported = True
        names, requested = [name for name, _ in changed[:_SAMPLES]], save.request
        # A weight's write says more than that of a counter, such as BatchNorm's.
        traced = max((tensor for _, tensor in changed), key=torch.is_floating_point)
        stack = requested.stack if requested else ()
        tear = _Tear("thread", stack, save.stack, names, len(changed), lambda: [traced])
        if self._channel.is_in_child:
            self._channel.send(_message_for(tear, traced.data_ptr()))
        else:
            self._hold(tear)

    def _hold(self, tear: _Tear) -> None:
        """Queue a torn checkpoint's report, unless one with the same two stacks came before."""
        if (key := (tear.requested, tear.saved)) not in self._reported:
            self._reported.add(key)
            self._tears.append(tear)


def _finding(tear: _Tear, write: Stack) -> Finding:
    sites = [stacks.site_of("requested", tear.requested)] if tear.requested else []
    callers = [frame for frame in tear.saved if frame.file != torch_private.SERIALIZATION_FILE]
    sites.append(stacks.site_of("saved", callers or tear.saved))
    evidence: dict[str, Any] = {"values": tear.names, "value_count": tear.changed}
    if write:
        sites.append(stacks.site_of("changed", write))
    else:
        evidence["notes"] = [_NO_WRITE]
    return Finding(
        kind="torn-checkpoint",
        message=_MESSAGE.format(tear.saver),
        fix=_FIX,
        sites=tuple(sites),
        evidence=evidence,
    )


def _message_for(tear: _Tear, address: int) -> dict[str, Any]:
    """Return the JSON message by which a forked process tells its parent of a torn checkpoint.

    `address` identifies the changed tensor, since both processes have it at the same address.
    """
    places = {"requested": stacks.to_rows(tear.requested), "saved": stacks.to_rows(tear.saved)}
    return {**places, "names": tear.names, "changed": tear.changed, "address": address}


def _tear_in(message: dict[str, Any]) -> _Tear:
    requested, saved = stacks.from_rows(message["requested"]), stacks.from_rows(message["saved"])
    aliases = functools.partial(forked_writers.shared_tensors_at, message["address"])
    return _Tear("process", requested, saved, message["names"], message["changed"], aliases)


def _sample_of(items: list[Any]) -> list[Any]:
    return items[:: -(len(items) // _SAMPLES + 1)]


def _dense(parts: list[tuple[str, object]]) -> _Tensors:
    """Return those of the (name, value) pairs whose value is a dense tensor that is not empty."""
    return [
        (name, value)
        for name, value in parts
        if isinstance(value, torch.Tensor) and memory.is_dense(value) and value.numel()
    ]


def _versions_of(tensors: _Tensors) -> _Marks:
    versions: _Marks = {}
    for _, tensor in tensors:
        address, version = tensor.data_ptr(), torch_private.version(tensor) or 0
        versions[address] = max(versions.get(address, 0), version)  # aliases may differ
    return versions


def _sampled_versions(state: Mapping[str, object]) -> _Marks:
    return _versions_of(_dense(_sample_of(list(state.items()))))


def _is_newer(tensor: torch.Tensor, versions: _Marks) -> bool:
    version = torch_private.version(tensor) or 0
    return version > versions.get(tensor.data_ptr(), version)


def _noting_requests(state_dict: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(state_dict)
    def noting(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = state_dict(module, *args, **kwargs)
        if args or kwargs.get("destination") is not None:  # a child module's part of it
            return state
        if not (torch.compiler.is_compiling() or is_replaying()):
            for listener in _state_dicts.users:
                with suppress(Exception):  # a hook may have made anything of it
                    listener.note_request(state)
        return state

    return noting


_state_dicts: SharedPatches[TornCheckpoints] = SharedPatches(
    {(torch.nn.Module, "state_dict"): _noting_requests}
)
