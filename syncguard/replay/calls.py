"""Finds the isolation policy's rule for a running Python function."""

from __future__ import annotations

from types import CodeType, FrameType, FunctionType
from typing import Any

from syncguard.base import stacks
from syncguard.state import policy
from syncguard.state.policy import Rule


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def place_in_step(frame: FrameType | None = None) -> str:
    """Return the step's current file and line as text for a message, or "" if there is none."""
    place = stacks.innermost(stacks.capture(frame))
    return stacks.location(place) if place else ""


def is_compiling(frame: FrameType) -> bool:
    """Return whether a frame is an importer's or a compiler's, whose calls the fence lets pass."""
    return policy.rule_for(module_of(frame)) is policy.COMPILES


def rule_for(frame: FrameType) -> Rule:
    """Return the isolation policy's rule for the function that a frame is running.

    The user's code is never looked up by name, since its module may be named like any library.
    """
    if is_compiling(frame):
        return policy.COMPILES
    if stacks.runs_users_code(frame):
        return policy.PURE
    name = _qualified_name(frame.f_code, frame.f_globals)
    return policy.rule_for_function(module_of(frame), name)


def _qualified_name(code: CodeType, namespace: dict[str, Any]) -> str:
    """Return a function's name with its class, which Python 3.10 does not keep in the code."""
    if name := getattr(code, "co_qualname", ""):
        return str(name)
    classes = (each for each in list(namespace.values()) if issubclass(type(each), type))
    methods = (vars(kind).get(code.co_name) for kind in classes)
    found = (each for each in methods if type(each) is FunctionType and each.__code__ is code)
    return next((each.__qualname__ for each in found), code.co_name)
