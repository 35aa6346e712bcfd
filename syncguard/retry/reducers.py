"""Says how objects that cannot or must not be pickled are made again in the retry's process."""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import pkgutil
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from syncguard.base import torch_private, triton_private
from syncguard.state import stop_types
from syncguard.state.containers import PLAIN

device = torch.device("cpu")
"""The retry runs on this device. It is set before a capsule is loaded."""
compiler = "inductor"
"""The retry compiles with this backend. Naming inductor imports it, which takes seconds."""

_ABSORBED = (
    "torch.utils.data.dataloader.DataLoader",
    "torch.utils.data.dataset.Dataset",
    "datasets.arrow_dataset.Dataset",
    "torch.distributed.distributed_c10d.ProcessGroup",
    "lightning.pytorch.core.datamodule.LightningDataModule",
    "pytorch_lightning.core.datamodule.LightningDataModule",
    "syncguard.guard.BaseGuard",
    "threading.Thread",
)


class Absorber:
    """An `Absorber` takes the place of a logger, a loader or a file, and ignores any use."""

    def __getattr__(self, name: str) -> Absorber:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Absorber:
        return self


class Missing:
    """A `Missing` takes the place of an object that cannot be pickled, and raises if it is used.

    Many steps only have a reference to the object, or use it after the line that failed.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise pickle.PicklingError(f"the step uses a {self._kind}, which cannot be pickled")

    __iter__ = __next__ = __enter__ = __getitem__ = __setitem__ = __call__


def same(value: Any) -> Any:
    return value


def tensor(
    values: torch.Tensor | None,
    shape: torch.Size,
    dtype: torch.dtype,
    parameter: bool,
    learns: bool,
) -> torch.Tensor:
    made = torch.zeros(shape, dtype=dtype, device=device) if values is None else values.to(device)
    return leaf(made, parameter, learns)


def leaf(values: torch.Tensor, parameter: bool, learns: bool) -> torch.Tensor:
    return torch.nn.Parameter(values, learns) if parameter else values.requires_grad_(learns)


def _subclassed(values: torch.Tensor, kind: type[torch.Tensor], learns: bool) -> torch.Tensor:
    return values.as_subclass(kind).requires_grad_(learns)


def with_values(tensor: torch.Tensor, values: torch.Tensor, learns: bool) -> tuple[Any, ...]:
    """Return a `__reduce__` tuple that rebuilds a CPU tensor of a subclass from `values`."""
    plain = values.as_subclass(torch.Tensor)
    return _subclassed, (plain, type(tensor), learns), dict(vars(tensor)), None, None, _fill


def compiled(source: Any) -> Any:
    return torch.compile(source, backend=compiler)


def _device() -> torch.device:
    return device


def _on_gpu(make: Callable[[], Any]) -> Any:
    return make() if device.type == "cuda" else Absorber()


def _generator(seed: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _fill(target: object, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)


def from_attributes(value: object, attributes: dict[str, Any]) -> tuple[Any, ...]:
    return _blank, (type(value),), attributes, None, None, _fill


def with_attributes(reduced: tuple[Any, ...], tensor: torch.Tensor) -> tuple[Any, ...]:
    """Return a tensor's `__reduce__` tuple with the counters and flags that libraries set on it."""
    plain = {name: each for name, each in vars(tensor).items() if type(each) in PLAIN}
    return (*reduced, plain, None, None, _fill) if plain else reduced


def _dereferenced(reference: Any) -> Any:
    return lambda: reference


def _plain_engine(kind: type) -> Any:
    """Return an engine of Ignite's own class, given any subclass of it. It fires no events."""
    base = next(each for each in kind.__mro__ if each.__module__ == "ignite.engine.engine")
    engine = base(lambda *_: None)
    engine.fire_event = Absorber()
    return engine


def _engine(kind: type, state: dict[str, Any]) -> Any:
    engine = _plain_engine(kind)
    engine.__class__ = kind
    vars(engine.state).update(state)
    return engine


def _reduce_engine(engine: Any) -> tuple[Any, ...]:
    """Return a `__reduce__` tuple that rebuilds an Ignite engine without its handlers.

    The attributes that a subclass or the user added are kept.
    """
    left_out = ("dataloader", "batch", "output")
    state = {name: each for name, each in vars(engine.state).items() if name not in left_out}
    ignites = vars(_plain_engine(type(engine)))
    added = {name: each for name, each in vars(engine).items() if name not in ignites}
    return _engine, (type(engine), state), added, None, None, _fill


def _triton_kernel(function: Any) -> Any:
    import triton

    return triton.jit(function)


