"""The private API of torch that the isolation policy uses."""

from __future__ import annotations

from typing import Any


def script_class_name(target: Any) -> str:
    """Return the name of a `ScriptObject`'s class, such as `__torch__.torch.classes.my.Queue`."""
    return str(target._type().qualified_name())
