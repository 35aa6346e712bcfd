"""Lets a replay run only as far as it can be undone.

The fence is a profile function, so it sees each call on the step's thread before it is made. It
does one of three things: it lets the call pass, it first extends the snapshot by what the call can
reach, or it gives the replay up by raising `CannotReplay` in the call's place.
"""

from __future__ import annotations

import contextvars
import functools
import gc
import io
import queue
import sys
import threading
import time
import types
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FrameType
from typing import Any, NoReturn

import torch

from syncguard.base import stacks, torch_private
from syncguard.base.errors import GUARD_IT, CannotReplay
from syncguard.base.process import OWN_WORK
from syncguard.replay import irreversible
from syncguard.replay.late_state import LateState
from syncguard.state import files, stop_types

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_WRITERS = ("_csv.writer", "_pickle.Pickler")
_READS = ("read", "read1", "readinto", "readinto1", "readline", "readlines", "peek", "seek")
_VIEWS_OF_ARRAYS = (torch.from_numpy, torch.as_tensor, torch.asarray, torch.frombuffer)
_FRAMES_OF_AN_ERROR = 2  # the one that it is raised in, or its caller
_GETTER, _TRUSTED = "getter", "trusted"

_HARMLESS_TYPES = frozenset((dict, list, str, tuple, set, torch.Tensor, torch.nn.Parameter))


