"""Finds the dotted names of native functions, classes and objects, and their policy rules.

The name that native code reports cannot be relied on: many classes claim to be in `builtins`. So it
is checked against the shared object that the code was loaded from.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import types
from typing import Any, NamedTuple

from syncguard.base import python_private, shared_objects, stacks
from syncguard.state import policy
from syncguard.state.policy import Rule, Treatment
from syncguard.state.stop_types import is_standard, namespace_of

_POINTER = ctypes.CFUNCTYPE(None).__base__
_DESCRIPTORS = (types.MethodDescriptorType, types.ClassMethodDescriptorType)
_FUNCTION_TYPES = frozenset(
    ("cython_function_or_method", "fused_cython_function", "instancemethod")
) | {"nb_func", "nb_method", "nb_bound_method"}
"""These are the names of the function types that Cython, pybind11 and nanobind share among all the
libraries that they build."""
_INERT_TYPES = (
    "pybind11_object",
    "pybind11_type",
    "pybind11_static_property",
    "SwigPyObject",
    "SwigPyPacked",
)
"""These are the names of the helper types that pybind11 and SWIG share among libraries. They do
nothing without a library's functions."""


class Native(NamedTuple):
    """A `Native` is some native code, under its dotted name, with the rule that applies to it."""

    name: str
    rule: Rule

    @property
    def package(self) -> str:
        return self.name.partition(".")[0]

    @property
    def is_refused(self) -> bool:
        return self.rule.treatment is Treatment.REFUSED or self.rule is policy.REPLACED


@functools.lru_cache(maxsize=4096)
def is_function_type(kind: type) -> bool:
    known = (types.BuiltinFunctionType, _POINTER, *_DESCRIPTORS)
    return issubclass(kind, known) or kind.__name__ in _FUNCTION_TYPES  # type: ignore[arg-type]


def of_function(function: Any) -> Native:
    """Return the name and the rule of a native function, as `is_function_type` defines one."""
    if isinstance(function, _POINTER):  # type: ignore[arg-type]
        return _of_pointer(function)
    if isinstance(function, _DESCRIPTORS):
        return of_method(function.__objclass__, function.__name__)
    if type(function).__name__ == "instancemethod":
        return of_function(function.__func__)
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    if not isinstance(function, types.BuiltinFunctionType):
        return _judge(f"{module}.{getattr(function, '__qualname__', name)}", _file_of(module))
    if (owner := owner_of(function)) is not None and hasattr(owner, name):
        return of_method(owner, name)
    return _judge(f"{module}.{name}", _file_of_builtin(function))


def owner_of(function: Any) -> type | None:
    """Return the class that a built-in function is a method of."""
    subject = function.__self__
    if function.__module__ is not None or subject is None or isinstance(subject, types.ModuleType):
        return None
    is_class_method = isinstance(subject, type) and not hasattr(type, function.__name__)
    return subject if is_class_method else type(subject)


def of_method(owner: Any, name: str) -> Native:
    having = (base for base in native_bases(owner) if name in vars(base))
    module, qualified_name, file = _origin(next(having, owner.__mro__[-1]))
    return _judge(f"{module}.{qualified_name}.{name}", file)


@functools.lru_cache(maxsize=4096)
def native_bases(kind: type) -> list[type]:
    """Return a class's bases that are native, with SWIG's proxies, which stand for native ones."""
    return [
        base
        for base in kind.__mro__[:-1]
        if python_private.is_native_class(base) or "thisown" in vars(base)
        if base.__name__ not in _INERT_TYPES
    ]


@functools.lru_cache(maxsize=4096)
def of_class(kind: Any) -> list[Native]:
    """Return a `Native` for each native base of a class, whose slots run unseen by the fence."""
    is_enumeration = any("__members__" in vars(each) for each in (kind, *type(kind).__mro__))
    if is_enumeration or issubclass(kind, BaseException):
        return []
    return [
        _judge(f"{module}.{name}", file) for module, name, file in map(_origin, native_bases(kind))
    ]


@functools.lru_cache(maxsize=4096)
def of_constructor(kind: type) -> Native | None:
    """Return the refused `Native` that constructing an object of a class would run, or None."""
    found = [*of_class(kind), *(of_method(base, "__init__") for base in native_bases(kind)[:1])]
    return next((each for each in found if each.is_refused), None) if of_class(kind) else None


