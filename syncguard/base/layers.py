"""Finds the `nn.Module` that is running, and gives the name that findings use for a module."""

from __future__ import annotations

import sys
from types import FrameType

from syncguard.base import torch_private


def running_module() -> int:
    """Return the id of the innermost module that this thread is calling, or 0.

    No other frame's variables are read, since that would keep its tensors alive for longer.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not torch_private.MODULE_CALL:
        frame = frame.f_back
    return id(frame.f_locals["self"]) if frame else 0


def name_of(path: str) -> str:
    """Turn a module's or a weight's path in an object graph into its `named_modules` name."""
    return "" if path in ("self", "step") else path.removeprefix("self.").removeprefix("step.")
