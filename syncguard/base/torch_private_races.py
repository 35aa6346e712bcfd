"""The private API of torch that recordings use."""

from __future__ import annotations

from typing import Any

import torch

PROFILE_MOVES_ON: tuple[Any, str] = (torch.profiler.profile, "_transit_action")
"""Takes a profile from one phase of its schedule to the next."""


def prepares_a_trace(profile: Any, prev_action: object, current_action: object) -> bool:
    """Whether that move starts a trace. Some backends subscribe before `PROFILER_STARTS`."""
    return profile.prepare_trace in profile.action_map.get((prev_action, current_action), ())


SAVE_WRITERS = ((torch.serialization, "_save"), (torch.serialization, "_legacy_save"))
"""`torch.save` calls one of these, with the object first."""
