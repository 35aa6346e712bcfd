"""What ObjectGraph does with each type: save it, follow it, stop at it, or refuse to replay."""

from __future__ import annotations

import array
import contextvars
import ctypes
import functools
import gc
import io
import random
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from syncguard.base import layers, stacks, torch_private
from syncguard.base.patching import patched
from syncguard.state import containers, files, frameworks, memory, rng, stop_types
from syncguard.state.containers import Binding, attribute_name
from syncguard.state.gates import Attribute, Call

if TYPE_CHECKING:
    from syncguard.state.object_graph import ObjectGraph

Visitor = Callable[["ObjectGraph", str, Any], None]

_MANY_ITEMS, _MANY_BYTES = 256, 1 << 20
_CELL = vars(types.CellType)["cell_contents"]
_CACHED = type(functools.cache(len))
_C_DATA = (ctypes.Array, ctypes.Structure, ctypes.Union, ctypes.c_int.__base__)


def _dict(graph: ObjectGraph, path: str, target: dict[Any, Any]) -> None:
    if dict.__len__(target) > _MANY_ITEMS and graph.parks(path, target):
        return
    graph.mapping(path, target)
    if isinstance(target, defaultdict):
        graph.add(f"{path}.default_factory", target.default_factory)
    if type(target) not in (dict, OrderedDict):
        _object(graph, path, target)


def _collection(graph: ObjectGraph, path: str, target: Any) -> None:
    base: Any = next(kind for kind in (list, deque, set) if isinstance(target, kind))
    if base.__len__(target) > _MANY_ITEMS and graph.parks(path, target):
        return
    holder = containers.Set(target) if base is set else containers.Sequence(path, target, base)
    graph.holders.append(holder)
    graph.items(path, holder.values)
    if type(target) is not base:
        _object(graph, path, target)


def _frozen(graph: ObjectGraph, path: str, target: Any) -> None:
    base: Any = tuple if isinstance(target, tuple) else frozenset
    if base.__len__(target) <= _MANY_ITEMS or not graph.parks(path, target):
        graph.items(path, list(base.__iter__(target)))


def _buffer(graph: ObjectGraph, path: str, target: Any) -> None:
    if len(target) <= _MANY_BYTES or not graph.parks(path, target):
        refill = functools.partial(target.__setitem__, slice(None))
        graph.holders.append(containers.Opaque(lambda: target[:], refill))


def _c_data(graph: ObjectGraph, path: str, target: Any) -> None:
    def refill(saved: bytes) -> None:
        ctypes.memmove(ctypes.addressof(target), saved, len(saved))

    if target._b_needsfree_:
        graph.holders.append(containers.Opaque(lambda: bytes(target), refill))
    else:
        graph.refuse(path, target, "memory that may be shared with another process")


def _object(graph: ObjectGraph, path: str, target: Any) -> None:
    kind: type = type(target)
    has_dict, slots, classes = _layout(kind)
    if issubclass(kind, torch.optim.Optimizer):
        graph.optimizers.append(target)
    if has_dict and graph.is_new(namespace := stop_types.namespace_of(target)):
        graph.mapping(path, namespace, attribute_name, kind)
        graph.holders.append(containers.Class(target))
    for name, descriptor in slots:
        graph.bind(f"{path}.{name}", Binding.through(f"{path}.{name}", descriptor, target))
    for each in classes:
        graph.add(each.__name__, each)


def _extension(graph: ObjectGraph, path: str, target: Any) -> None:
    if graph.data_only or graph.in_library:
        _object(graph, path, target)
    else:
        graph.refuse(path, target, f"a {type(target).__name__}, whose state Python cannot see")


def _module(graph: ObjectGraph, path: str, module: torch.nn.Module) -> None:
    graph.modules.append(module)
    graph.layers.setdefault(id(module), layers.name_of(path))
    for name in torch_private.MODULE_TABLES:
        table = stop_types.namespace_of(module).get(name)
        if isinstance(table, dict) and graph.is_new(table):
            graph.mapping(path, table, attribute_name)
    if isinstance(module, torch.jit.ScriptModule):
        _scripted(graph, path, module)
        return
    _object(graph, path, module)
    if torch.nn.utils.parametrize.is_parametrized(module):  # it has a class of its own
        graph.holders.append(containers.ClassAttributes(type(module)))
    has_rnn_dropout = isinstance(module, torch.nn.RNNBase) and module.dropout
    if has_rnn_dropout and next(module.parameters()).is_cuda:
        # cuDNN keeps that dropout's state where it cannot be saved, so replays go without.
        graph.shields.append(lambda: patched(module, "dropout", 0.0))


