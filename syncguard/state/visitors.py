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
from typing import TYPE_CHECKING, Any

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
    natives,
    policy,
    references,
    rng,
    stop_types,
)
from syncguard.state.containers import Binding, attribute_name
from syncguard.state.gates import Attribute, Call, Load

if TYPE_CHECKING:
    from syncguard.state.object_graph import ObjectGraph

Visitor = Callable[["ObjectGraph", str, Any], None]

_HEAP_TYPE = 1 << 9
_MANY_ITEMS, _MANY_BYTES = 256, 1 << 20
_CELL = vars(types.CellType)["cell_contents"]
_STATELESS_SCRIPT_CLASSES = ("quantized", "sparse", "c10d", "profiler", "rnn", "mkldnn", "xnnpack")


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
    holder: containers.Set | containers.Sequence
    if base is set:
        holder = graph.sets[id(target)] = containers.Set(path, target)
    else:
        holder = containers.Sequence(path, target, base)
    graph.holders.append(holder)
    graph.items(path, holder.values)
    if type(target) is not base:
        _object(graph, path, target)


def _frozen(graph: ObjectGraph, path: str, target: Any) -> None:
    base: Any = tuple if isinstance(target, tuple) else frozenset
    if base.__len__(target) <= _MANY_ITEMS or not graph.parks(path, target):
        graph.items(path, list(base.__iter__(target)))
        _subclass(graph, path, target)


def _buffer(graph: ObjectGraph, path: str, target: Any) -> None:
    if len(target) <= _MANY_BYTES or not graph.parks(path, target):
        refill = functools.partial(target.__setitem__, slice(None))
        graph.holders.append(containers.Opaque(lambda: target[:], refill))
        _subclass(graph, path, target)


def _c_data(graph: ObjectGraph, path: str, target: Any) -> None:
    def refill(saved: bytes) -> None:
        ctypes.memmove(ctypes.addressof(target), saved, len(saved))

    if graph.shared_mappings.holds(ctypes.addressof(target)):
        graph.refuse(path, target, "memory that is shared with another process")
    elif target._b_needsfree_:
        graph.holders.append(containers.Opaque(lambda: bytes(target), refill))
    else:
        graph.refuse(path, target, "memory that native code owns")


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
        graph.libraries.add(str(each.__module__).partition(".")[0])
        graph.add(each.__name__, each)


def _subclass(graph: ObjectGraph, path: str, target: Any) -> None:
    """Save what a subclass adds to a known type, such as a masked array's mask."""
    if not (graph.data_only or python_private.is_native_class(type(target))):
        _object(graph, path, target)


def _hidden_state(graph: ObjectGraph, path: str, target: Any) -> None:
    found = natives.of_class(type(target))
    if graph.data_only or any(graph.vouches_for(each.name) for each in found):
        _object(graph, path, target)
    else:
        graph.refuse(path, target, f"a {type(target).__name__}, whose state Python cannot see")


def _native_object(graph: ObjectGraph, path: str, target: Any) -> None:
    """Its slots run when it is indexed or added to, and no profile function sees that."""
    found = next(each for each in natives.of_class(type(target)) if each.is_refused)
    if graph.data_only or graph.vouches_for(found.name):
        _object(graph, path, target)
    else:
        graph.refuse_code(found)


def _native_function(graph: ObjectGraph, path: str, function: Any) -> None:
    if graph.data_only:
        outside(graph, path, function)
        return
    is_builtin = isinstance(function, types.BuiltinFunctionType)
    subject = function.__self__ if is_builtin and natives.owner_of(function) else None
    if id(subject) in graph.excluded:
        return
    if found := natives.refused_code(function) or files.written_by(subject, function):
        graph.refuse_code(found)
    graph.add(path, subject if is_builtin else getattr(function, "__self__", None))


def _refused_python_object(graph: ObjectGraph, path: str, target: Any) -> None:
    """The fence refuses its methods, so it is not looked into."""
    graph.libraries.add(type(target).__module__.partition(".")[0])
    outside(graph, path, target)


