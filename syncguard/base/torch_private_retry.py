"""Private names of torch that the kept batches need."""

from __future__ import annotations

import torch


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values of a sparse tensor of any layout, without coalescing it."""
    return tensor._values() if tensor.is_sparse else tensor.values()
