"""Puts a handler in front of the kernels of a few operators, at no cost to all the others.

Unlike a dispatch mode, this applies to every thread and changes no operator's choice of kernel.

An overridden operator needs the GIL, which must never hang the job:

- An operator that may wait for the GPU or for another rank is preceded by the handler, and runs
  with the GIL released. Its calls on all backends then pass through Python.
- The CPU's arithmetic waits for nothing, and is too common on the GPU for that. Its CPU kernel is
  replaced, and torch runs the original with the GIL held.
- Beside an extension whose own threads may call operators, only collectives are overridden. Replays
  and retries then use a dispatch mode, which such threads never see.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.base.patching import warnings_ignored
from syncguard.base.process import is_replaying, own_work
from syncguard.cuda import threaded_extensions
from syncguard.cuda.bounds import CALLERS, RULES, Arguments
from syncguard.cuda.native import IS_BUILT, native

Kernel = Callable[..., Any]
Handler = Callable[[str, Arguments, Kernel], Any]
"""A `Handler` runs in place of an operator's kernel. It gets the operator's name, its positional
arguments, and the original kernel."""

_ARITHMETIC = ("add", "sub", "mul", "div")
"""These are the arithmetic operators whose plain-number arguments must not be turned into tensors,
since a tensor would have more influence on the result's dtype."""

_Key = tuple[str, str]
_handlers: dict[_Key, list[Handler]] = {}
_thread = threading.local()
_registering = threading.RLock()
_open: weakref.WeakSet[Overrides] = weakref.WeakSet()
_while_any_is_open = ExitStack()
_threaded_extension = ""


class Overrides:
    """This object sends some operators' calls to a handler, until it is closed.

    Meanwhile its handler replaces those of the `Overrides` that were opened before it.

    Args:
        handler: It is called in place of each operator's kernel.
        operators: These are the operators' names, such as "index.Tensor" or "c10d::allreduce_".
        backend: The handler gets the calls that have this dispatch key.
        in_real_steps: Real steps must not run under a dispatch mode, so they do without the handler
            where operators cannot be overridden. `obstacle` then says why.
    """

    def __init__(
        self,
        handler: Handler,
        operators: Iterable[str] = RULES,
        backend: str = "CUDA",
        in_real_steps: bool = False,
    ) -> None:
        self._handler, self._backend = handler, backend
        self._operators: set[str] = set()
        self._mode = ExitStack()
        with _registering:
            if not _open:
                _while_any_is_open.close()
                _while_any_is_open.enter_context(threaded_extensions.calling_on_import(_step_aside))
                _step_aside()
            _open.add(self)
        left_out = [name for name in operators if not self._add(name)]
        if left_out and not in_real_steps:
            self._mode.enter_context(_OnThisThread(handler, left_out, backend))

    @property
    def obstacle(self) -> str:
        """Return why operators are not overridden, or "" if they are."""
        if not _threaded_extension:
            return ""
        return f"{_threaded_extension} may call operators from its threads"

    def _add(self, operator: str) -> bool:
        """Override one operator and return True, or return False if overriding could deadlock."""
        key = (operator, self._backend)
        with _registering:
            if _threaded_extension and not _is_collective(operator):
                return False
            try:
                if not _handlers.setdefault(key, []):
                    _way_of(key).register(key)
            except BaseException:
                self.close()
                raise
            _handlers[key].append(self._handler)
            self._operators.add(operator)
        return True

    def drop(self, operator: str) -> None:
        """Stop sending one operator's calls to the handler."""
        key = (operator, self._backend)
        with _registering:
            if operator in self._operators:
                self._operators.remove(operator)
                _handlers[key].remove(self._handler)
                if not _handlers[key]:
                    _way_of(key).unregister(key)

    def take_other_backends_calls(self) -> Counter[str]:
        """Return and reset each operator's count of calls on backends that have no handler.

        Only calls outside replays count. They went through Python only to be passed on.
        """
        counts = _preceding.passed_on
        return Counter({name: counts.pop(name) for name in self._operators.intersection(counts)})

    def _drop_all_but_collectives(self) -> None:
        for operator in [name for name in self._operators if not _is_collective(name)]:
            self.drop(operator)

    def close(self) -> None:
        self._mode.close()
        with _registering:
            for operator in list(self._operators):
                self.drop(operator)
            _open.discard(self)
            if not _open:
                _while_any_is_open.close()


@own_work
def _step_aside() -> None:
    """Permanently drop all overrides but collectives' if a loaded extension could deadlock."""
    global _threaded_extension
    with _registering:
        _threaded_extension = _threaded_extension or threaded_extensions.find()
        for overrides in list(_open) if _threaded_extension else ():
            overrides._drop_all_but_collectives()