def refused_code(value: Any) -> Native | None:
    """Return the refused `Native` that calling a function or a class would run, or None."""
    kind: Any = type(value)
    if issubclass(kind, type):
        return of_constructor(value)
    found = of_function(value) if is_function_type(kind) else None
    return found if found is not None and found.is_refused else None


def of_package(package: str) -> Native | None:
    """Return a `Native` if a package is refused or has loaded unknown native code, or else None."""
    if (rule := policy.rule_for(package)) is not None:
        return Native(package, rule) if rule.treatment is Treatment.REFUSED else None
    names = [name for name in list(sys.modules) if name.partition(".")[0] == package]
    found = (_judge(name, file) for name in names if (file := _file_of(name)))
    return next((each for each in found if each.rule is policy.UNKNOWN), None)


def _of_pointer(function: Any) -> Native:
    if function is ctypes.memmove or function is ctypes.memset:
        return Native("ctypes.memmove", policy.PURE)
    file = shared_objects.file_at(ctypes.cast(function, ctypes.c_void_p).value)
    if not file:
        return Native("ctypes", policy.UNKNOWN)
    return _judge(f"{_package_of(file)}.{getattr(function, '__name__', '')}", file)


def _file_of_builtin(function: Any) -> str:
    return shared_objects.file_at(python_private.function_address(function))


def _file_of(module: object) -> str:
    """Return the shared object that a module was loaded from, or "" for any other module."""
    file = str(namespace_of(sys.modules.get(str(module))).get("__file__"))
    return file if file.endswith(".so") else ""


@functools.lru_cache(maxsize=4096)
def _origin(kind: type) -> tuple[str, str, str]:
    """Return a native class's module, its name and its shared object."""
    module = str(getattr(kind, "__module__", ""))
    if not is_standard(module) and module.partition(".")[0] in sys.modules:
        # Its slots may lie in another library, which was the first to load the binding's runtime.
        methods = (getattr(each, "__func__", None) for each in vars(kind).values())
        files = (_file_of_builtin(f) for f in methods if isinstance(f, types.BuiltinFunctionType))
        return module, kind.__qualname__, _file_of(module) or next(files, "")
    found = filter(None, map(shared_objects.file_at, python_private.addresses_in(kind)))
    foreign = (file for file in found if not shared_objects.is_pythons(file))
    return module, kind.__qualname__, next(foreign, "")


@functools.lru_cache(maxsize=1024)
def _package_of(file: str) -> str:
    package = stacks.library_of(os.path.normpath(file))
    is_packaged = package.isidentifier() and package != "python"
    return package if is_packaged else os.path.basename(file).partition(".")[0]


@functools.lru_cache(maxsize=16384)
def _judge(name: str, file: str) -> Native:
    """Return the true name and the rule of native code, given its claimed name and its file."""
    is_foreign = bool(file) and not shared_objects.is_pythons(file)
    top, dot, rest = name.partition(".")
    if is_foreign and _file_of(top) == file:  # Cython may list a module under its bare name too
        name = f"{namespace_of(sys.modules[top]).get('__name__', top)}{dot}{rest}"
    if is_foreign and (is_standard(name) or name.partition(".")[0] not in sys.modules):
        name = f"{_package_of(file)}.{name.partition('.')[2]}"
    elif name.startswith("None."):  # a static method
        name = f"builtins.{name.partition('.')[2]}"
    rule = policy.rule_for(name)
    if rule is None and is_foreign and _computes_on_tensors(file):
        rule = policy.COMPUTES
    is_unknown = rule is None or rule in (policy.SERVICE, policy.TRACKER)
    return Native(name, policy.UNKNOWN if is_unknown else rule)  # type: ignore[arg-type]


def _computes_on_tensors(file: str) -> bool:
    """Return whether a shared object links torch or CUDA, or holds the user's own kernels.

    A library that merely has kernels inside, as a booster of trees may, does not count.
    """
    is_own_kernel = stacks.is_users(file) and shared_objects.holds_kernels(file)
    return is_own_kernel or shared_objects.links_tensor_library(file)
