"""Puts a handler in front of the kernels of a few operators, at no cost to all the others.

Unlike a dispatch mode, this applies to every thread and changes no operator's choice of kernel.

There are two ways in. Replacing a backend's kernel costs other backends nothing, but torch then
runs the original without releasing the GIL. An operator that waits would stop every other thread,
and deadlock if it waits for one of them. Such an operator is preceded instead, which releases the
GIL but takes its calls on all backends through Python.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.base.patching import warnings_ignored
from syncguard.base.process import is_replaying
from syncguard.cuda.bounds import RULES, Arguments

Kernel = Callable[..., Any]
Handler = Callable[[str, Arguments, Kernel], Any]
"""Given an operator's name, its positional arguments, and a kernel to call with them."""

_ARITHMETIC = ("add", "sub", "mul", "div")
"""A plain number among their operands decides the result's type less than a tensor would."""

_Key = tuple[str, str]
_handlers: dict[_Key, list[Handler]] = {}
_thread = threading.local()
_registering = threading.RLock()
_seen_waiting: set[_Key] = set()
_open: weakref.WeakSet[Overrides] = weakref.WeakSet()


class Overrides:
    """While this is open, its handler replaces those of the ones opened before it."""

    def __init__(self, handler: Handler, operators: Iterable[str] = RULES, backend: str = "CUDA"):
        self._handler, self._backend = handler, backend
        self._operators: set[str] = set()
        _open.add(self)
        try:
            for name in operators:
                self._add(name)
        except BaseException:
            self.close()
            raise

    def _add(self, operator: str) -> None:
        key = (operator, self._backend)
        with _registering:
            if not _handlers.setdefault(key, []):
                _way_of(key).register(key)
            _handlers[key].append(self._handler)
            self._operators.add(operator)

    def drop(self, operator: str) -> None:
        key = (operator, self._backend)
        with _registering:
            if operator in self._operators:
                self._operators.remove(operator)
                _handlers[key].remove(self._handler)
                if not _handlers[key]:
                    _way_of(key).unregister(key)

    def take_other_backends_calls(self) -> Counter[str]:
        """By operator, the real calls since last time that went through Python to no handler."""
        counts = _preceding.passed_on
        taken = {name: counts.pop(_qualified(name), 0) for name in self._operators}
        return +Counter(taken)

    def _drop_what_slows_the_cpu(self) -> None:
        for operator in list(self._operators):
            if self._backend == "CPU" or _way_of((operator, self._backend)) is _preceding:
                self.drop(operator)

    def close(self) -> None:
        for operator in list(self._operators):
            self.drop(operator)


@contextmanager
def bypassed() -> Iterator[None]:
    """Hide the guard's own operators from the handlers."""
    before, _thread.inside = getattr(_thread, "inside", False), True
    try:
        yield
    finally:
        _thread.inside = before


def _qualified(name: str) -> str:
    return name if "::" in name else f"aten::{name}"


def _kernel_for(key: _Key, original: Kernel) -> Kernel:
    """Both take the dispatch keys first."""
    name, handlers = key[0], _handlers[key]
    keywords = RULES[name].keywords if name in RULES else ()
    is_arithmetic = name.partition(".")[0].rstrip("_") in _ARITHMETIC
    tensor_places = () if is_arithmetic else torch_private.tensor_places(_qualified(name))

    @torch_private.never_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        call: Kernel = functools.partial(original, keys, **kwargs)
        if is_arithmetic and not all(isinstance(each, torch.Tensor) for each in args):
            call = functools.partial(torch_private.call_composite, name, **kwargs)
        if keywords:
            call = functools.partial(_with_keywords, call, [name for name, _ in keywords])
            args = (*args, *(kwargs.get(*each) for each in keywords))
        for place in tensor_places:
            if not isinstance(args[place], torch.Tensor):
                args = (*args[:place], _as_tensor(args[place]), *args[place + 1 :])
        if getattr(_thread, "inside", False) or not (latest := handlers[-1:]):
            return call(*args)
        _thread.inside = True  # these operators are built from one another
        try:
            return latest[0](name, args, call)
        finally:
            _thread.inside = False

    return kernel


