"""Wraps torch's private API for its CUDA runtime, its caching allocator and its profiler."""

from __future__ import annotations

import inspect
from typing import Any

import torch

_C: Any = torch._C
_SKIPS_TRACES = "include_traces" in inspect.signature(torch.cuda.memory_snapshot).parameters
AcceleratorError: type[RuntimeError] = getattr(torch, "AcceleratorError", RuntimeError)
DEVICE_SYNCS = ((torch._C, "_cuda_synchronize"), (torch._C, "_accelerator_synchronizeDevice"))
"""These are the owner and name of each function through which Python synchronizes a whole GPU."""
PROFILER_STARTS = (torch.autograd.profiler, "_prepare_profiler")
"""This is the owner and name of the function in which torch's profiler subscribes to CUPTI."""
PROFILER_ENDS = (torch.autograd.profiler, "_disable_profiler")
"""This is the owner and name of the function in which torch's profiler ends a trace."""
PROFILE_MOVES_ON: tuple[Any, str] = (torch.profiler.profile, "_transit_action")
"""This is the owner and name of the method that moves a profiler to its schedule's next phase."""
MEMORY_HISTORY_SWITCHES = ("_record_memory_history_impl", "_record_memory_history_legacy")
"""These are the names of the functions in `torch.cuda.memory` through which every call to turn the
allocator's history on or off passes."""
_record_memory_history = getattr(torch.cuda.memory, MEMORY_HISTORY_SWITCHES[0])


def spin(cycles: int) -> None:
    """Keep the current stream busy for some GPU clock cycles."""
    torch.cuda._sleep(cycles)


def current_stream_handle(device_index: int) -> int:
    """Return the driver's handle of a GPU's current stream, without making a `Stream` for it."""
    return int(_C._cuda_getCurrentRawStream(device_index))


def demangled(name: str) -> str:
    """Return the readable form of a mangled C++ name."""
    return str(_C._demangle(name))


def keep_memory_history(entries: int) -> None:
    """Start the allocator's history afresh, with room for some entries. With 0, turn it off.

    The history holds no stacks.
    """
    _record_memory_history(None, None, "python", 1)
    if entries:
        _record_memory_history("all", None, "python", entries)


def has_memory_history() -> bool:
    return bool(_C._cuda_isHistoryEnabled())


def memory_snapshot() -> dict[str, Any]:
    """Return the caching allocator's segments and its history."""
    return dict(torch.cuda.memory._snapshot())


def memory_segments() -> list[dict[str, Any]]:
    """Return the caching allocator's segments.

    Where torch allows it, this skips the allocator's history, which takes far longer to read.
    """
    options = {"include_traces": False} if _SKIPS_TRACES else {}
    return list(torch.cuda.memory_snapshot(**options))


def prepares_a_trace(profile: Any, prev_action: object, current_action: object) -> bool:
    """Return whether a profile starts a trace as it moves from one action to the next.

    Some backends subscribe to CUPTI at that point, before `PROFILER_STARTS` is called.
    """
    return profile.prepare_trace in profile.action_map.get((prev_action, current_action), ())


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled or torch.autograd._profiler_enabled())
