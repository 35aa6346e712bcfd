"""Wraps the private API of torch's dispatcher: modes, schemas, kernels and custom operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from syncguard.base.torch_private.compiler import has_loaded_compiler
from syncguard.base.torch_private.tensors import tensors_in

_C: Any = torch._C
HAS_GET_KERNEL = hasattr(torch.library, "get_kernel")
"""This says whether `torch.library.get_kernel` exists, as it does from torch 2.9. It lets a
replacement kernel call the original."""
_MODES_SPARE_COMPILED_CODE = hasattr(TorchDispatchMode, "ignore_compile_internals")
OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
"""The operators in `torch.ops` have these types, and `str` gives an operator's path there."""
no_modes = _disable_current_modes
"""This context manager suspends all dispatch modes on the current thread."""
no_torch_function = torch._C.DisableTorchFunction
"""This context manager hides calls from every `__torch_function__`, of modes and of subclasses."""


class OperatorMode(TorchDispatchMode):
    """This dispatch mode gives each operator to `run`, and leaves compiled code alone.

    Composite operators are decomposed, so `run` sees the same ones in inference mode as outside it.
    """

    supports_higher_order_operators = True
    has_plain_tensors = True
    """This says whether the latest operator had no argument of a subclass with its own dispatch."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Any:
        """Enter the mode, and before torch 2.9 also make compiled functions run eagerly.

        In those releases, one call under a mode would leave a compiled function eager for good.
        """
        if not _MODES_SPARE_COMPILED_CODE:
            stance, entered = ExitStack(), vars(self).setdefault("_stances", [])
            if not entered and has_loaded_compiler():
                stance.enter_context(torch.compiler.set_stance("force_eager"))
            entered.append(stance)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if not _MODES_SPARE_COMPILED_CODE:
            vars(self)["_stances"].pop().close()

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one operator and return its result. Subclasses implement this."""
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if _is_composite(func):
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        self.has_plain_tensors = not types
        return self.run(func, args, kwargs)


_composite: dict[Any, bool] = {}


def _is_composite(operator: Any) -> bool:
    """Return whether an ATen operator has no kernel of its own, and only calls other operators."""
    if operator not in _composite:
        name, has = operator.name(), torch._C._dispatch_has_kernel_for_dispatch_key
        _composite[operator] = (
            operator.namespace == "aten"
            and torch._C._dispatch_has_kernel(name)
            and has(name, "CompositeImplicitAutograd")
            and not any(has(name, key) for key in ("CUDA", "CPU", "CompositeExplicitAutograd"))
        )
    return _composite[operator]


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the arguments that an operator's schema says it writes to."""
    if not operator._schema.is_mutable:
        return []
    written = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(operator._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return tensors_in(written)


def python_kernel(operator: Any, device: torch.device) -> Callable[..., Any] | None:
    """Return the Python function that implements a `custom_op` on a device, or else None."""
    definition = torch._library.custom_ops.OPDEFS.get(operator._schema.name)
    if definition is None or definition._disabled_kernel:
        return None
    return definition._backend_fns.get(device.type) or definition._backend_fns.get(None)


def unregister(library: torch.library.Library) -> None:
    """Remove every kernel that a library has registered."""
    library._destroy()


def register_at_backend_select(operator: str, kernel: Any) -> Callable[[], None]:
    """Register a kernel that runs before any backend's, and return a function that removes it.

    A kernel that was there before stays alive underneath.
    """
    namespace, _, name = operator.partition("::")
    library = _C._dispatch_library("IMPL", namespace, "", __file__, 0)
    library.impl(name, "BackendSelect", kernel, True)
    return library.reset  # type: ignore[no-any-return]


def redispatch(operator: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Continue the dispatch of a named operator from a set of dispatch keys."""
    return _overload(operator).redispatch(keys, *args, **kwargs)


def below_backend_select(keys: Any) -> tuple[Any, str]:
    """Return the dispatch keys that follow `BackendSelect`, and the name of the first of them."""
    keys = keys.remove(_C.DispatchKey.BackendSelect)
    return keys, keys.highestPriorityTypeId().name


@functools.cache
def _overload(operator: str) -> Any:
    """Return the operator that has a name such as "aten::index.Tensor"."""
    namespace, _, rest = operator.partition("::")
    name, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def reduce_custom_op(operator: Any) -> tuple[Any, ...]:
    """Tell pickle how to define a `torch.library.custom_op` again in another process."""
    backward = (operator._backward_fn, operator._setup_context_fn)
    return _custom_op, (operator._qualname, operator._init_fn, operator._schema, backward)


def _custom_op(name: str, function: Any, schema: str, backward: tuple[Any, Any]) -> Any:
    """Return the custom operator of some name, and define it first if this process lacks it."""
    if (known := torch._library.custom_ops.OPDEFS.get(name)) is not None:
        return known
    arguments = torch._C.parse_schema(f"op{schema}").arguments
    written = [
        argument.name
        for argument in arguments
        if argument.alias_info and argument.alias_info.is_write
    ]
    operator = torch.library.custom_op(name, function, mutates_args=written, schema=schema)
    if backward[0] is not None:
        operator.register_autograd(backward[0], setup_context=backward[1])
    return operator


@functools.cache
def argument_names(operator: str) -> list[str]:
    """Return the names of an operator's arguments, in the order of its schema."""
    return [argument.name for argument in torch._C._get_schema(operator, "").arguments]


def has_kernel(operator: str, backend: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(operator, backend))


def call_composite(operator: str, *args: Any, **kwargs: Any) -> Any:
    """Run an ATen operator through its composite kernel, which calls the `out=` form.

    Unlike a boxed kernel, the composite one accepts plain numbers in place of tensors.
    """
    found = _overload(f"aten::{operator}")
    return found._op_dk(_C.DispatchKey.CompositeExplicitAutogradNonFunctional, *args, **kwargs)


def tensor_places(operator: str) -> list[int]:
    """Return the positions of an operator's positional arguments that must be tensors."""
    arguments = _C._get_schema(*operator.partition(".")[::2]).arguments
    return [
        i
        for i, argument in enumerate(arguments)
        if str(argument.type) == "Tensor" and not argument.kwarg_only
    ]


@contextmanager
def deterministic_without_fill() -> Iterator[None]:
    """Turn on deterministic algorithms for a while, without filling new memory.

    Unlike the public switch, this neither imports Inductor nor changes its settings.
    """
    was_on, warns = _C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()
    fills = _C._get_deterministic_fill_uninitialized_memory()
    try:
        _C._set_deterministic_fill_uninitialized_memory(False)
        _C._set_deterministic_algorithms(True, warn_only=False)
        yield
    finally:
        _C._set_deterministic_algorithms(was_on, warn_only=warns)
        _C._set_deterministic_fill_uninitialized_memory(fills)


def is_under_a_dispatch_mode() -> bool:
    """Return whether a `TorchDispatchMode`, such as a tracer, sees this thread's operators."""
    return torch._C._len_torch_dispatch_stack() > 0