def _named(name: str) -> Any:
    """Return the function at a dotted path, or a `Missing` if it cannot be imported.

    A function that the job's script itself loaded does not exist in the retry's process.
    """
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return Missing(name)


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def reduce(value: Any) -> tuple[Any, ...] | None:
    """Return a `__reduce__` tuple for a value that needs special pickling, or else None."""
    kind = type(value)
    if kind is types.FunctionType or isinstance(value, torch.nn.Module):
        return _reduce_callable(value)
    if (source := torch_private.scripted_from(value)) is not None:
        return same, (source,)
    if issubclass(kind, torch_private.OPERATOR_TYPES):
        return _named, (f"torch.ops.{value}",)
    if kind is torch.device:
        return (_device, ()) if value.type == "cuda" else None
    if issubclass(kind, torch.Stream):
        is_default = getattr(value, "cuda_stream", None) == 0
        return _on_gpu, (torch.cuda.default_stream if is_default else torch.cuda.Stream,)
    if issubclass(kind, torch.Event):
        return _on_gpu, (torch.cuda.Event,)
    if kind is torch.Generator and value.device.type == "cuda":
        return _generator, (value.initial_seed(),)
    if kind is np.random.Generator:  # before NumPy 2, its own way makes another bit generator
        return kind, (value.bit_generator,)
    if issubclass(kind, torch.amp.GradScaler):  # its own way reads the GPU, and its scale is lost
        return kind, () if kind is not torch.amp.GradScaler else ("cpu", 1.0, 2.0, 0.5, 1, False)
    if issubclass(kind, torch.optim.Optimizer):
        return from_attributes(value, _optimizer_attributes(value))
    return _reduce_outsider(value, kind)


def reduce_as_usual(value: Any, pickler: cloudpickle.Pickler) -> Any:
    """Return an object's usual `__reduce__` value, from the pickler's table or from its class."""
    registered = pickler.dispatch_table.get(type(value))
    reduced = registered(value) if registered else value.__reduce_ex__(pickler.proto)
    if isinstance(reduced, str):
        return reduced if _can_be_imported(value) else _reduce_unimportable(value)
    # A module's `__new__` may need the arguments of its constructor, which pickle does not have.
    if isinstance(value, torch.nn.Module) and reduced[0] is copyreg.__newobj__:  # type: ignore[attr-defined]
        return _blank, (type(value),), *reduced[2:]
    # Pickle would ask an object that is still empty for `__setstate__`, through its `__getattr__`.
    delegates = hasattr(type(value), "__getattr__") and not hasattr(type(value), "__setstate__")
    if delegates and len(reduced) == 5 and type(reduced[2]) is dict:
        return *reduced, _fill
    return reduced


def _can_be_imported(value: Any) -> bool:
    """Return whether the name under which a value is pickled will find it in another process."""
    copied_modules = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return False
    return getattr(value, "__module__", None) not in copied_modules


def _reduce_unimportable(value: Any) -> tuple[Any, ...]:
    """Return a `__reduce__` tuple for a value that pickles by a name which does not resolve."""
    if isinstance(value, types.BuiltinFunctionType):  # it is patched, as W&B patches `sys.exit`
        return _named, (f"{value.__module__}.{value.__qualname__}",)
    if hasattr(value, "cache_parameters"):
        return _cached, (value.__wrapped__, value.cache_parameters())
    return Missing, (type(value).__qualname__,)


def _reduce_callable(value: Any) -> tuple[Any, ...] | None:
    if (source := torch_private.compiled_from(value)) is not None:
        return compiled, (source,)
    if isinstance(value, DataParallel | DistributedDataParallel):
        return same, (value.module,)
    if isinstance(value, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(value):
        return from_attributes(value, dict(vars(value)))
    return None


def _optimizer_attributes(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return an optimizer's attributes with `state` emptied, since no copy of it is kept."""
    attributes = {name: each for name, each in vars(optimizer).items() if name != "step"}
    if "state" in attributes:
        attributes["state"] = type(optimizer.state)(dict)
    return attributes


def _reduce_outsider(value: Any, kind: type) -> tuple[Any, ...] | None:
    if kind in (type(threading.Lock()), type(threading.RLock())):
        return threading.RLock, ()
    if kind is weakref.ref:
        return _dereferenced, (value(),)
    if stop_types.descends_from(kind, "ignite.engine.engine.Engine"):
        return _reduce_engine(value)
    if stop_types.descends_from(kind, triton_private.KERNEL_CLASS):
        return _triton_kernel, (triton_private.function_of(value),)
    if kind is torch.library.CustomOpDef:
        return torch_private.reduce_custom_op(value)
    is_file = issubclass(kind, io.IOBase) and value not in (sys.stdout, sys.stderr)
    named = stop_types.is_logger(kind) or stop_types.is_queue(kind) or stop_types.is_framework(kind)
    is_node = issubclass(kind, torch.autograd.graph.Node)  # such as an offloader keeps from a step
    is_absorbed = is_file or named or is_node or stop_types.descends_from(kind, *_ABSORBED)
    return (Absorber, ()) if is_absorbed else None
