"""Extends the snapshot during a replay, just before the step touches what it does not hold yet."""

from __future__ import annotations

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
from syncguard.state import stop_types
from syncguard.state.bytecode import names_in
from syncguard.state.gates import Attribute, Call
from syncguard.state.snapshot import Snapshot

_NAMES_ALL_ATTRIBUTES = frozenset(("vars", "__dict__"))
_LENGTH_DEPTH = 3
_RUNS_A_GRAPH = torch.cuda.CUDAGraph.replay.__code__


class LateState:
    """Saves state that a replay reaches only as it runs."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self.graph = snapshot, snapshot.graph
        self.seconds = 0.0
        """Spent in the latest replay."""
        self._attributes: ExitStack | None = None
        self._shields, self._shielded = ExitStack(), 0
        self._refuse: Callable[[CannotReplay], NoReturn]
        self._nested: set[int] = set()

    @contextmanager
    def watching(self, refuse: Callable[[CannotReplay], NoReturn]) -> Iterator[None]:
        """For one replay."""
        self._refuse, self._shielded, self.seconds = refuse, 0, 0.0
        try:
            self.resume()
            yield
        finally:
            self.suspend()
            self._shields.close()
            del self._refuse  # a cycle would keep the snapshot alive

    def suspend(self) -> None:
        """Neither the graph nor torch.compile may see the classes with the guard's descriptors."""
        if self._attributes is not None:
            self._attributes.close()
            self._attributes = None

    def resume(self) -> None:
        if self._attributes is None:
            for shield in self.graph.shields[self._shielded :]:
                self._shields.enter_context(shield())
            self._shielded = len(self.graph.shields)
            self._attributes = self.graph.gates.watching_attributes(self._read)

    def entered(self, frame: FrameType) -> None:
        """The check's first call of this code is about to run."""
        code, module, graph = frame.f_code, frame.f_globals.get("__name__"), self.graph
        graph.gates.open([Call(id(code))])
        is_users = stacks.runs_users_code(frame)
        if code is _RUNS_A_GRAPH:  # it writes to tensors that Python does not touch
            self._extend(lambda value: isinstance(value, torch.Tensor | np.ndarray | list | dict))
        elif is_users or stop_types.is_unknown_library(module):
            self._follow(frame, is_users)
        elif module == torch_private.COMPILED_CALL_MODULE and code.co_name.startswith("compile"):
            graph.gates.open_all(Call, str)
            self._extend()
        elif Call(id(code)) in graph.gates.shut:
            self._extend()

    def _follow(self, frame: FrameType, is_users: bool) -> None:
        code, graph = frame.f_code, self.graph
        attributes = names_in(code).attributes
        graph.gates.open(attributes)
        if is_users and not _NAMES_ALL_ATTRIBUTES.isdisjoint(code.co_names):
            graph.gates.open_all(Attribute)
        is_known = id(code) in graph.functions or id(code) in self._nested
        self._nested.update(id(each) for each in code.co_consts if isinstance(each, CodeType))
        if is_users and set(code.co_freevars) - {"__class__"} and not is_known:
            for function in gc.get_referrers(code):  # a hook that only C++ holds, say
                if isinstance(function, FunctionType):
                    graph.add(code.co_name, function)
        graph.follow_code(code, frame.f_globals)
        graph.in_library = not is_users
        try:
            self._extend()
        finally:
            graph.in_library = False

    def got(self, getter: CodeType, value: Any) -> None:
        """A property of the trainer is about to hand this to the user's code."""
        self.graph.add(self.graph.getters[id(getter)], value)
        self._extend()

    @own_work
    def _read(self, gate: Attribute) -> None:
        callers = itertools.islice(stacks.frames(sys._getframe()), _LENGTH_DEPTH)
        if all(frame.f_code.co_name != "__len__" for frame in callers):
            self.graph.gates.open([gate])
            self._extend()

    def _extend(self, wanted: Callable[[Any], bool] | None = None) -> None:
        started = time.perf_counter()
        self.suspend()
        try:
            with replaying(False):
                self.graph.finish(wanted)
                if self.graph.skip_reasons:
                    raise self.graph.skip_reasons[0]
                if self._snapshot.is_behind:
                    self._save()
        except CannotReplay as refusal:
            self._refuse(refusal)
        except Exception as error:  # the step must not take it for one of its own
            self._refuse(CannotReplay(f"its state could not be saved ({type(error).__name__})"))
        finally:
            self.resume()
            self.seconds += time.perf_counter() - started

    def _save(self) -> None:
        """On another thread, where none of the modes apply that the step has entered."""
        device = self._snapshot.device
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise CannotReplay("the step captures a CUDA graph")
        if not health.becomes_idle(device):
            raise CannotReplay(health.NOT_IDLE, health.NOT_IDLE_WAY_OUT)
        health.on_helper_thread(self._snapshot.extend, device).result()
        health.becomes_idle(self._snapshot.device)
