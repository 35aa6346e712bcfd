"""Defines the fence, which gives a replay up before it does anything that cannot be undone.

The fence is a profile function, so it sees most calls on the step's thread before they are made. It
lets a call pass, or first adds the state that the call can use to the snapshot, or gives the replay
up by raising `CannotReplay` in the call's place.

A profile function does not see Cython, nanobind or ctypes, a type's slots, or a call that C makes.
But the step has to load such code before it can run it. So the fence also stops the step at the
instruction that would load a refused object, or a container with one inside.
"""

from __future__ import annotations

import contextvars
import io
import queue
import re
import sys
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FrameType
from typing import Any, NoReturn

import torch

from syncguard.base import python_private, stacks, torch_private
from syncguard.base.errors import GUARD_IT, CannotReplay
from syncguard.base.process import OWN_WORK, replaying
from syncguard.cuda.dispatch import ALLOCATIONS
from syncguard.replay import calls
from syncguard.replay.late_state import LateState
from syncguard.replay.returned_values import ReturnedValues
from syncguard.state import files, natives, policy, stop_types
from syncguard.state.natives import Native
from syncguard.state.obstacles import Obstacle, obstacle_of

Action = Callable[["Fence", FrameType], None]

PARTLY_WRITTEN = frozenset(("_grouped_mm",))
"""These operators, and the functions of the same names, may not write all of their output."""
_ALLOCATING = ALLOCATIONS | PARTLY_WRITTEN

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_READS = ("read", "read1", "readinto", "readinto1", "readline", "readlines", "peek", "seek")
_LOOKS_AT_A_FILE = re.compile(r"_?get|is|(fileno|tell|flush|readable|writable|seekable)$")
_CHANGES_A_SET = re.compile(r"add|discard|remove|pop|clear|\w*update")
_VIEWS_OF_ARRAYS = (torch.from_numpy, torch.as_tensor, torch.asarray, torch.frombuffer)
_ADDS_A_FINALIZER = weakref.finalize.__init__.__code__
_FRAMES_OF_AN_ERROR = 2  # the one that it is raised in, or its caller

_HARMLESS_TYPES = frozenset((dict, OrderedDict, list, str, tuple, torch.Tensor, torch.nn.Parameter))
"""These are the types whose built-in methods change only state that a snapshot saves."""


