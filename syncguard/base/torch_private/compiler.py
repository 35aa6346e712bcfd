"""Wraps torch's private API for torch.compile and TorchScript."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

_F = TypeVar("_F", bound=Callable[..., Any])
_C: Any = torch._C
_FRAMES = _C._dynamo.eval_frame
_SKIPS_CALLEES = hasattr(_FRAMES, "_FrameAction")
CALLER_DEPTH = 1 if _SKIPS_CALLEES else 2
"""This is the depth at which `sys._getframe` finds the caller of a `never_compiled` function."""
SCRIPT_CALLABLES = (torch._C.ScriptFunction, torch._C.ScriptMethod)
"""Scripted functions and methods have these types."""
_CALL = _C.ScriptFunction.__call__  # a replay patches the class


def has_loaded_compiler() -> bool:
    """Return whether torch.compile's front end is imported. Until then nothing is compiled."""
    return "torch._dynamo" in sys.modules


def compiles_autograd() -> bool:
    """Return whether torch.compile is set to compile backward passes, with their hooks."""
    config = sys.modules.get("torch._dynamo.config")
    return bool(getattr(config, "compiled_autograd", False))


def passed_over(function: _F) -> _F:
    """Keep torch.compile out of a wrapper's own frame, but not out of what the wrapper calls."""
    if _SKIPS_CALLEES:
        actions = _FRAMES._FrameAction.SKIP, _FRAMES._FrameAction.DEFAULT
        _FRAMES.set_code_exec_strategy(function.__code__, _FRAMES._FrameExecStrategy(*actions))
    else:
        _FRAMES.skip_code(function.__code__)
    return function


def never_compiled(function: _F) -> _F:
    """Keep torch.compile from tracing a function or anything that the function calls.

    This is for callbacks that C code calls in the middle of a compiled function.
    """
    if _SKIPS_CALLEES:
        skip = _FRAMES._FrameAction.SKIP
        _FRAMES.set_code_exec_strategy(function.__code__, _FRAMES._FrameExecStrategy(skip, skip))
        return function

    @functools.wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        compiler = _FRAMES.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _FRAMES.set_eval_frame(compiler)

    _FRAMES.skip_code(plain.__code__)  # type: ignore[attr-defined]
    return plain  # type: ignore[return-value]


def uncompiled(function: object) -> Any:
    """Return the original function behind a torch.compile wrapper, or None for anything else."""
    return getattr(function, "__dict__", {}).get("_torchdynamo_orig_callable")


def compiled_from(value: Any) -> Any:
    """Return the original module or function behind a torch.compile wrapper, or else None."""
    if isinstance(value, torch.nn.Module):
        return value._modules.get("_orig_mod")
    return uncompiled(value)


def scripted_from(value: Any) -> Any:
    """Return the Python function that TorchScript made a function from, or else None."""
    is_scripted = type(value) is torch._C.ScriptFunction
    return getattr(value, "_torchdynamo_inline", None) if is_scripted else None


def script_attributes(module: Any) -> Iterator[tuple[str, Any, Callable[[Any], None]]]:
    """Yield the name, value and setter of each attribute of a scripted module but its children."""
    for name, value in _C._jit_debug_module_iterators(module._c)["named_attributes"]:
        if not isinstance(value, torch._C.ScriptModule | torch.jit.ScriptModule):
            yield name, value, functools.partial(module._c.setattr, name)


def script_class_name(target: Any) -> str:
    """Return the name of a `ScriptObject`'s class, such as `__torch__.torch.classes.my.Queue`."""
    return str(target._type().qualified_name())


def is_scripted(function: Any) -> bool:
    """Return whether a callable is TorchScript. A C++ method has the same type, but no graph."""
    try:
        return function.graph is not None
    except RuntimeError:
        return False


def interpret(scripted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a scripted function or method without its executor, which counts and profiles calls.

    This calls a new function with the same graph. Torch's bare interpreter converts no argument,
    and keeps the GIL while it waits for a `fork`. Optimization must stay on, since the graphs that
    are inlined would otherwise be cached without autocast.
    """
    values = [scripted.owner, *args] if isinstance(scripted, torch._C.ScriptMethod) else [*args]
    for argument in scripted.schema.arguments[len(values) :]:
        values.append(kwargs.get(argument.name, argument.default_value))
    return _CALL(_C._create_function_from_graph("replayed", scripted.inlined_graph), *values)