def _fields(graph: ObjectGraph, path: str, target: Any) -> None:
    """Save a Cython object whose whole state is in fields that Python can read."""
    if graph.parks(path, target):
        return
    kind: type = type(target)
    for base in natives.native_bases(kind):
        for name, field in vars(base).items():
            is_field = isinstance(field, types.GetSetDescriptorType) and not name.startswith("__")
            binding = Binding.through(f"{path}.{name}", field, target) if is_field else None
            if binding is not None and binding.is_stored:
                graph.bind(f"{path}.{name}", binding)
    _object(graph, path, target)


def _tokenizer(graph: ObjectGraph, path: str, tokenizer: Any) -> None:
    """Transformers sets its padding and its truncation anew for each call."""

    def holder(name: str) -> containers.Holder:
        def assign(saved: dict[str, Any] | None) -> None:
            if getattr(tokenizer, name) != saved:
                getattr(tokenizer, f"enable_{name}" if saved else f"no_{name}")(**saved or {})

        return containers.Opaque(lambda: getattr(tokenizer, name), assign)

    graph.holders += map(holder, ("padding", "truncation"))


def _script_object(graph: ObjectGraph, path: str, target: Any) -> None:
    """Torch's own such classes are packed weights and handles. Anyone else's may count."""
    names = torch_private.script_class_name(target).split(".")
    is_native = names[1:3] == ["torch", "classes"]
    if graph.data_only or not is_native or names[3] in _STATELESS_SCRIPT_CLASSES:
        _object(graph, path, target)
    else:
        graph.refuse(path, target, f"a {names[-1]}, whose state Python cannot see")


def _storage(graph: ObjectGraph, path: str, storage: Any) -> None:
    if not graph.data_only and storage.nbytes():
        with torch_private.no_modes():
            graph.add(path, memory.Span(storage, 0, storage.nbytes(), []).bytes())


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


def _array(graph: ObjectGraph, path: str, values: np.ndarray) -> None:
    is_large = values.nbytes > _MANY_BYTES or (values.dtype == object and values.size > _MANY_ITEMS)
    if not graph.data_only and files.is_mapped(values, graph.shared_mappings):
        files.visit_mapped(graph, values)
    elif not (is_large and graph.parks(path, values)):
        graph.arrays.append((path, values))
        if values.dtype == object:
            graph.items(path, values.ravel().tolist())
        _subclass(graph, path, values)


def _foreign_array(graph: ObjectGraph, path: str, values: Any) -> None:
    graph.outside.append(values)
    graph.add(path, torch.as_tensor(values))


def _generator(graph: ObjectGraph, path: str, generator: Any) -> None:
    if isinstance(generator, np.random.Generator):
        graph.add(path, generator.bit_generator)
    elif isinstance(generator, rng.KINDS) and not isinstance(generator, random.SystemRandom):
        graph.holders.append(rng.holder_of(generator))
    _subclass(graph, path, generator)
    if (
        isinstance(generator, np.random.BitGenerator | np.random.SeedSequence)
        and not graph.data_only
    ):
        spawning = object()  # it counts its children where nothing can set the count
        graph.is_new(spawning)
        graph.way = graph.gates.enter(spawning, "spawn")
        graph.refuse(path, generator, "a random generator that it spawns others from", GUARD_IT)


def _function(graph: ObjectGraph, path: str, function: types.FunctionType) -> None:
    if graph.data_only:
        return
    if (source := torch_private.uncompiled(function)) is not None:
        graph.compiled = True
        graph.gates.open_all(Call, Load, str)  # it does not call the functions that it inlines
        graph.add(path, source)
        return
    code = function.__code__
    if stop_types.in_packages(function.__module__, torch_private.COMPILER_PACKAGES):
        return
    graph.functions.add(id(code))
    is_users = stacks.is_users(code.co_filename)
    is_followed = is_users or stop_types.is_unknown_library(function.__globals__.get("__name__"))
    cells = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        graph.add(name, cell, Load(id(code), name) if is_followed else Call(id(code)))
        cells[name] = Binding.through(name, _CELL, cell).value
    for part in (function.__defaults__, function.__kwdefaults__):
        if part:
            graph.add(f"{function.__name__}(defaults)", part, Call(id(code)))
    graph.mapping(function.__name__, function.__dict__, attribute_name)
    if is_users:
        references.follow_with_nested(graph, code, function.__globals__, cells)


