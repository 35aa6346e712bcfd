"""Visits native functions, and objects whose state lies outside Python."""

from __future__ import annotations

import types
from typing import Any

from syncguard.base import torch_private
from syncguard.state import containers, files, memory, natives
from syncguard.state.containers import Binding
from syncguard.state.graph_contents import GraphContents
from syncguard.state.instances import by_attributes, outside

_STATELESS_SCRIPT_CLASSES = ("quantized", "sparse", "c10d", "profiler", "rnn", "mkldnn", "xnnpack")


def visit_hidden_state(graph: GraphContents, path: str, target: Any) -> None:
    """Refuse an object whose native state cannot be saved, unless `exclude=` lists its package."""
    kind: type = type(target)
    found = natives.of_class(kind)
    if graph.data_only or any(graph.vouches_for(each.name) for each in found):
        by_attributes(graph, path, target)
    else:
        graph.refuse(path, target, f"a {kind.__name__}, whose state Python cannot see")


def visit_native_object(graph: GraphContents, path: str, target: Any) -> None:
    """Refuse an object of a refused native class, unless `exclude=` lists its class or package.

    Its slots run when it is indexed or added to, and no profile function sees that.
    """
    kind: type = type(target)
    found = next(each for each in natives.of_class(kind) if each.is_refused)
    if graph.data_only or graph.vouches_for(found.name):
        by_attributes(graph, path, target)
    else:
        graph.refuse_code(found)


def visit_native_function(graph: GraphContents, path: str, function: Any) -> None:
    """Refuse a native function if the policy does, and follow the object that it is bound to."""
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


def visit_refused_python_object(graph: GraphContents, path: str, target: Any) -> None:
    """List an object as not saved, without visiting its contents: the fence refuses its methods."""
    graph.libraries.add(type(target).__module__.partition(".")[0])
    outside(graph, path, target)


def visit_fields(graph: GraphContents, path: str, target: Any) -> None:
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
    by_attributes(graph, path, target)


def visit_tokenizer(graph: GraphContents, path: str, tokenizer: Any) -> None:
    """Save a tokenizer's padding and truncation, which transformers sets anew for each call."""

    def holder(name: str) -> containers.StateHolder:
        def assign(saved: dict[str, Any] | None) -> None:
            if getattr(tokenizer, name) != saved:
                getattr(tokenizer, f"enable_{name}" if saved else f"no_{name}")(**saved or {})

        return containers.Opaque(lambda: getattr(tokenizer, name), assign)

    graph.holders += map(holder, ("padding", "truncation"))


def visit_script_object(graph: GraphContents, path: str, target: Any) -> None:
    """Refuse an object of a TorchScript class that is written in C++, unless it is torch's own.

    Torch's are packed weights and handles. Anyone else's may count its calls.
    """
    names = torch_private.script_class_name(target).split(".")
    is_native = names[1:3] == ["torch", "classes"]
    if graph.data_only or not is_native or names[3] in _STATELESS_SCRIPT_CLASSES:
        by_attributes(graph, path, target)
    else:
        graph.refuse(path, target, f"a {names[-1]}, whose state Python cannot see")


def visit_storage(graph: GraphContents, path: str, storage: Any) -> None:
    if not graph.data_only and storage.nbytes():
        with torch_private.no_modes():
            graph.add(path, memory.Span(storage, 0, storage.nbytes(), []).bytes())
