"""Extends the snapshot during a replay, just before the step touches state that is not saved."""

from __future__ import annotations

import functools
import gc
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any, NoReturn

import numpy as np
import torch

from syncguard.base import stacks, torch_private
from syncguard.base.errors import CannotReplay
from syncguard.base.process import own_work, replaying
from syncguard.cuda import health
from syncguard.replay import calls
from syncguard.replay.breakpoints import Breakpoints
from syncguard.replay.threads import HeldThreads
from syncguard.state import references, stop_types
from syncguard.state.bytecode import names_in
from syncguard.state.gates import AttributeGate, CallGate, Gate, LoadGate
from syncguard.state.obstacles import Obstacle
from syncguard.state.snapshot import Snapshot

_NAMES_ALL_ATTRIBUTES = frozenset(("vars", "__dict__"))
_LENGTH_DEPTH = 3
_RUNS_A_GRAPH = torch.cuda.CUDAGraph.replay.__code__


class LateState:
    """`LateState` adds state to the snapshot in a replay, just before the step first uses it."""

    def __init__(self, snapshot: Snapshot, threads: HeldThreads) -> None:
        self.snapshot, self.graph, self._threads = snapshot, snapshot.graph, threads
        self.seconds = 0.0
        """The latest replay spent this many seconds finding and saving state."""
        self.breakpoints = Breakpoints()
        self._attributes: ExitStack | None = None
        self._shields, self._shielded = ExitStack(), 0
        self._known_locks = len(self.graph.locks)
        self._refuse: Callable[[CannotReplay], NoReturn]
        self._nested: set[int] = set()

    @contextmanager
    def guarding_gates(self, refuse: Callable[[CannotReplay], NoReturn]) -> Iterator[None]:
        """Intercept reads of gated attributes in one replay. Calling `refuse` gives it up."""
        self._refuse, self._shielded = refuse, 0
        try:
            self.resume()
            yield
        finally:
            self.suspend()
            self._shields.close()
            del self._refuse  # a cycle would keep the snapshot alive

    def suspend(self) -> None:
        """Stop intercepting attribute reads, by taking the guard's descriptors off the classes.

        Neither a walk of the object graph nor a compiler may see those descriptors.
        """
        if self._attributes is not None:
            self._attributes.close()
            self._attributes = None

    def resume(self) -> None:
        """Intercept attribute reads again, and enter any of the graph's `shields` that are new.

        A shield is a context that keeps a replay from changing state that is not saved.
        """
        if self._attributes is None:
            for shield in self.graph.shields[self._shielded :]:
                self._shields.enter_context(shield())
            self._shielded = len(self.graph.shields)
            self._attributes = self.graph.gates.intercepting_attributes(self._read)

    def entered(self, frame: FrameType) -> None:
        """Open a function's gates and save the state it uses, at its first call in the check."""
        code, module, graph = frame.f_code, calls.module_of(frame), self.graph
        graph.gates.open([CallGate(id(code))])
        if code is _RUNS_A_GRAPH:  # it writes to tensors that Python does not touch
            self._extend(lambda value: isinstance(value, torch.Tensor | np.ndarray | list | dict))
        elif module == torch_private.COMPILED_CALL_MODULE and code.co_name.startswith("compile"):
            graph.gates.open_all(CallGate, LoadGate, str)
            self._extend()
        elif CallGate(id(code)) in graph.gates.shut:
            self._extend()
        self.follow(frame)

    def follow(self, frame: FrameType) -> None:
        """Save the values that a running function's bytecode refers to.

        A breakpoint is set at each instruction that would load a refused value or update a saved
        set.
        """
        code, module, graph = frame.f_code, calls.module_of(frame), self.graph
        is_users = stacks.runs_users_code(frame)
        is_checked = stop_types.is_standard(module) or stop_types.in_packages(
            module, references.CHECKED_BY_CALL
        )
        if is_checked and not is_users:
            return
        started = time.perf_counter()
        if is_users:
            self._find_closure(code)
        has_state = is_users or stop_types.is_unknown_library(module)
        cells = frame.f_locals if code.co_freevars else {}
        places = references.follow(graph, code, frame.f_globals, cells, has_state)
        graph.gates.name(places)
        opens_all = is_users and not _NAMES_ALL_ATTRIBUTES.isdisjoint(code.co_names)
        if opens_all:
            graph.gates.open_all(AttributeGate)
        self.seconds += time.perf_counter() - started
        if opens_all or graph.has_pending or not graph.gates.shut.isdisjoint(places):
            self._extend()
        for gate in graph.gates.shut.intersection(places):
            for place in places[gate]:
                self.breakpoints.add(code, place, functools.partial(self._open, gate))
        graph.gates.open(places.keys() - graph.gates.shut)
        for name, augmented in names_in(code).augmented.items() if has_state else ():
            keys = [
                key for key, saved in graph.sets.items() if f".{saved.path}".endswith(f".{name}")
            ]
            for key, place in itertools.product(keys, augmented):
                on_update = functools.partial(self.changes_set, key, "update")
                self.breakpoints.add(code, place, on_update)

    def _find_closure(self, code: CodeType) -> None:
        """Add a running function to the object graph, if its closure is not there yet."""
        is_known = id(code) in self.graph.functions or id(code) in self._nested
        self._nested.update(id(each) for each in code.co_consts if isinstance(each, CodeType))
        if set(code.co_freevars) - {"__class__"} and not is_known:
            for function in gc.get_referrers(code):  # a hook that only C++ holds, say
                if isinstance(function, FunctionType):
                    self.graph.add(code.co_name, function)

    def _open(self, gate: Gate) -> None:
        self.graph.gates.open([gate])
        self._extend()

    def changes_set(self, key: int, method: str) -> None:
        """Give the replay up if a method would change a set in a way that cannot be undone.

        `key` is the id of the set.
        """
        if (saved := self.graph.sets.get(key)) is not None and not saved.survives(method):
            self.meet(Obstacle("changes a set whose order cannot be put back", saved.path))

    def meet(self, obstacle: Obstacle, frame: FrameType | None = None) -> NoReturn:
        """Give the replay up, with a message that describes the obstacle and how to avoid it."""
        self._refuse(self.graph.refusal([obstacle], calls.place_in_step(frame)))

    def got(self, path: str, value: Any) -> None:
        """Save a value that a property, a cache or an import is about to hand to the step."""
        self.graph.add(path, value)
        if self.graph.has_pending:
            self._extend()

    @own_work
    def _read(self, gate: AttributeGate) -> None:
        """Open the gate of an attribute that is being read, unless a `__len__` is reading it."""
        callers = itertools.islice(stacks.frames(sys._getframe()), _LENGTH_DEPTH)
        if all(frame.f_code.co_name != "__len__" for frame in callers):
            self._open(gate)

    def _extend(self, wanted: Callable[[Any], bool] | None = None) -> None:
        """Visit and save newly reachable values, and the parked values that `wanted` accepts."""
        started, graph = time.perf_counter(), self.graph
        self.suspend()
        try:
            with replaying(False):
                if graph.finish(wanted).gates.met:
                    raise graph.refusal(graph.gates.met, calls.place_in_step())
                locks, self._known_locks = graph.locks[self._known_locks :], len(graph.locks)
                self._threads.refuse_if_taken(locks)
                if self.snapshot.is_behind:
                    self._save()
        except CannotReplay as refusal:
            self._refuse(refusal)
        except Exception as error:  # the step must not take it for one of its own
            self._refuse(CannotReplay(f"its state could not be saved ({type(error).__name__})"))
        finally:
            self.resume()
            self.seconds += time.perf_counter() - started

    def _save(self) -> None:
        """Extend the snapshot on a helper thread, where the step's torch modes do not apply."""
        device = self.snapshot.device
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise CannotReplay("the step captures a CUDA graph")
        if not health.becomes_idle(device):
            raise CannotReplay(health.NOT_IDLE, health.NOT_IDLE_WAY_OUT)
        health.on_helper_thread(self.snapshot.extend, device).result()
        health.becomes_idle(self.snapshot.device)
