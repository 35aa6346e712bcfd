"""Tells whether a module or a class is the user's or a library's, and whether it is rolled back."""

from __future__ import annotations

import functools
import sys
import threading
import types
from contextlib import suppress
from typing import Any

from syncguard.base import stacks
from syncguard.state import frameworks, policy


def name_of(kind: type) -> str:
    """Return a class's dotted name. Some classes that native code makes have no module."""
    return f"{getattr(kind, '__module__', '')}.{kind.__qualname__}"


@functools.lru_cache(maxsize=4096)
def _lineage(kind: type) -> frozenset[str]:
    return frozenset(map(name_of, kind.__mro__))


def descends_from(kind: type, *names: str) -> bool:
    return not _lineage(kind).isdisjoint(names)


def imported_class(name: str) -> Any:
    """Return a class by its name, or None if its module has not been imported."""
    module, _, attribute = name.rpartition(".")
    return getattr(sys.modules.get(module), "__dict__", {}).get(attribute)


@functools.lru_cache(maxsize=16384)
def in_packages(module: object, packages: tuple[str, ...]) -> bool:
    name = f"{module}."
    is_inside = name.startswith(tuple(f"{package}." for package in packages))
    return is_inside and not name.startswith("syncguard.demo.")


def is_standard(module: object) -> bool:
    return str(module).partition(".")[0] in sys.stdlib_module_names


def is_users_module(module: object) -> bool:
    namespace = namespace_of(module)
    if (file := namespace.get("__file__")) is not None:
        return stacks.is_users(str(file))
    spec = namespace.get("__spec__")
    if spec is not None:  # built in, or a folder with no __init__.py
        return any(stacks.is_users(f"{path}/_") for path in spec.submodule_search_locations or ())
    parent = str(namespace.get("__name__")).partition(".")[0]
    return sys.modules.get(parent, module) is module or is_users_module(sys.modules[parent])


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(str(getattr(kind, "__module__", "")))
    if module is not None:
        return is_users_module(module)
    methods = (each for each in vars(kind).values() if isinstance(each, types.FunctionType))
    return any(stacks.is_users(method.__code__.co_filename) for method in methods)


def is_unknown_library(module: object) -> bool:
    """Return whether a library's globals may be the step's state, as the user's own may."""
    if not isinstance(module, str) or is_standard(module):
        return False
    package = module.partition(".")[0]
    is_known = package in stacks.FRAMEWORKS or policy.rule_for(package) is not None
    return not is_known and "__file__" in namespace_of(sys.modules.get(module))


def has_state(module: types.ModuleType) -> bool:
    """Return whether a module's globals are rolled back."""
    return is_users_module(module) or is_unknown_library(namespace_of(module).get("__name__"))


def namespace_of(target: object) -> dict[str, Any]:
    """Return an object's `__dict__` without running any of its code, or an empty dict."""
    if issubclass(type(target), threading.local):
        return vars(target)
    try:
        namespace = object.__getattribute__(target, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return namespace if isinstance(namespace, dict) else {}


def logger_types() -> list[str]:
    return [*frameworks.named("logger_types"), *policy.names_of(policy.LOGGER)]


def is_logger(kind: type) -> bool:
    return descends_from(kind, *logger_types())


def is_queue(kind: type) -> bool:
    return descends_from(kind, *policy.names_of(policy.QUEUE))


def is_framework(kind: type) -> bool:
    return descends_from(kind, *frameworks.named("root_types"))


def slots_of(kind: type) -> list[tuple[str, Any]]:
    """Return the name and the descriptor of each entry of a class's and its bases' `__slots__`."""
    return [
        (name, member)
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def slot_values(target: object) -> dict[str, Any]:
    """Return the values in an object's `__slots__` by name, without running any of its code."""
    values = {}
    for name, descriptor in slots_of(type(target)):
        with suppress(AttributeError):  # the slot is empty
            values[name] = descriptor.__get__(target)
    return values
