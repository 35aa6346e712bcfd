"""Measures the largest magnitude in each weight that an optimizer trains."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from syncguard.base import layers, torch_private
from syncguard.state import memory

_MOST_TENSORS = 2048
_GPU_BYTES_PER_S = 1e12
"""This modest GPU bandwidth, in bytes a second, is used to estimate the time to read the weights,
since timing the kernel would take a sync.
"""


class Sizes(NamedTuple):
    """`Sizes` holds each weight's name and largest magnitude, and the estimated GPU seconds used.

    The magnitudes are one tensor, on the weights' device.
    """

    names: list[str]
    values: torch.Tensor
    gpu_seconds: float


def measure(optimizers: Iterable[object], paths: Mapping[int, str]) -> Sizes | None:
    """Return each trained weight's largest magnitude, on the device with the most weights.

    `paths` maps each weight's id to its name.
    """
    groups: dict[tuple[torch.device, torch.dtype], dict[str, torch.Tensor]] = defaultdict(dict)
    for weight in [each for own in trained(optimizers) for each in own][:_MOST_TENSORS]:
        for part in torch_private.parts_of(weight):
            storage = memory.storage_of(part) if memory.is_dense(part) else None
            # Offloading may leave a weight with no memory between steps.
            is_there = storage is not None and storage.nbytes() >= part.nbytes > 0
            if is_there and part.is_floating_point() and part.element_size() > 1:
                name = layers.name_of(paths.get(id(weight), "")) or f"a weight ({id(weight):#x})"
                groups[part.device, part.dtype][name] = part
    if not groups:
        return None
    device, _ = max(groups, key=lambda key: len(groups[key]))
    chosen = [group for key, group in groups.items() if key[0] == device]
    with memory.plain_torch():
        parts = [torch.stack(torch_private.largest_of([*each.values()])).float() for each in chosen]
    names = [name for group in chosen for name in group]
    size = sum(each.nbytes for group in chosen for each in group.values())
    seconds = size / _GPU_BYTES_PER_S if device.type == "cuda" else 0.0
    return Sizes(names, torch.cat(parts) if len(parts) > 1 else parts[0], seconds)


def trained(optimizers: Iterable[object]) -> list[list[torch.Tensor]]:
    """Return each optimizer's trainable weights. A wrapper may have no groups of its own."""
    own_groups = (vars(optimizer).get("param_groups", ()) for optimizer in optimizers if optimizer)
    return [
        [weight for group in groups for weight in group["params"] if weight.requires_grad]
        for groups in own_groups
    ]
