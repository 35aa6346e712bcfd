"""Every use of Triton's private API."""

from __future__ import annotations

import importlib
from typing import Any

PROTON = "triton.profiler"
PROTON_STARTS = ("start", "activate", "activate_all")
PROTON_ENDS = ("finalize", "finalize_all")


def proton_library() -> Any:
    """Returns the native module whose functions start and end Proton, or None if there is none."""
    try:
        return importlib.import_module("triton._C.libproton").proton
    except ImportError:
        return None