class _Replacing:
    """Takes the place of a backend's own kernel, and calls it."""

    def __init__(self) -> None:
        self._libraries: dict[_Key, torch.library.Library] = {}
        self._retired: dict[_Key, object] = {}

    def register(self, key: _Key) -> None:
        name, backend = _qualified(key[0]), key[1]
        original = torch.library.get_kernel(name, backend).call_boxed
        if key[0] in RULES and (may_wait := RULES[key[0]].may_wait) is not None:
            original = functools.partial(_unless_it_waits, key, may_wait, original)
        kernel = _kernel_for(key, original)
        namespace, _, operator = name.partition("::")
        library = self._libraries[key] = torch.library.Library(namespace, "IMPL")
        with warnings_ignored():  # torch warns about any override
            library.impl(operator, kernel, backend, with_keyset=True, allow_override=True)

    def unregister(self, key: _Key) -> None:
        # Another thread may be inside this kernel, so keep it alive past its removal.
        self._retired[key] = torch.library.get_kernel(_qualified(key[0]), key[1])
        torch_private.unregister(self._libraries.pop(key))


def _unless_it_waits(
    key: _Key,
    may_wait: Callable[[Arguments], bool],
    original: Kernel,
    keys: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The first call that may wait changes the operator's way in, for the rest of the process."""
    if not may_wait(args):
        return original(keys, *args, **kwargs)
    with _registering:
        if _handlers[key] and key not in _seen_waiting:
            _preceding.register(key)
            _replacing.unregister(key)
        _seen_waiting.add(key)
    return torch_private.redispatch(_qualified(key[0]), keys, *args, **kwargs)


class _Preceding:
    """Goes one key above all backends. Before torch 2.9 this is the only way, since a kernel cannot
    be called once it is replaced.

    Another thread may be inside it, so it is never removed: a fallthrough covers it.
    """

    def __init__(self) -> None:
        self.passed_on: Counter[str] = Counter()
        self._kernels: dict[str, dict[str, Kernel]] = {}
        self._uncover: dict[str, Callable[[], None]] = {}
        self._registrations: list[object] = []

    def register(self, key: _Key) -> None:
        name, backend = _qualified(key[0]), key[1]
        original = functools.partial(torch_private.redispatch, name)
        if name not in self._kernels:
            by_backend = self._kernels[name] = {}

            @torch_private.never_compiled
            def select(keys: Any, *args: Any, **kwargs: Any) -> Any:
                keys, backend = torch_private.below_backend_select(keys)
                if backend not in by_backend and not is_replaying():
                    self.passed_on[name] += 1
                return by_backend.get(backend, original)(keys, *args, **kwargs)

            self._registrations.append(torch_private.register_at_backend_select(name, select))
        self._kernels[name][backend] = _kernel_for(key, original)
        if name in self._uncover:
            self._uncover.pop(name)()

    def unregister(self, key: _Key) -> None:
        name, cover = _qualified(key[0]), torch.library.fallthrough_kernel
        del self._kernels[name][key[1]]
        if not self._kernels[name]:
            with warnings_ignored():
                self._uncover[name] = torch_private.register_at_backend_select(name, cover)


_replacing, _preceding = _Replacing(), _Preceding()


def _way_of(key: _Key) -> _Replacing | _Preceding:
    """Any collective may wait: gloo's threads ask for the GIL with the lock of its queue held."""
    waits = key[0].startswith("c10d::") or key in _seen_waiting
    return _replacing if torch_private.HAS_GET_KERNEL and not waits else _preceding


def _after_fork() -> None:
    """A loader's worker has no use for any of them."""
    _registering.release()
    for each in list(_open):
        each._drop_what_slows_the_cpu()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_registering.acquire,
        after_in_parent=_registering.release,
        after_in_child=_after_fork,
    )


def _with_keywords(call: Kernel, names: list[str], *args: Any) -> Any:
    return call(*args[: -len(names)], **dict(zip(names, args[-len(names) :], strict=True)))


def _as_tensor(number: complex) -> torch.Tensor:
    """On the way into Python, torch unwraps a tensor that it had made from a number."""
    dtypes = {float: torch.float64, complex: torch.complex128}
    return torch.tensor(number, dtype=dtypes.get(type(number)), device="cpu")