class _OnThisThread(torch_private.OperatorMode):
    """This dispatch mode sends a handler the operators of one thread and its backward passes."""

    def __init__(self, handler: Handler, operators: list[str], backend: str) -> None:
        super().__init__()
        self._device = backend.lower()
        self._kernels = {name: _kernel_for(name, [handler], _call) for name in operators}

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = operator.name().removeprefix("aten::")
        kernel = self._kernels.get(CALLERS.get(name, name))
        tensors = torch_private.tensors_in(args) if kernel else ()
        is_plain = not any(map(torch_private.wraps_tensors, tensors))
        if kernel and is_plain and any(tensor.device.type == self._device for tensor in tensors):
            return kernel(operator, *args, **kwargs)
        return operator(*args, **kwargs)


def _call(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator(*args, **kwargs)


def _is_collective(operator: str) -> bool:
    return operator.startswith("c10d::")


@contextmanager
def bypassed() -> Iterator[None]:
    """Make this thread's operator calls skip the handlers during a block, for the guard's work."""
    before, _thread.inside = getattr(_thread, "inside", False), True
    try:
        yield
    finally:
        _thread.inside = before


def _qualified(name: str) -> str:
    return name if "::" in name else f"aten::{name}"


def _kernel_for(name: str, handlers: list[Handler], original: Kernel) -> Kernel:
    """Return a kernel that passes an operator's calls to the last of `handlers`.

    The kernel's first argument goes to `original` alone.
    """
    keywords = RULES[name].keywords if name in RULES else ()
    is_arithmetic = name.partition(".")[0].rstrip("_") in _ARITHMETIC
    tensor_places = () if is_arithmetic else torch_private.tensor_places(_qualified(name))

    @torch_private.never_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        call: Kernel = functools.partial(original, keys, **kwargs)
        if is_arithmetic and not all(isinstance(argument, torch.Tensor) for argument in args):
            call = functools.partial(torch_private.call_composite, name, **kwargs)
        if keywords:
            call = functools.partial(_with_keywords, call, [name for name, _ in keywords])
            args = (*args, *(kwargs.get(*keyword) for keyword in keywords))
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
    """A `_Replacing` overrides operators by replacing a backend's kernel with a wrapper of it."""

    def __init__(self) -> None:
        self._libraries: dict[_Key, torch.library.Library] = {}
        self._retired: dict[_Key, object] = {}

    def register(self, key: _Key) -> None:
        name, backend = _qualified(key[0]), key[1]
        original = torch.library.get_kernel(name, backend).call_boxed
        kernel = _kernel_for(key[0], _handlers[key], original)
        namespace, _, operator = name.partition("::")
        library = self._libraries[key] = torch.library.Library(namespace, "IMPL")
        with warnings_ignored():  # torch warns about any override
            library.impl(operator, kernel, backend, with_keyset=True, allow_override=True)

    def unregister(self, key: _Key) -> None:
        # Another thread may be inside this kernel, so keep it alive past its removal.
        self._retired[key] = torch.library.get_kernel(_qualified(key[0]), key[1])
        torch_private.unregister(self._libraries.pop(key))


class _Preceding:
    """A `_Preceding` overrides operators at the dispatch key just before the backends' keys.

    Another thread may be running its kernel, so that is never removed, only hidden by a
    fallthrough.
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
                    self.passed_on[key[0]] += 1
                return by_backend.get(backend, original)(keys, *args, **kwargs)

            if IS_BUILT:
                native.note_override(select.__code__)
            self._registrations.append(torch_private.register_at_backend_select(name, select))
        self._kernels[name][backend] = _kernel_for(key[0], _handlers[key], original)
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
    """Return the object that overrides an operator, by replacing its kernel or by preceding it.

    An operator that may wait must run without the GIL, so it is preceded. Any launch may wait, and
    gloo's threads ask for the GIL with the lock of its queue held.
    """
    may_wait = key[0] in RULES or _is_collective(key[0])
    return _replacing if torch_private.HAS_GET_KERNEL and not may_wait else _preceding


def _after_fork() -> None:
    """Keep only the overrides of collectives in a forked process, such as a loader's worker."""
    _registering.release()
    for overrides in list(_open):
        overrides._drop_all_but_collectives()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_registering.acquire,
        after_in_parent=_registering.release,
        after_in_child=_after_fork,
    )


def _with_keywords(call: Kernel, names: list[str], *args: Any) -> Any:
    return call(*args[: -len(names)], **dict(zip(names, args[-len(names) :], strict=True)))


def _as_tensor(number: complex) -> torch.Tensor:
    """Return a Python number as a CPU tensor, for an argument that must be a tensor.

    Torch wraps such a number in a tensor itself, but unwraps it to call a Python kernel.
    """
    dtypes = {float: torch.float64, complex: torch.complex128}
    return torch.tensor(number, dtype=dtypes.get(type(number)), device="cpu")
