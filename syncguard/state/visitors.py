"""Carries out the policy on each type: saves it, follows it, stops at it, or refuses it."""

from __future__ import annotations

import ctypes
import enum
import functools
import gc
import random
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from syncguard.base import layers, python_private, stacks, torch_private
from syncguard.base.errors import GUARD_IT
from syncguard.base.patching import patched
from syncguard.state import (
    containers,
    files,
    frameworks,
    memory,
    native_visitors,
    natives,
    policy,
    references,
    rng,
    stop_types,
)
from syncguard.state.containers import Binding, attribute_name
from syncguard.state.gates import AttributeGate, CallGate, LoadGate
from syncguard.state.graph_contents import GraphContents
from syncguard.state.instances import as_subclass, by_attributes, has_class_state, outside
from syncguard.state.obstacles import Obstacle

Visitor = Callable[[GraphContents, str, Any], None]

_HEAP_TYPE = 1 << 9
_MANY_ITEMS, _MANY_BYTES = 256, 1 << 20
"""These are the most items in a container, and the most bytes in a buffer, an array or a tensor,
that are saved at once. A larger one is parked if it lies behind a gate."""
_CACHE = type(functools.cache(abs))
_CELL = vars(types.CellType)["cell_contents"]


def _dict(graph: GraphContents, path: str, target: dict[Any, Any]) -> None:
    if dict.__len__(target) > _MANY_ITEMS and graph.parks(path, target):
        return
    graph.mapping(path, target)
    if isinstance(target, defaultdict):
        graph.add(f"{path}.default_factory", target.default_factory)
    if type(target) not in (dict, OrderedDict):
        by_attributes(graph, path, target)


def _collection(graph: GraphContents, path: str, target: Any) -> None:
    base: Any = next(kind for kind in (list, deque, set) if isinstance(target, kind))
    if base.__len__(target) > _MANY_ITEMS and graph.parks(path, target):
        return
    holder: containers.SavedSet | containers.SavedSequence
    if base is set:
        holder = graph.sets[id(target)] = containers.SavedSet(path, target)
    else:
        holder = containers.SavedSequence(path, target, base)
    graph.holders.append(holder)
    graph.items(path, holder.values)
    if type(target) is not base:
        by_attributes(graph, path, target)


def _frozen(graph: GraphContents, path: str, target: Any) -> None:
    base: Any = tuple if isinstance(target, tuple) else frozenset
    if base.__len__(target) <= _MANY_ITEMS or not graph.parks(path, target):
        graph.items(path, list(base.__iter__(target)))
        as_subclass(graph, path, target)


def _buffer(graph: GraphContents, path: str, target: Any) -> None:
    if len(target) <= _MANY_BYTES or not graph.parks(path, target):
        refill = functools.partial(target.__setitem__, slice(None))
        graph.holders.append(containers.Opaque(lambda: target[:], refill))
        as_subclass(graph, path, target)


def _c_data(graph: GraphContents, path: str, target: Any) -> None:
    def refill(saved: bytes) -> None:
        ctypes.memmove(ctypes.addressof(target), saved, len(saved))

    if graph.shared_mappings.holds(ctypes.addressof(target)):
        graph.refuse(path, target, "memory that is shared with another process")
    elif target._b_needsfree_:
        graph.holders.append(containers.Opaque(lambda: bytes(target), refill))
    else:
        graph.refuse(path, target, "memory that native code owns")


def _module(graph: GraphContents, path: str, module: torch.nn.Module) -> None:
    graph.modules.append(module)
    graph.layers.setdefault(id(module), layers.name_of(path))
    for name in torch_private.MODULE_TABLES:
        table = stop_types.namespace_of(module).get(name)
        if isinstance(table, dict) and graph.is_new(table):
            graph.mapping(path, table, attribute_name)
    if isinstance(module, torch.jit.ScriptModule):
        _scripted(graph, path, module)
        return
    by_attributes(graph, path, module)
    if torch.nn.utils.parametrize.is_parametrized(module):  # it has a class of its own
        graph.holders.append(containers.SavedClassAttributes(type(module)))
    has_rnn_dropout = isinstance(module, torch.nn.RNNBase) and module.dropout
    if has_rnn_dropout and next(module.parameters()).is_cuda:
        # cuDNN keeps that dropout's state where it cannot be saved, so replays go without.
        graph.shields.append(lambda: patched(module, "dropout", 0.0))