class Fence:
    """One check's. `run` is one replay."""

    def __init__(self, state: LateState) -> None:
        self._state, self._graph = state, state.graph
        self.refusal: CannotReplay | None = None
        """Why the replay was given up. The step may have swallowed the exception."""
        self.may_wait_in_vain = False
        """The step has slept, or something that it sent was held back."""
        self._own_files: dict[int, object] = {}
        self._locks: list[Any] = []
        self._trusted: FrameType | None = None
        self._getter: FrameType | None = None
        self._is_running = False
        self._actions: dict[int, str] = {}
        """What to do at a call, by the id of the code."""
        self._codes: list[CodeType] = []
        self._harmless: set[object] = set()

    @property
    def is_in_own_work(self) -> bool:
        return self._trusted is not None

    def run(self, function: Callable[[Any], Any], batch: Any) -> Any:
        self.refusal, self.may_wait_in_vain, self._trusted = None, False, None
        with ExitStack() as stack:
            stack.callback(self._forget_replay)
            stack.enter_context(self._state.watching(self.refuse))
            try:
                self._is_running = True
                sys.setprofile(self._on_event)
                return contextvars.copy_context().run(function, batch)
            finally:
                self._is_running = False
                sys.setprofile(None)

    def _come_back_after_error(self, frame: FrameType) -> None:
        """Python drops a profile function that raises, and the step's `finally` blocks are yet to
        run. A trace function sees the error first, and puts it back."""
        frames = stacks.all_frames(frame)[:_FRAMES_OF_AN_ERROR]
        tracer, local_tracers = sys.gettrace(), [each.f_trace for each in frames]

        @torch_private.never_compiled
        def come_back(*_: object) -> None:
            sys.settrace(tracer)
            for each, local_tracer in zip(frames, local_tracers, strict=True):
                each.f_trace = local_tracer
            frames.clear()
            local_tracers.clear()
            if self._is_running:
                sys.setprofile(self._on_event)

        for each in frames:
            each.f_trace = come_back
        sys.settrace(come_back)

    def _forget_replay(self) -> None:
        self._own_files.clear()
        self._getter = None
        while self._locks:  # a replay that was given up did not get to release these
            try:
                self._locks.pop().release()
            except RuntimeError:
                continue

    def adopt(self, file: Any) -> Any:
        """A file that this replay has opened, and may do with as it likes."""
        self._own_files[id(files.raw_file(file))] = files.raw_file(file)
        return file

    def refuse(self, refusal: CannotReplay) -> NoReturn:
        self.refusal = self.refusal or refusal
        raise refusal

    def give_up(self, effect: str, subject: object, frame: FrameType | None) -> NoReturn:
        place = stacks.innermost(stacks.capture(frame))
        details = [self._graph.paths.get(id(subject)), stacks.where(place) if place else ""]
        named = ", ".join(filter(None, details))
        self.refuse(CannotReplay(f"the step {effect}" + (f" ({named})" if named else ""), GUARD_IT))

    @torch_private.never_compiled
    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        try:
            if self._trusted is not None:
                if frame is self._trusted and event == "return":
                    self._trusted = None
                    self._state.resume()
            elif event == "call":
                if (action := self._actions.get(id(frame.f_code))) != "":
                    self._on_call(frame, action)
            elif event == "c_call":
                if type(argument.__self__) not in _HARMLESS_TYPES:
                    self._on_builtin(frame, argument)
            elif frame is self._getter and event == "return":
                self._getter = None
                self._state.got(frame.f_code, argument)
        except BaseException:
            self._come_back_after_error(frame)
            raise

    def _on_call(self, frame: FrameType, action: str | None) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if action is None:
            action = self._actions[id(code)] = self._action_for(code, module)
            self._codes.append(code)
            if action != _TRUSTED:
                self._trusted = frame  # the time that this takes is not the step's
                try:
                    self._state.entered(frame)
                except CannotReplay:
                    del self._actions[id(code)]
                    raise
                finally:
                    self._trusted = None
        if action == _TRUSTED:
            self._trusted = frame
            if stop_types.in_packages(module, torch_private.COMPILING_MODULES[:1]):
                self._state.suspend()
        elif action == _GETTER:
            if frame.f_back is not None and stacks.runs_users_code(frame.f_back):
                self._getter = frame
        elif action:
            self._on_effect(frame, action)

    def _action_for(self, code: CodeType, module: object) -> str:
        if id(code) in OWN_WORK or irreversible.is_trusted(module):
            return _TRUSTED
        return (
            _GETTER if id(code) in self._graph.getters else irreversible.of_function(code, module)
        )

    def _on_effect(self, frame: FrameType, effect: str) -> None:
        code, caller = frame.f_code, frame.f_back
        subject = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if id(subject) in self._graph.excluded or _is_progress_bars(caller):
            self._trusted = frame
        elif not (isinstance(subject, queue.Queue) and _finds_nothing(subject, frame, effect)):
            self.give_up(effect, subject, frame)

    def _on_builtin(self, frame: FrameType, function: Any) -> None:
        subject, name = function.__self__, function.__name__
        is_method = not (subject is None or isinstance(subject, types.ModuleType))
        is_method = is_method and function.__module__ is None
        key = (type(subject), name) if is_method else function
        if key in self._harmless or id(subject) in self._graph.excluded:
            return
        if stacks.is_guard(frame.f_code.co_filename) or _is_progress_bars(frame):
            return
        if isinstance(subject, io.IOBase) or stop_types.descends_from(type(subject), *_WRITERS):
            self._on_file(frame, subject, name)
        elif isinstance(subject, _LOCKS):
            self._on_lock(frame, subject, name)
        elif function is time.sleep:
            self.may_wait_in_vain = True
        elif any(function is each for each in _VIEWS_OF_ARRAYS):
            if self._graph.maps_files:  # a tensor would write to it, read-only or not
                self.give_up(
                    "makes a tensor of an array, and reaches a writable memmap", None, frame
                )
        elif effect := _effect_of(type(subject) if is_method else None, function.__module__, name):
            self.give_up(effect, subject, frame)
        elif isinstance(subject, queue.SimpleQueue) and name.startswith("get"):
            self.give_up(irreversible.TAKES, subject, frame)
        else:
            self._harmless.add(key)

    def _on_file(self, frame: FrameType, file: Any, name: str) -> None:
        if not isinstance(file, io.IOBase):  # it has kept its file's `write`
            methods = (
                each for each in gc.get_referents(file) if isinstance(each, types.BuiltinMethodType)
            )
            file = next((each.__self__ for each in methods if each.__name__ == "write"), None)
        if not isinstance(raw := files.raw_file(file), io.FileIO) or id(raw) in self._own_files:
            return
        is_rewound = name in _READS and id(file) in self._graph.rewound_files
        if not (is_rewound or irreversible.only_looks(name) or id(file) in self._graph.excluded):
            self.give_up(irreversible.USES_A_FILE, file, frame)

    def _on_lock(self, frame: FrameType, lock: Any, name: str) -> None:
        """A `with` block releases its lock on the way out, and so do Python's own modules."""
        if stop_types.is_standard(frame.f_globals.get("__name__")):
            return
        is_taken = isinstance(lock, _LOCKS[0]) and lock.locked()
        if name == "acquire" and not is_taken:
            self._locks.append(lock)
        elif name == "release" and lock in self._locks:
            self._locks.remove(lock)
        elif name in ("acquire", "release"):
            self.give_up("waits for or signals another thread", lock, frame)


_effect_of: Callable[..., str] = functools.lru_cache(maxsize=8192)(irreversible.of_builtin)


def _is_progress_bars(frame: FrameType | None) -> bool:
    """tqdm takes locks between processes, and gives them back."""
    return frame is not None and stop_types.in_packages(frame.f_globals.get("__name__"), ("tqdm",))


def _finds_nothing(items: queue.Queue[Any], frame: FrameType, effect: str) -> bool:
    """A poll of an empty queue."""
    return effect == irreversible.TAKES and not frame.f_locals["block"] and items.empty()
