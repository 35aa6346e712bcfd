"""Adds the globals, closure variables and imports that a function uses to the object graph."""

from __future__ import annotations

import dis
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from syncguard.base import stacks
from syncguard.state import natives, policy, stop_types
from syncguard.state.bytecode import CodePlace, Reference, names_in
from syncguard.state.containers import MISSING
from syncguard.state.gates import Gate, LoadGate
from syncguard.state.graph_contents import GraphContents

Namespace = dict[str, Any]
CHECKED_BY_CALL = ("torch", "numpy", *stacks.PACKAGES)
"""These are the packages whose use is no reason to search a function for refused native code. The
fence sees each call of the refused code that they have or use."""


def follow_with_nested(
    graph: GraphContents, code: CodeType, namespace: Namespace, cells: Mapping[str, Any]
) -> None:
    """Add to the graph the values that a function and its nested functions refer to."""
    follow(graph, code, namespace, cells, has_state=True)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            follow_with_nested(graph, inner, namespace, cells)


def follow(
    graph: GraphContents,
    code: CodeType,
    namespace: Namespace,
    cells: Mapping[str, Any],
    has_state: bool,
) -> dict[Gate, list[CodePlace]]:
    """Add the values that a function refers to, and return the instructions that open each gate.

    Without `has_state`, the function's globals count as caches, and only the refused native code
    among them is added to the graph.
    """
    if not (has_state or _may_name_native_code(code, namespace, cells)):
        return {}
    names, places = names_in(code), defaultdict[Gate, list[CodePlace]](list)
    for reference in names.references:
        path, value, is_state = _resolve(graph, reference, namespace, cells, has_state)
        if value is MISSING or (reference.is_type_test and issubclass(type(value), type | tuple)):
            continue
        places[gate := LoadGate(id(code), path)].append(reference.place)
        # A cell may hold what the replay has made. Older ones are reached through their function.
        is_in_cell = reference.scope == "cell" and "." not in path
        is_in_cell &= not issubclass(type(value), ModuleType)
        if (is_state and not is_in_cell) or _is_refused(value, path):
            graph.add(path, value, gate)
    if has_state:
        for name in names.assigned:
            graph.bind_name(name, namespace, name)
        graph.note_attributes(names.attributes, names.stored)
        places.update(names.attributes)  # type: ignore[arg-type]
    return places


def _may_name_native_code(code: CodeType, namespace: Namespace, cells: Mapping[str, Any]) -> bool:
    """Return whether a function might refer to refused native code.

    This is far quicker than reading the bytecode, and rules out most of a framework's code.
    """
    named = [*map(namespace.get, code.co_names), *map(cells.get, code.co_freevars)]
    modules = (
        stop_types.namespace_of(each) for each in named if issubclass(type(each), ModuleType)
    )
    return (
        dis.opmap["IMPORT_NAME"] in code.co_code[::2]
        or not all(
            stop_types.in_packages(each.get("__name__"), CHECKED_BY_CALL) for each in modules
        )
        or any(_is_refused(each, "") for each in named if each is not None)
    )


def _resolve(
    graph: GraphContents,
    reference: Reference,
    namespace: Namespace,
    cells: Mapping[str, Any],
    has_state: bool,
) -> tuple[str, Any, bool]:
    """Resolve a dotted name for as long as it leads through modules, and save each binding.

    Returns the part that was used, its value, and whether that value may be the step's state.
    """
    path, *attributes = reference.names
    is_users = has_state and stacks.is_users(str(namespace.get("__file__", "")))
    if reference.scope == "import":
        value = _imported(path, namespace)
    elif reference.scope == "cell":
        value = cells.get(path, MISSING)
    else:
        value = (
            graph.bind_name(path, namespace, path) if has_state else namespace.get(path, MISSING)
        )
    for name in attributes:
        inner = stop_types.namespace_of(value) if issubclass(type(value), ModuleType) else {}
        if name not in inner:
            break
        if is_users:
            _note_library(graph, value)
        path, has_state = f"{path}.{name}", has_state and stop_types.has_state(value)
        value = graph.bind_name(path, inner, name) if has_state else inner[name]
    if is_users:
        _note_library(graph, value)
    return path, value, has_state


def _imported(name: str, namespace: Namespace) -> Any:
    try:
        return sys.modules[importlib.util.resolve_name(name, namespace.get("__package__"))]
    except (ImportError, KeyError):  # it is not loaded yet, or the statement would fail
        return MISSING


def _note_library(graph: GraphContents, value: object) -> None:
    if issubclass(type(value), ModuleType):
        graph.libraries.add(str(stop_types.namespace_of(value).get("__name__")).partition(".")[0])
    elif issubclass(type(value), type | FunctionType):
        graph.libraries.add(str(getattr(value, "__module__", "")).partition(".")[0])


def _is_refused(value: object, path: str) -> bool:
    """Return whether a value that a function refers to would run refused native code.

    In a replay, a dotted name such as `os.mkdir` leads to a stand-in, and is allowed. Only a bare
    name that was bound earlier leads to the original.
    """
    kind: Any = type(value)
    if natives.is_function_type(kind) or issubclass(kind, type):
        found = natives.refused_code(value)
        return found is not None and (found.rule is not policy.REPLACED or "." not in path)
    return any(each.is_refused for each in natives.of_class(kind))
