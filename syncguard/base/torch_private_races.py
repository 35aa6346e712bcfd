"""The private API of torch that recordings use."""

from __future__ import annotations

from typing import Any

import torch

PROFILE_MOVES_ON: tuple[Any, str] = (torch.profiler.profile, "_transit_action")
"""Takes a profile from one phase of its schedule to the next."""


def prepares_a_trace(profile: Any, prev_action: object, current_action: object) -> bool:
    """Whether that move starts a trace. Some backends subscribe before `PROFILER_STARTS`."""
    return profile.prepare_trace in profile.action_map.get((prev_action, current_action), ())


def add_all(tensors: list[torch.Tensor], others: list[torch.Tensor] | list[float]) -> None:
    torch._foreach_add_(tensors, others)


def fused_adam(*tensors: torch.Tensor) -> None:
    """Takes a parameter, its gradient, its two averages and its step."""
    parameter, gradient, average, square, step = ([each] for each in tensors)
    numbers: dict[str, Any] = {
        "lr": 0.1,
        "beta1": 0.9,
        "beta2": 0.9,
        "weight_decay": 0.0,
        "eps": 0.1,
    }
    torch._fused_adam_(
        parameter, gradient, average, square, [], step, amsgrad=False, maximize=False, **numbers
    )


SAVE_WRITERS = ((torch.serialization, "_save"), (torch.serialization, "_legacy_save"))
"""`torch.save` calls one of these, with the object first."""