def _cell(graph: ObjectGraph, path: str, cell: types.CellType) -> None:
    """Of a module, only what the function names is followed."""
    binding = Binding.through(path, _CELL, cell)
    graph.holders.append(binding)
    if not isinstance(binding.value, types.ModuleType):
        graph.add(path, binding.value)


def _class(graph: ObjectGraph, path: str, kind: type) -> None:
    if graph.data_only:
        return
    if (found := natives.of_constructor(kind)) and not graph.vouches_for(found.name):
        graph.refuse_code(found)
        return
    is_frozen = not kind.__flags__ & _HEAP_TYPE or isinstance(kind, enum.EnumMeta)
    if is_frozen or not _has_state(kind):
        return
    graph.way = None  # every instance leads here
    holder = containers.ClassAttributes(kind)
    is_users = stop_types.is_users_class(kind)
    graph.holders.append(holder)
    for name, value in holder.saved.items():
        if natives.refused_code(getattr(value, "__func__", value) if _wraps(value) else value):
            graph.add(f"{kind.__name__}.{name}", value, None if name.startswith("__") else name)
        elif is_users if callable(value) else not name.startswith("__"):
            is_plain = isinstance(value, types.FunctionType) or name.startswith("__")
            graph.add(f"{kind.__name__}.{name}", value, None if is_plain or _wraps(value) else name)
    for base in kind.__bases__:
        graph.add(base.__name__, base)


def _wraps(member: object) -> bool:
    return type(member) in (staticmethod, classmethod)


def _has_state(kind: type) -> bool:
    module = getattr(kind, "__module__", None)
    return stop_types.is_users_class(kind) or stop_types.is_unknown_library(module)


def _python_module(graph: ObjectGraph, path: str, module: types.ModuleType) -> None:
    """Visit a module that the step holds as a value, so that any of its names may be used."""
    if graph.data_only or not stop_types.has_state(module):
        return
    if stop_types.is_users_module(module) or not graph.parks(path, module):
        graph.by_name(path, stop_types.namespace_of(module))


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
    else:
        graph.items(path, [each for each in held if type(each) is not dict])
        graph.bounded_caches.add(id(code))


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
    if python_private.is_native_class(type(queue)) and not graph.data_only:
        graph.refuse(path, queue, "a queue, which cannot be rewound")


def _lock(graph: ObjectGraph, path: str, lock: object) -> None:
    graph.locks.append((path, lock))
    (_signal if isinstance(lock, threading.Condition) else outside)(graph, path, lock)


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


def _weak(graph: ObjectGraph, path: str, reference: Any) -> None:
    try:
        is_proxy = type(reference) in weakref.ProxyTypes
        graph.add(path, reference.__repr__.__self__ if is_proxy else reference())
    except (ReferenceError, AttributeError):
        graph.outside.append(reference)


def _referents(graph: ObjectGraph, path: str, value: object) -> None:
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
    "fields": _fields,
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
    "script object": _script_object,
    "signal": _signal,
    "storage": _storage,
    "stream": _stream,
    "tensor": _tensor,
    "tokenizer": _tokenizer,
    "weak": _weak,
}
_NOT_LOOKED_INTO = (policy.OPAQUE, policy.SERVICE, policy.COMPILES, policy.TRACKER)


@functools.lru_cache(maxsize=4096)
def visitor_for(kind: type) -> Visitor:
    """Choose by the policy's row for the nearest of a class's bases, or else for its package."""
    if natives.is_function_type(kind):
        return _native_function
    if issubclass(kind, type):
        return _class
    inside = natives.of_class(kind)
    if any(each.is_refused for each in inside):
        return _native_object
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
        (rule is not None and rule.verdict is policy.Verdict.REFUSED, _refused_python_object),
        (_cannot_rewind(kind), _iterator),
        (any(each.rule is policy.COMPUTES for each in inside), _hidden_state),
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
