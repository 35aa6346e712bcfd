"""Has the visitors for objects that keep their state in attributes, and for unsaved objects."""

from __future__ import annotations

import functools
from typing import Any

import torch

from syncguard.base import python_private
from syncguard.state import containers, stop_types
from syncguard.state.containers import Binding, attribute_name
from syncguard.state.graph_contents import GraphContents


def by_attributes(graph: GraphContents, path: str, target: Any) -> None:
    """Save an object's `__dict__`, its slots and its class, and queue their values for a visit."""
    kind: type = type(target)
    has_dict, slots, classes = _layout(kind)
    if issubclass(kind, torch.optim.Optimizer):
        graph.optimizers.append(target)
    if has_dict and graph.is_new(namespace := stop_types.namespace_of(target)):
        graph.mapping(path, namespace, attribute_name, kind)
        if kind not in (torch.Tensor, torch.nn.Parameter):
            graph.holders.append(containers.SavedClass(target))
    for name, descriptor in slots:
        graph.bind(f"{path}.{name}", Binding.through(f"{path}.{name}", descriptor, target))
    for each in classes:
        graph.libraries.add(str(each.__module__).partition(".")[0])
        graph.add(each.__name__, each)


def as_subclass(graph: GraphContents, path: str, target: Any) -> None:
    """Save the attributes that a subclass adds to a known type, such as a masked array's mask."""
    if not (graph.data_only or python_private.is_native_class(type(target))):
        by_attributes(graph, path, target)


def outside(graph: GraphContents, path: str, value: object) -> None:
    """List an object as not saved. If it is a custom operator, still queue its functions."""
    graph.outside.append(value)
    if isinstance(value, torch.library.CustomOpDef):
        graph.items(path, [each for each in vars(value).values() if callable(each)])


def has_class_state(kind: type) -> bool:
    """Return whether a class's own attributes may be the step's state."""
    module = getattr(kind, "__module__", None)
    return stop_types.is_users_class(kind) or stop_types.is_unknown_library(module)


@functools.lru_cache(maxsize=4096)
def _layout(kind: type) -> tuple[bool, list[tuple[str, Any]], list[type]]:
    """Return whether a class's objects have a `__dict__`, their slots, and its stateful bases."""
    has_dict = kind.__dictoffset__ != 0 or stop_types.descends_from(kind, "_thread._local")
    return has_dict, stop_types.slots_of(kind), list(filter(has_class_state, kind.__mro__))