def _scripted(graph: ObjectGraph, path: str, module: torch.jit.ScriptModule) -> None:
    """Its attributes are held in C++, and Python gets copies of all but the tensors."""
    for name, value, assign in torch_private.script_attributes(module):
        graph.holders.append(containers.Opaque(lambda value=value: value, assign))  # type: ignore[misc]
        for tensor in torch_private.tensors_in(value):
            graph.add(f"{path}.{name}", tensor)
    for name, child in module.named_children():
        graph.add(f"{path}.{name}", child)


def _tensor(graph: ObjectGraph, path: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        graph.way = graph.way or (None if graph.data_only else _building_gate(graph, tensor))
        graph.refuse(path, tensor, "a lazy module", "It is checked once a real step has built it.")
        return
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    if is_parameter and _is_shared_with_processes(tensor):
        graph.refuse(path, tensor, "a parameter in shared memory, where other processes may write")
        return
    is_data = not (is_parameter or tensor.requires_grad) and graph.parks_tensors
    is_large_data = is_data and tensor.numel() * tensor.element_size() > _MANY_BYTES
    if is_large_data and graph.parks(path, tensor):
        return
    graph.way = None  # autograd holds its gradient and its hooks too
    graph.tensor_names.setdefault(id(tensor), path)
    graph.tensors.append((path, tensor))
    if (memory.is_leaf(tensor) or tensor.retains_grad) and tensor.grad is not None:
        graph.add(f"{path}.grad", tensor.grad)
    for name in torch_private.TENSOR_HOOKS:
        if (hooks := getattr(tensor, name)) is not None:
            graph.add(f"{path}.{name}", hooks)
    if tensor.is_nested and tensor.layout == torch.strided and not graph.data_only:
        graph.add(f"{path}.values()", tensor.detach().values())
    _object(graph, path, tensor)


def _building_gate(graph: ObjectGraph, tensor: torch.Tensor) -> int | None:
    materialize = torch.nn.UninitializedParameter.materialize
    gate = Call(id(materialize.__code__))
    return None if graph.gates.is_open(gate) else graph.gates.enter(tensor, gate)


def _is_shared_with_processes(tensor: torch.Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not torch_private.wraps_tensors(tensor)
    return tensor.is_cpu and is_plain and tensor.is_shared()


def _array(graph: ObjectGraph, path: str, values: np.ndarray) -> None:
    is_large = values.nbytes > _MANY_BYTES or (values.dtype == object and values.size > _MANY_ITEMS)
    if files.is_mapped(values) and not graph.data_only:
        files.visit_mapped(graph, values)
    elif not (is_large and graph.parks(path, values)):
        graph.arrays.append((path, values))
        if values.dtype == object:
            graph.items(path, values.ravel().tolist())


def _foreign_array(graph: ObjectGraph, path: str, values: Any) -> None:
    graph.outside.append(values)
    graph.add(path, torch.as_tensor(values))


def _generator(graph: ObjectGraph, path: str, generator: Any) -> None:
    if not isinstance(generator, random.SystemRandom):
        graph.holders.append(rng.holder_of(generator))


def _function(graph: ObjectGraph, path: str, function: types.FunctionType) -> None:
    if graph.data_only:
        return
    if (source := torch_private.uncompiled(function)) is not None:
        graph.compiled = True
        graph.gates.open_all(Call, str)  # compiled code does not call the functions that it inlines
        graph.add(path, source)
        return
    code = function.__code__
    if stop_types.in_packages(function.__module__, torch_private.COMPILER_PACKAGES):
        return
    graph.functions.add(id(code))
    gate = Call(id(code))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        graph.add(name, cell, gate)
    for part in (function.__defaults__, function.__kwdefaults__):
        if part:
            graph.add(f"{function.__name__}(defaults)", part, gate)
    graph.mapping(function.__name__, function.__dict__, attribute_name)
    if stacks.is_users(code.co_filename):
        graph.follow_code(code, function.__globals__)


def _class(graph: ObjectGraph, path: str, kind: type) -> None:
    if graph.data_only or not _has_state(kind) or stop_types.is_outside(type(kind)):
        return
    graph.way = None  # every instance leads here
    holder = containers.ClassAttributes(kind)
    is_users = stop_types.is_users_class(kind)
    graph.holders.append(holder)
    for name, value in holder.saved.items():
        if is_users if callable(value) else not name.startswith("__"):
            graph.add(f"{kind.__name__}.{name}", value, None if callable(value) else name)
    for base in kind.__bases__:
        graph.add(base.__name__, base)


def _has_state(kind: type) -> bool:
    module = getattr(kind, "__module__", None)
    return stop_types.is_users_class(kind) or stop_types.is_unknown_library(module)


def _python_module(graph: ObjectGraph, path: str, module: types.ModuleType) -> None:
    namespace = stop_types.namespace_of(module)
    name = namespace.get("__name__")
    has_state = stop_types.is_users_module(module) or stop_types.is_unknown_library(name)
    if has_state and not graph.data_only:
        graph.by_name(path, namespace)


def _framework(graph: ObjectGraph, path: str, root: Any) -> None:
    """Its attributes are put back, but only those that the step's code names are looked into."""
    graph.outside.append(root)
    graph.holders.append(containers.Mapping(path, stop_types.namespace_of(root), attribute_name))
    if not graph.data_only:
        graph.by_name(path, stop_types.namespace_of(root))
        kind: type = type(root)
        graph.getters.update((code, f"{path}.{name}") for code, name in _properties(kind))
        graph.items(path, [kind for kind in type(root).__mro__ if stop_types.is_users_class(kind)])


@functools.lru_cache(maxsize=64)
def _properties(kind: type) -> list[tuple[int, str]]:
    members = [pair for base in kind.__mro__ for pair in vars(base).items()]
    getters = ((each.fget, name) for name, each in members if isinstance(each, property))
    return [(id(f.__code__), name) for f, name in getters if isinstance(f, types.FunctionType)]


def _engine_state(graph: ObjectGraph, path: str, state: Any) -> None:
    """Its loader may be any iterable, such as a list of batches that a thread is refilling."""
    loader = state.dataloader
    if type(loader) not in containers.PLAIN and graph.is_new(loader) and not graph.data_only:
        region = graph.gates.enter(loader, Attribute(type(state), "dataloader", id(loader)))
        assert region is not None
        graph.gates.park(region, f"{path}.dataloader", loader)
    _object(graph, path, state)


def _loader(graph: ObjectGraph, path: str, loader: Any) -> None:
    """Its dataset and its sampler are state only for a step that goes to them."""
    if graph.data_only:
        outside(graph, path, loader)
    elif not graph.parks(path, loader):
        _object(graph, path, loader)


def _cached_function(graph: ObjectGraph, path: str, function: Any) -> None:
    graph.add(path, function.__wrapped__)
    code = getattr(function.__wrapped__, "__code__", None)
    if code is None or not stacks.is_users(code.co_filename):
        return
    held = gc.get_referents(function)
    if not function.cache_info().currsize:
        graph.holders.append(containers.Opaque(lambda: None, lambda _: function.cache_clear()))
    elif function.cache_info().maxsize is None:
        graph.items(path, [each for each in held if type(each) is dict])
    else:  # a bounded cache's own table belongs to C code, so a miss must not happen
        graph.items(path, [each for each in held if type(each) is not dict])
        if not graph.data_only:
            miss = _CacheMiss()
            graph.is_new(miss)
            graph.way = graph.gates.enter(miss, Call(id(code)))
            _cache_miss(graph, path, miss)


class _CacheMiss:
    """Stands for the entry that a bounded cache would gain."""


def _cache_miss(graph: ObjectGraph, path: str, miss: _CacheMiss) -> None:
    graph.refuse(path, miss, "a bounded lru_cache that lacks the entry")


def _iterator(graph: ObjectGraph, path: str, iterator: Any) -> None:
    if getattr(iterator, "gi_frame", True) is not None:
        graph.refuse(path, iterator, "an iterator, which cannot be rewound")


def _stream(graph: ObjectGraph, path: str, stream: Any) -> None:
    graph.outside.append(stream)
    if isinstance(stream, torch.cuda.Stream):
        graph.streams.setdefault(int(stream.cuda_stream), path)


def _logger(graph: ObjectGraph, path: str, logger: object) -> None:
    """A framework's logger makes its writer on first use, and must not keep a replay's."""
    graph.outside.append(logger)
    graph.loggers.append(logger)
    if stop_types.descends_from(type(logger), *frameworks.named("logger_types")):
        namespace = stop_types.namespace_of(logger)
        graph.holders.append(containers.Mapping(path, namespace, attribute_name))


def _queue(graph: ObjectGraph, path: str, queue: object) -> None:
    _signal(graph, path, queue)
    graph.paths[id(queue)] = path


def _lock(graph: ObjectGraph, path: str, lock: object) -> None:
    graph.locks.append((path, lock))
    (_signal if stop_types.is_signal(type(lock)) else outside)(graph, path, lock)


def _collective(graph: ObjectGraph, path: str, work: object) -> None:
    _signal(graph, path, work)
    graph.collectives.append((path, work))


def _signal(graph: ObjectGraph, path: str, signal: object) -> None:
    graph.outside.append(signal)
    graph.signals.append(signal)


def outside(graph: ObjectGraph, path: str, value: object) -> None:
    graph.outside.append(value)
    if isinstance(value, torch.library.CustomOpDef):
        graph.items(path, [each for each in vars(value).values() if callable(each)])


def _through(*names: str) -> Visitor:
    def visit(graph: ObjectGraph, path: str, value: Any) -> None:
        for name in names:
            graph.add(path, getattr(value, name, None))

    return visit


def _proxy(graph: ObjectGraph, path: str, proxy: Any) -> None:
    try:
        graph.add(path, proxy.__repr__.__self__)
    except (ReferenceError, AttributeError):
        graph.outside.append(proxy)


def _referents(graph: ObjectGraph, path: str, value: object) -> None:
    for each in gc.get_referents(value):
        graph.add(path, each)


_BY_TYPE: tuple[tuple[Any, Visitor], ...] = (
    (weakref.ProxyTypes, _proxy),
    (weakref.ref, lambda graph, path, reference: graph.add(path, reference())),
    (torch.Tensor, _tensor),
    (torch.nn.Module, _module),
    (torch.Stream, _stream),
    (np.ndarray, _array),
    (rng.KINDS, _generator),
    (np.random.Generator, _through("bit_generator")),
    (dict, _dict),
    ((list, deque, set), _collection),
    ((tuple, frozenset), _frozen),
    ((bytearray, array.array), _buffer),
    (_C_DATA, _c_data),
    (type, _class),
    (types.ModuleType, _python_module),
    (types.FunctionType, _function),
    (types.MethodType, _through("__self__", "__func__")),
    ((types.BuiltinMethodType, types.MethodWrapperType), _through("__self__")),
    ((staticmethod, classmethod), _through("__func__")),
    (property, _through("fget", "fset")),
    (functools.partial, _through("func", "args", "keywords")),
    (
        types.CellType,
        lambda graph, path, cell: graph.bind(path, Binding.through(path, _CELL, cell)),
    ),
    (contextvars.ContextVar, lambda graph, path, variable: graph.add(path, variable.get(None))),
    (memoryview, _referents),
    (type({}.values()), _referents),
    (types.MappingProxyType, _referents),
    (_CACHED, _cached_function),
    (_CacheMiss, _cache_miss),
    (io.IOBase, files.visit),
    (torch.utils.data.DataLoader, _loader),
)


@functools.lru_cache(maxsize=4096)
def visitor_for(kind: type) -> Visitor:
    for kinds, visitor in _BY_TYPE:
        if issubclass(kind, kinds):
            return visitor
    by_name: tuple[tuple[bool, Visitor], ...] = (
        (stop_types.is_logger(kind), _logger),
        (stop_types.is_queue(kind), _queue),
        (stop_types.is_lock(kind), _lock),
        (stop_types.is_collective(kind), _collective),
        (stop_types.is_signal(kind), _signal),
        (stop_types.is_framework(kind) or stop_types.is_framework_part(kind), _framework),
        (stop_types.descends_from(kind, "ignite.engine.events.State"), _engine_state),
        (stop_types.descends_from(kind, "_csv.writer", "builtins.managedbuffer"), _referents),
        (stop_types.is_outside(kind), outside),
        (stop_types.descends_from(kind, "cupy.ndarray"), _foreign_array),
        (_cannot_rewind(kind), _iterator),
        (stop_types.hides_state(kind), _extension),
    )
    return next((visitor for applies, visitor in by_name if applies), _object)


frameworks.on_change.append(visitor_for.cache_clear)


def _cannot_rewind(kind: type) -> bool:
    """An iterator written in Python keeps its place in attributes, and those are put back."""
    advance = getattr(kind, "__next__", None)
    is_native = advance is not None and not isinstance(advance, types.FunctionType)
    return is_native or stop_types.descends_from(kind, torch_private.LOADER_ITERATOR)


@functools.lru_cache(maxsize=4096)
def _layout(kind: type) -> tuple[bool, list[tuple[str, Any]], list[type]]:
    has_dict = kind.__dictoffset__ != 0 or stop_types.descends_from(kind, "_thread._local")
    return has_dict, stop_types.slots_of(kind), list(filter(_has_state, kind.__mro__))
