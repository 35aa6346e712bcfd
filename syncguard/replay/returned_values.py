"""Inspects return values through which a step gets objects that its bytecode does not refer to.

They come from a trainer's properties, imports, lookups in a C library, and some caches.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import itertools
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from syncguard.base import stacks, torch_private
from syncguard.base.errors import GUARD_IT
from syncguard.replay import calls
from syncguard.replay.late_state import LateState
from syncguard.state import natives, policy, rng, stop_types
from syncguard.state.obstacles import Obstacle, obstacle_of
from syncguard.state.snapshot import StateMark

_FINDS_A_FUNCTION = ctypes.CDLL.__getitem__.__code__
_FINDS_A_MODULE = importlib.import_module.__code__
_IMPURE_CACHE = "fills an lru_cache from a function that draws or changes state"
_FIRST_IMPORT = "imports a module for the first time"
_ONCE_IMPORTED = "It is checked once a real step has imported it."


class ReturnedValues:
    """`ReturnedValues` picks a callback for the result of a property, import, lookup or cache.

    The callback is picked as the function is called, and the fence runs it as the function returns.
    """

    def __init__(self, state: LateState, deferred: set[str] | None) -> None:
        self._state, self._graph, self._deferred = state, state.graph, deferred
        """`_deferred` has the libraries whose import was left to a real step. It is None if there
        are no real steps."""
        self.awaited: dict[FrameType, Callable[[Any], None]] = {}

    def matter_for(self, code: CodeType) -> bool:
        """Return whether a function is a lookup, property or cache whose result is inspected."""
        is_lookup = code is _FINDS_A_FUNCTION or _is_modules_getattr(code)
        return is_lookup or id(code) in self._graph.getters or id(code) in self._graph.kept_caches

    def called(self, frame: FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        if code is _FINDS_A_FUNCTION or _is_modules_getattr(code):
            if not _is_for_the_guard(frame):
                self.awaited[frame] = self._refuse_if_native
        elif code is _FINDS_A_MODULE:
            self.awaited[frame] = functools.partial(self._state.got, frame.f_locals["name"])
        elif id(code) in self._graph.kept_caches:
            mark = self._state.snapshot.mark()
            self.awaited[frame] = functools.partial(self._after_cache_miss, mark, code)
        elif id(code) in self._graph.getters and caller and stacks.runs_users_code(caller):
            self.awaited[frame] = functools.partial(self._state.got, self._graph.getters[id(code)])

    def importing(self, frame: FrameType, importer: FrameType | None) -> None:
        """Prepare for a module's first import, or give the replay up if the module is the user's.

        A module's code runs only once, and a user's module may do anything.
        """
        if any(each.f_code is frame.f_code for each in self.awaited):
            return  # it is part of another import
        spec = frame.f_locals["spec"]
        is_users = spec.has_location and stacks.is_users(spec.origin)
        if is_users or (_may_draw(spec.name, importer) and self._defers(spec.name)):
            self._state.meet(Obstacle(_FIRST_IMPORT, spec.name, way_out=_ONCE_IMPORTED))
        mark = self._state.snapshot.mark()
        self.awaited[frame] = functools.partial(self._after_import, mark, importer)

    def _defers(self, library: str) -> bool:
        """Return whether to leave an import to a real step. That is done once, as it may fail."""
        if self._deferred is None or library in self._deferred:
            return False
        self._deferred.add(library)
        return True

    def _after_import(self, mark: StateMark, importer: FrameType | None, _: object) -> None:
        """Exempt an import's changes to the step's state from rollback, as the import stays."""
        for holder, entries in mark.changes():
            holder.keep(entries)
        if importer is not None:
            self._state.follow(importer)
            self._state.breakpoints.arm(importer)

    def _after_cache_miss(self, mark: StateMark, code: CodeType, value: object) -> None:
        """Give the replay up if a cached function has drawn a number or changed the user's state.

        Its entry would stay in the cache, so the real step would not call the function. A library
        function's changes are taken for setup that runs once, and are not rolled back.
        """
        is_users, tensors = stacks.is_users(code.co_filename), torch_private.tensors_in(value)
        changes = list(mark.changes())
        has_drawn = any(isinstance(holder, rng.SavedGenerator) for holder, _ in changes)
        if has_drawn or (is_users and changes) or any(each.grad_fn for each in tensors):
            self._state.meet(Obstacle(_IMPURE_CACHE, code.co_name, way_out=GUARD_IT))
        for holder, entries in changes:
            holder.keep(entries)
        self._state.got(f"{code.co_name}()", value)

    def _refuse_if_native(self, value: object) -> None:
        if (found := natives.refused_code(value)) and not self._graph.vouches_for(found.name):
            self._state.meet(obstacle_of(found))


def _may_draw(module: str, importer: FrameType | None) -> bool:
    """Return whether an import may draw random numbers.

    Python's and torch's modules are taken not to, nor a framework's imports or a library's parts.
    """
    package = calls.module_of(importer).partition(".")[0] if importer else ""
    is_trusted = stop_types.is_standard(module) or stop_types.in_packages(module, ("torch",))
    if is_trusted or package in (*stacks.FRAMEWORKS, *stacks.PACKAGES):
        return False
    return not (policy.rule_for(package) and stop_types.in_packages(module, (package,)))


def _is_for_the_guard(frame: FrameType) -> bool:
    callers = (each for each in stacks.all_frames(frame) if each.f_globals is not frame.f_globals)
    return any(stacks.is_guard(each.f_code.co_filename) for each in itertools.islice(callers, 1))


def _is_modules_getattr(code: CodeType) -> bool:
    return code.co_name == "__getattr__" and code.co_argcount == 1