def _scripted(graph: GraphContents, path: str, module: torch.jit.ScriptModule) -> None:
    """Save a scripted module.

    C++ holds its attributes, and Python gets copies of all but tensors.
    """
    for name, value, assign in torch_private.script_attributes(module):
        graph.holders.append(containers.Opaque(lambda value=value: value, assign))  # type: ignore[misc]
        for tensor in torch_private.tensors_in(value):
            graph.add(f"{path}.{name}", tensor)
    for name, child in module.named_children():
        graph.add(f"{path}.{name}", child)


def _tensor(graph: GraphContents, path: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        if not (graph.way or graph.data_only):
            graph.way = _building_gate(graph, tensor)
        graph.refuse(path, tensor, "a lazy module", "It is checked once a real step has built it.")
        return
    is_parameter = isinstance(tensor, torch.nn.Parameter)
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
    by_attributes(graph, path, tensor)


def _building_gate(graph: GraphContents, tensor: torch.Tensor) -> int | None:
    """Gate a lazy tensor on the call that builds it, and return its region, or None if that ran."""
    materialize = torch.nn.UninitializedParameter.materialize
    gate = CallGate(id(materialize.__code__))
    return None if graph.gates.is_open(gate) else graph.gates.enter(tensor, gate)


def _array(graph: GraphContents, path: str, values: np.ndarray) -> None:
    is_large = values.nbytes > _MANY_BYTES or (values.dtype == object and values.size > _MANY_ITEMS)
    if not graph.data_only and files.is_mapped(values, graph.shared_mappings):
        files.visit_mapped(graph, values)
    elif not (is_large and graph.parks(path, values)):
        graph.arrays.append((path, values))
        if values.dtype == object:
            graph.items(path, values.ravel().tolist())
        as_subclass(graph, path, values)


def _foreign_array(graph: GraphContents, path: str, values: Any) -> None:
    graph.outside.append(values)
    graph.add(path, torch.as_tensor(values))


def _generator(graph: GraphContents, path: str, generator: Any) -> None:
    if isinstance(generator, np.random.Generator):
        graph.add(path, generator.bit_generator)
    elif isinstance(generator, rng.KINDS) and not isinstance(generator, random.SystemRandom):
        graph.holders.append(rng.holder_of(generator))
        graph.generators.append(generator)
    as_subclass(graph, path, generator)
    has_children = isinstance(generator, np.random.BitGenerator | np.random.SeedSequence)
    if has_children and not graph.data_only:  # it counts them where nothing can set the count
        count = object()  # this stands for the count, and the graph keeps it alive
        graph.is_new(count)
        graph.way = graph.gates.enter(count, "spawn")
        graph.bar(Obstacle("spawns random generators", path, is_code=True, way_out=GUARD_IT))


def _function(graph: GraphContents, path: str, function: types.FunctionType) -> None:
    if graph.data_only:
        return
    if (source := torch_private.uncompiled(function)) is not None:
        graph.compiled = True
        graph.gates.open_all(
            CallGate, LoadGate, str
        )  # it does not call the functions that it inlines
        graph.add(path, source)
        return
    code = function.__code__
    if stop_types.in_packages(function.__module__, torch_private.COMPILER_PACKAGES):
        return
    graph.functions.add(id(code))
    graph.is_new(python_private.spare_generator(function))
    is_users = stacks.is_users(code.co_filename)
    is_followed = is_users or stop_types.is_unknown_library(function.__globals__.get("__name__"))
    cells = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        graph.add(name, cell, LoadGate(id(code), name) if is_followed else CallGate(id(code)))
        cells[name] = Binding.through(name, _CELL, cell).value
    for part in (function.__defaults__, function.__kwdefaults__):
        if part:
            graph.add(f"{function.__name__}(defaults)", part, CallGate(id(code)))
    graph.mapping(function.__name__, function.__dict__, attribute_name)
    if is_users:
        references.follow_with_nested(graph, code, function.__globals__, cells)


def _cell(graph: GraphContents, path: str, cell: types.CellType) -> None:
    """Save a closure's variable, and queue its value unless that is a Python module.

    Of a module, only the attributes that the function refers to are followed.
    """
    binding = Binding.through(path, _CELL, cell)
    graph.holders.append(binding)
    if not issubclass(type(binding.value), types.ModuleType):
        graph.add(path, binding.value)


def _class(graph: GraphContents, path: str, kind: type) -> None:
    if graph.data_only:
        return
    if (found := natives.of_constructor(kind)) and not graph.vouches_for(found.name):
        graph.refuse_code(found)
        return
    is_frozen = not kind.__flags__ & _HEAP_TYPE or isinstance(kind, enum.EnumMeta)
    if is_frozen or not has_class_state(kind):
        return
    graph.way = None  # every instance leads here
    holder = containers.SavedClassAttributes(kind)
    is_users = stop_types.is_users_class(kind)
    graph.holders.append(holder)
    for name, value in holder.saved.items():
        if natives.refused_code(getattr(value, "__func__", value) if _wraps(value) else value):
            graph.add(f"{kind.__name__}.{name}", value, None if name.startswith("__") else name)
        elif (is_users or type(value) is _CACHE) if callable(value) else not name.startswith("__"):
            is_plain = type(value) is types.FunctionType or name.startswith("__")
            graph.add(f"{kind.__name__}.{name}", value, None if is_plain or _wraps(value) else name)
    for base in kind.__bases__:
        graph.add(base.__name__, base)


def _wraps(member: object) -> bool:
    return type(member) in (staticmethod, classmethod)


def _python_module(graph: GraphContents, path: str, module: types.ModuleType) -> None:
    """Visit a Python module that the step has as a value, following only attributes it uses."""
    if graph.data_only or not stop_types.has_state(module):
        return
    if stop_types.is_users_module(module) or not graph.parks(path, module):
        graph.by_name(path, stop_types.namespace_of(module))


def _framework(graph: GraphContents, path: str, root: Any) -> None:
    """Save a trainer's or an engine's attributes, and visit only those that the step uses."""
    graph.outside.append(root)
    graph.holders.append(
        containers.SavedMapping(path, stop_types.namespace_of(root), attribute_name)
    )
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


def _engine_state(graph: GraphContents, path: str, state: Any) -> None:
    """Save an Ignite engine's `State`, and park its `dataloader`.

    The loader may be any iterable, such as a list of batches that a thread is refilling.
    """
    loader = state.dataloader
    if type(loader) not in containers.PLAIN and graph.is_new(loader) and not graph.data_only:
        region = graph.gates.enter(loader, AttributeGate(type(state), "dataloader", id(loader)))
        assert region is not None
        graph.gates.park(region, f"{path}.dataloader", loader)
    by_attributes(graph, path, state)


def _loader(graph: GraphContents, path: str, loader: Any) -> None:
    """Park a DataLoader, so that its dataset and sampler are saved only if the step uses it."""
    if graph.data_only:
        outside(graph, path, loader)
    elif not graph.parks(path, loader):
        by_attributes(graph, path, loader)


def _cached_function(graph: GraphContents, path: str, function: Any) -> None:
    """Save the `lru_cache` of a function, as far as that can be done.

    A library's cache keeps its entries, and only the objects in them are saved.
    """
    graph.add(path, wrapped := function.__wrapped__)
    if not isinstance(code := getattr(wrapped, "__code__", None), types.CodeType):
        return
    is_users, size = stacks.is_users(code.co_filename), function.cache_info()
    if not (is_users or stop_types.is_unknown_library(getattr(wrapped, "__module__", None))):
        return
    held = gc.get_referents(function)
    tables = [each for each in held if type(each) is dict]
    if is_users and not size.currsize:
        graph.holders.append(containers.Opaque(lambda: None, lambda _: function.cache_clear()))
    elif is_users and size.maxsize is None:
        graph.items(path, tables)
    else:
        graph.kept_caches.add(id(code))
        if size.maxsize is None:
            graph.items(path, [value for table in tables for value in table.values()])
        else:
            graph.items(path, [each for each in held if type(each) is not dict])


def _iterator(graph: GraphContents, path: str, iterator: Any) -> None:
    if getattr(iterator, "gi_frame", True) is not None:
        graph.refuse(path, iterator, "an iterator, which cannot be rewound")


def _stream(graph: GraphContents, path: str, stream: Any) -> None:
    graph.outside.append(stream)
    if isinstance(stream, torch.cuda.Stream):
        graph.streams.setdefault(int(stream.cuda_stream), path)


def _logger(graph: GraphContents, path: str, logger: object) -> None:
    """List a logger for muting, and save its attributes unless it is a known library's own.

    A framework's logger makes its writer on first use, and must not keep one made in a replay.
    """
    graph.outside.append(logger)
    graph.loggers.append(logger)
    if has_class_state(type(logger)):
        as_subclass(graph, path, logger)
    elif stop_types.descends_from(type(logger), *frameworks.named("logger_types")):
        namespace = stop_types.namespace_of(logger)
        graph.holders.append(containers.SavedMapping(path, namespace, attribute_name))


def _queue(graph: GraphContents, path: str, queue: object) -> None:
    _signal(graph, path, queue)
    graph.paths[id(queue)] = path
    if python_private.is_native_class(type(queue)) and not graph.data_only:
        graph.refuse(path, queue, "a queue, which cannot be rewound")


def _lock(graph: GraphContents, path: str, lock: object) -> None:
    graph.locks.append((path, lock))
    (_signal if isinstance(lock, threading.Condition) else outside)(graph, path, lock)


def _collective(graph: GraphContents, path: str, work: object) -> None:
    _signal(graph, path, work)
    graph.collectives.append((path, work))


def _signal(graph: GraphContents, path: str, signal: object) -> None:
    graph.outside.append(signal)
    graph.signals.append(signal)
    if isinstance(signal, threading.Thread) and has_class_state(type(signal)):
        for name in python_private.THREAD_HANDLES:
            graph.is_new(getattr(signal, name, None))
        as_subclass(graph, path, signal)


def _weak(graph: GraphContents, path: str, reference: Any) -> None:
    try:
        is_proxy = type(reference) in weakref.ProxyTypes
        graph.add(path, reference.__repr__.__self__ if is_proxy else reference())
    except (ReferenceError, AttributeError):
        graph.outside.append(reference)


def _referents(graph: GraphContents, path: str, value: object) -> None:
    for each in gc.get_referents(value):
        graph.add(path, each)


_VISITORS: dict[str, Visitor] = {
    "array": _array,
    "buffer": _buffer,
    "c data": _c_data,
    "cache": _cached_function,
    "cell": _cell,
    "class": _class,
    "collection": _collection,
    "collective": _collective,
    "context variable": lambda graph, path, variable: graph.add(path, variable.get(None)),
    "dict": _dict,
    "engine state": _engine_state,
    "fields": native_visitors.visit_fields,
    "file": files.visit,
    "foreign array": _foreign_array,
    "frozen": _frozen,
    "function": _function,
    "generator": _generator,
    "loader": _loader,
    "lock": _lock,
    "logger": _logger,
    "module": _module,
    "opaque": outside,
    "python module": _python_module,
    "queue": _queue,
    "referents": _referents,
    "script object": native_visitors.visit_script_object,
    "signal": _signal,
    "storage": native_visitors.visit_storage,
    "stream": _stream,
    "tensor": _tensor,
    "tokenizer": native_visitors.visit_tokenizer,
    "weak": _weak,
}
_NOT_LOOKED_INTO = (policy.OPAQUE, policy.SERVICE, policy.COMPILES, policy.TRACKER)


@functools.lru_cache(maxsize=4096)
def visitor_for(kind: type) -> Visitor:
    """Return a type's visitor, by the policy's row for its nearest base or for its package."""
    if natives.is_function_type(kind):
        return native_visitors.visit_native_function
    inside = natives.of_class(kind)
    if issubclass(kind, type):
        return _class
    if any(each.is_refused for each in inside):
        return native_visitors.visit_native_object
    names = [*map(stop_types.name_of, kind.__mro__), *(each.name for each in inside)]
    rules = filter(None, map(policy.own_rule, names))
    known = [_VISITORS[rule.detail] for rule in rules if rule.detail in _VISITORS]
    if known:
        return _module if _module in known else known[0]
    rule = None if stop_types.is_users_class(kind) else policy.rule_for(names[0])
    is_opaque = stop_types.descends_from(kind, *frameworks.named("opaque_types"))
    is_part = stop_types.descends_from(kind, *frameworks.named("part_types"))
    by_name: tuple[tuple[bool, Visitor], ...] = (
        (stop_types.is_logger(kind), _logger),
        (stop_types.is_framework(kind) or is_part, _framework),
        (is_opaque or rule in _NOT_LOOKED_INTO, outside),
        (
            rule is not None and rule.treatment is policy.Treatment.REFUSED,
            native_visitors.visit_refused_python_object,
        ),
        (_cannot_rewind(kind), _iterator),
        (any(each.rule is policy.COMPUTES for each in inside), native_visitors.visit_hidden_state),
    )
    return next((visitor for applies, visitor in by_name if applies), by_attributes)


frameworks.on_change.append(visitor_for.cache_clear)


def _cannot_rewind(kind: type) -> bool:
    """Return whether a type is an iterator whose position cannot be restored.

    An iterator written in Python keeps its position in attributes, and those are saved.
    """
    advance = getattr(kind, "__next__", None)
    is_native = advance is not None and not isinstance(advance, types.FunctionType)
    return is_native or stop_types.descends_from(kind, torch_private.LOADER_ITERATOR)