class Fence:
    """A `Fence` applies the isolation policy to each call of one check's replays."""

    def __init__(self, state: LateState, deferred_imports: set[str] | None) -> None:
        self._state, self._graph = state, state.graph
        self.refusal: CannotReplay | None = None
        """This is the first error that gave the replay up. It is kept since the step may swallow
        the exception."""
        self.may_wait_in_vain = False
        """This says whether the step may be waiting for an event that will not come. It is set once
        the step has slept, or one of its file writes or queue puts was dropped."""
        self.allocating_lines: set[tuple[str, int]] = set()
        """These are the files and lines, outside torch, that asked torch for uninitialized
        memory."""
        self._own_files: dict[int, object] = {}
        self._locks: list[Any] = []
        self._trusted: FrameType | None = None
        """This is the running frame, if any, under which the fence lets all calls pass. It belongs
        to the guard, an importer, a compiler or a call that is exempt from the policy."""
        self._is_importing = self._is_generated = False
        """These say whether the `_trusted` frame is an importer's or Inductor's generated code."""
        self._back_to: dict[FrameType, FrameType] = {}
        """This maps each frame of the user's that generated code called to the frame that is
        `_trusted` again once it returns."""
        self._returned = ReturnedValues(state, deferred_imports)
        self._is_running = self._has_run_python = False
        self._actions: dict[int, Action | None] = {}
        """This maps a function's code id to the handler for its calls, or to None if it needs
        none."""
        self._codes: list[CodeType] = []
        """This keeps the code objects behind the keys of `_actions` alive, so that no id is
        reused."""
        self._harmless: set[object] = set()
        self._profile: Callable[..., None]

    @property
    def is_in_own_work(self) -> bool:
        return self._trusted is not None

    def has_run(self, code: CodeType) -> bool:
        """Return whether any replay of this check has called a function."""
        return id(code) in self._actions

    def run(self, function: Callable[[Any], Any], batch: Any) -> Any:
        """Call a step on a batch with the fence installed, and return the step's output."""
        self.refusal, self.may_wait_in_vain, self._state.seconds = None, False, 0.0
        with torch.autograd.set_multithreading_enabled(False):  # hooks run where the fence is
            return self._fenced(self._on_event, function, batch)

    def dispose(self, *releases: Callable[[], object]) -> bool:
        """Free a replay's objects, and return whether that ran any finalizer written in Python."""
        refusal, seconds, self._has_run_python = self.refusal, self._state.seconds, False
        with replaying():
            self._fenced(self._on_finalizers_event, _call_each, releases)
        self.refusal, self._state.seconds = refusal, seconds
        return self._has_run_python

    def _fenced(
        self, profile: Callable[..., None], function: Callable[[Any], Any], argument: Any
    ) -> Any:
        self._trusted, self._profile = None, profile
        with ExitStack() as stack:
            stack.callback(self._forget_replay)
            stack.enter_context(self._state.guarding_gates(self.refuse))
            stack.enter_context(self._state.breakpoints.active(self._visit))
            try:
                self._is_running = True
                sys.setprofile(self._profile)
                return contextvars.copy_context().run(function, argument)
            finally:
                self._is_running = False
                sys.setprofile(None)

    def _come_back_after_error(self, frame: FrameType) -> None:
        """Arrange for the fence's profile function to be reinstalled after it raises.

        Python drops a profile function that raises, and the step's `finally` blocks are yet to run.
        A trace function sees the error first, and reinstalls the profile function.
        """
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
                sys.setprofile(self._profile)

        for each in frames:
            each.f_trace = come_back
        sys.settrace(come_back)

    def _forget_replay(self) -> None:
        self._own_files.clear()
        self._returned.awaited.clear()
        self._back_to.clear()
        self._is_importing = self._is_generated = False
        del self._profile  # a cycle would keep the snapshot alive
        while self._locks:  # a replay that was given up did not get to release these
            try:
                self._locks.pop().release()
            except RuntimeError:
                continue

    def adopt(self, file: Any) -> Any:
        """Record a file as opened by this replay, so the fence allows its use, and return it."""
        self._own_files[id(files.raw_file(file))] = files.raw_file(file)
        return file

    def refuse(self, refusal: CannotReplay) -> NoReturn:
        """Give the replay up, and remember the first reason."""
        self.refusal = self.refusal or refusal
        raise refusal

    def give_up(self, effect: str, subject: object, frame: FrameType | None) -> NoReturn:
        """Give the replay up because the step is about to have an effect that cannot be undone.

        Args:
            effect: What the step does, worded to follow "the step".
            subject: The object that the effect applies to, or None.
            frame: The frame that causes the effect, or None for the running frame.
        """
        path = self._graph.paths.get(id(subject), "")
        self._state.meet(Obstacle(effect, path, is_code=True, way_out=GUARD_IT), frame)

    @torch_private.never_compiled
    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        """Handle one event of `sys.setprofile`. This runs for every call, so it has to be quick."""
        if event == "c_return":
            return
        try:
            if self._trusted is not None:
                if event == "return" and frame is self._trusted:
                    self._trusted, self._is_importing, self._is_generated = None, False, False
                    self._state.resume()
                    self._on_return(frame, argument)
                elif self._is_importing and frame.f_code is python_private.IMPORTS_A_MODULE:
                    self._on_import(frame, event, self._trusted.f_back)
                elif self._is_generated and event == "call" and _is_custom_operator(frame):
                    self._back_to[frame], self._trusted = self._trusted, None
                    self._is_generated = False
                    self._on_event(frame, event, argument)
            elif event == "call":
                if action := self._actions.get(id(frame.f_code), Fence._on_first_call):
                    action(self, frame)
            elif event == "c_call":
                if argument.__name__ in _ALLOCATING:
                    self._on_allocation(frame, argument)
                is_harmless = type(argument.__self__) in _HARMLESS_TYPES
                if not (is_harmless or argument in self._harmless):
                    self._on_builtin(frame, argument)
            elif event == "return" and (self._returned.awaited or self._back_to):
                self._on_return(frame, argument)
        except BaseException:
            self._come_back_after_error(frame)
            raise

    @torch_private.never_compiled
    def _on_finalizers_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and frame.f_code.co_name not in python_private.WEAK_CALLBACKS:
            self._has_run_python |= frame.f_code is not _call_each.__code__
        self._on_event(frame, event, argument)

    def _visit(self, visit: Callable[[], None]) -> bool:
        """Run a breakpoint's callback, except under a `_trusted` frame. Return whether it ran."""
        if counts := self._trusted is None:
            self._as_own_work(sys._getframe(), visit)
        return counts

    def _as_own_work(self, frame: FrameType, work: Callable[..., None], *args: Any) -> None:
        """Call `work` as the guard's own code, with the fence letting all its calls pass.

        Its time does not count as the step's, and its file writes are not suppressed.
        """
        before, self._trusted = self._trusted, frame
        try:
            work(*args)
        finally:
            self._trusted = before

    def _on_return(self, frame: FrameType, value: Any) -> None:
        if (react := self._returned.awaited.pop(frame, None)) is not None:
            self._as_own_work(frame, react, value)
        if frame in self._back_to:
            self._trusted, self._is_generated = self._back_to.pop(frame), True

    def _on_first_call(self, frame: FrameType) -> None:
        """Choose, cache and run the handler for a function's calls, at its first in the check."""
        code, rule = frame.f_code, calls.rule_for(frame)
        action: Action | None = None
        if id(code) in OWN_WORK:
            action = Fence._trust
        elif rule is policy.COMPILES:
            action = Fence._on_compiler
        elif rule.treatment is policy.Treatment.REFUSED:
            action = Fence._on_effect
        else:
            self._as_own_work(frame, self._state.entered, frame)
            is_inspected = self._state.breakpoints.are_in(code) or self._returned.matter_for(code)
            action = Fence._on_inspected if is_inspected or code is _ADDS_A_FINALIZER else None
        self._actions[id(code)] = action
        self._codes.append(code)
        if action is not None:
            action(self, frame)

    def _trust(self, frame: FrameType) -> None:
        self._trusted = frame

    def _on_compiler(self, frame: FrameType) -> None:
        self._trusted, module = frame, calls.module_of(frame)
        if stop_types.in_packages(module, torch_private.COMPILING_MODULES[:1]):
            self._state.suspend()
        self._is_importing = "importlib" in module
        self._is_generated = module.startswith(torch_private.GENERATED_MODULES)
        self._returned.called(frame)

    def _on_import(self, frame: FrameType, event: str, importer: FrameType | None) -> None:
        if event == "call":
            self._returned.importing(frame, importer)
        elif event == "return":
            self._on_return(frame, None)
            if importer is not None and self._state.breakpoints.are_in(importer.f_code):
                self._actions[id(importer.f_code)] = Fence._on_inspected

    def _on_inspected(self, frame: FrameType) -> None:
        """Arm a called function's breakpoints, and prepare to inspect its result if needed.

        The replay is given up if the call adds a finalizer to an object that outlives the replay.
        """
        self._state.breakpoints.arm(frame)
        self._returned.called(frame)
        caller = frame.f_back
        is_finalizer = frame.f_code is _ADDS_A_FINALIZER and caller and _is_users_or_unknown(caller)
        if is_finalizer and self._graph.has_seen(frame.f_locals["obj"]):
            self.give_up("adds a finalizer to an object that outlives it", None, frame)

    def _on_effect(self, frame: FrameType) -> None:
        """Handle a call of a Python function that the policy refuses."""
        code, rule, module = frame.f_code, calls.rule_for(frame), calls.module_of(frame)
        subject = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        is_allowed = id(subject) in self._graph.excluded or self._graph.vouches_for(module)
        if is_allowed or _is_progress_bars(frame.f_back):
            self._trusted = frame
        elif not (rule is policy.TAKES and _finds_nothing(subject, frame)):
            self._on_refused(Native(module, rule), subject, frame)

    def _on_refused(self, found: Native, subject: object, frame: FrameType) -> NoReturn:
        self._state.meet(obstacle_of(found, self._graph.paths.get(id(subject), "")), frame)

    def _on_allocation(self, frame: FrameType, function: Any) -> None:
        """Record the line that asks torch for uninitialized memory, unless it is torch's own."""
        if function.__name__ in PARTLY_WRITTEN and calls.module_of(frame) == "torch.nn.functional":
            frame = frame.f_back or frame
        is_method, file = isinstance(function.__self__, torch.Tensor), frame.f_code.co_filename
        is_torchs = is_method or function is getattr(torch, function.__name__, None)
        if is_torchs and not stacks.is_guard(file) and stacks.library_of(file) != "torch":
            self.allocating_lines.add((file, frame.f_lineno))

    def _on_builtin(self, frame: FrameType, function: Any) -> None:
        """Handle a call of a built-in function that is not yet known to be harmless."""
        subject, name, owner = function.__self__, function.__name__, natives.owner_of(function)
        key = (owner, name) if owner else function
        if key in self._harmless or id(subject) in self._graph.excluded:
            return
        if stacks.is_guard(frame.f_code.co_filename) or _is_progress_bars(frame):
            return
        if isinstance(subject, io.IOBase):
            self._on_file(frame, subject, name)
        elif isinstance(subject, _LOCKS):
            self._on_lock(frame, subject, name)
        elif isinstance(subject, set) and _CHANGES_A_SET.fullmatch(name):
            if _is_users_or_unknown(frame):
                self._state.changes_set(id(subject), name)
        elif function is time.sleep:
            self.may_wait_in_vain = True
        elif any(function is each for each in _VIEWS_OF_ARRAYS):
            if self._graph.maps_files:  # a tensor would write to it, read-only or not
                self.give_up(
                    "makes a tensor of an array, and reaches a writable memmap", None, frame
                )
        elif (found := natives.refused_code(function)) and not self._graph.vouches_for(found.name):
            self._on_refused(found, subject, frame)
        else:
            self._harmless.add(key)

    def _on_file(self, frame: FrameType, file: Any, name: str) -> None:
        if not isinstance(raw := files.raw_file(file), io.FileIO) or id(raw) in self._own_files:
            return
        is_rewound = name in _READS and id(file) in self._graph.rewound_files
        if not (is_rewound or _LOOKS_AT_A_FILE.match(name) or id(file) in self._graph.excluded):
            self.give_up(policy.FILE.detail, file, frame)

    def _on_lock(self, frame: FrameType, lock: Any, name: str) -> None:
        """Keep track of the locks that a replay takes, so that they can be released.

        A `with` block releases its lock on the way out, and so do Python's own modules.
        """
        if stop_types.is_standard(frame.f_globals.get("__name__")):
            return
        is_taken = isinstance(lock, _LOCKS[0]) and lock.locked()
        if name == "acquire" and not is_taken:
            self._locks.append(lock)
        elif name == "release" and lock in self._locks:
            self._locks.remove(lock)
        elif name in ("acquire", "release"):
            self.give_up(policy.THREAD.detail, lock, frame)


def _call_each(releases: tuple[Callable[[], object], ...]) -> None:
    for release in releases:
        release()


def _is_custom_operator(frame: FrameType) -> bool:
    """Return whether a frame called by Inductor's generated code runs the user's own code.

    The file alone cannot tell, since generated files may lie anywhere.
    """
    is_users = stacks.runs_users_code(frame) and not calls.is_compiling(frame)
    return is_users and calls.module_of(frame) in sys.modules


def _is_users_or_unknown(frame: FrameType) -> bool:
    return stacks.runs_users_code(frame) or stop_types.is_unknown_library(calls.module_of(frame))


def _is_progress_bars(frame: FrameType | None) -> bool:
    """Return whether a frame is tqdm's, which takes locks between processes and gives them back."""
    return frame is not None and stop_types.in_packages(frame.f_globals.get("__name__"), ("tqdm",))


def _finds_nothing(items: object, frame: FrameType) -> bool:
    """Return whether a call polls an empty queue."""
    return isinstance(items, queue.Queue) and not frame.f_locals["block"] and items.empty()
