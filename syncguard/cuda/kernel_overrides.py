"""Puts a handler in front of the kernels of a few operators, at no cost to all the others.

Unlike a dispatch mode, this applies to every thread and changes no operator's choice of kernel.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.base.patching import warnings_ignored
from syncguard.cuda.bounds import RULES, Arguments

Kernel = Callable[..., Any]
Handler = Callable[[str, Arguments, Kernel], Any]
"""Given an operator's name, its positional arguments, and a kernel to call with them."""

_ARITHMETIC = ("add", "sub", "mul", "div")
"""A plain number among their operands decides the result's type less than a tensor would."""

_Key = tuple[str, str]
_handlers: dict[_Key, list[Handler]] = {}
_libraries: dict[_Key, torch.library.Library] = {}
_retired: dict[_Key, object] = {}
_thread = threading.local()


class Overrides:
    """While this is open, its handler replaces those of the ones opened before it."""

    def __init__(self, handler: Handler, operators: Iterable[str] = RULES, backend: str = "CUDA"):
        self._handler, self._backend = handler, backend
        self._operators: set[str] = set()
        try:
            for name in operators:
                if not _handlers.setdefault((name, backend), []):
                    _register((name, backend))
                _handlers[name, backend].append(handler)
                self._operators.add(name)
        except BaseException:
            self.close()
            raise

    def drop(self, operator: str) -> None:
        if operator in self._operators:
            self._operators.remove(operator)
            key = (operator, self._backend)
            _handlers[key].remove(self._handler)
            if not _handlers[key]:
                _unregister(key)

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


def _register(key: _Key) -> None:
    name, backend = key
    original, handlers = torch.library.get_kernel(_qualified(name), backend), _handlers[key]
    keywords = RULES[name].keywords if name in RULES else ()
    is_arithmetic = name.partition(".")[0].rstrip("_") in _ARITHMETIC
    tensor_places = () if is_arithmetic else torch_private.tensor_places(_qualified(name))

    @torch_private.never_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        call: Kernel = functools.partial(original.call_boxed, keys, **kwargs)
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

    namespace, _, operator = _qualified(name).partition("::")
    _libraries[key] = torch.library.Library(namespace, "IMPL")
    with warnings_ignored():  # torch warns about any override
        _libraries[key].impl(operator, kernel, backend, with_keyset=True, allow_override=True)


def _with_keywords(call: Kernel, names: list[str], *args: Any) -> Any:
    return call(*args[: -len(names)], **dict(zip(names, args[-len(names) :], strict=True)))


def _unregister(key: _Key) -> None:
    # Another thread may be inside this kernel, so keep it alive past its removal.
    _retired[key] = torch.library.get_kernel(_qualified(key[0]), key[1])
    torch_private.unregister(_libraries.pop(key))


def _as_tensor(number: complex) -> torch.Tensor:
    """On the way into Python, torch unwraps a tensor that it had made from a number."""
    dtypes = {float: torch.float64, complex: torch.complex128}
    return torch.tensor(number, dtype=dtypes.get(type(number)), device="cpu")
