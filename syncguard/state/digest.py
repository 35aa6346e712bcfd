"""Reduces a tensor to one number that changes with any bit of it, and with any change of order.

The digest is a sum of the tensor's words, each times an odd 64-bit weight for its position. Integer
sums are exact in any order, so every device gives the same digest. It is made on the tensor's own
device, and nothing here waits for that device.
"""

from __future__ import annotations

import functools

import torch

from syncguard.base import torch_private
from syncguard.state import memory

_BITS = 52  # so that a float64 holds a digest exactly
_ROW, _ROWS_AT_ONCE = 1 << 14, 256  # this keeps the temporary tensor at 32 MiB
_WORDS = {1: torch.uint8, 2: torch.int16}
_SAMPLE = 4096
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MIXERS = (0x2545F4914F6CDD1D, 0x3C79AC492BA7B653, 0x1C69B3F74AC4AE35)


def digest(tensor: torch.Tensor, most: int | None = None) -> torch.Tensor | None:
    """Return the digest as a tensor with no dimensions, or None for values that cannot be read.

    Args:
        tensor: For a wrapper such as a DTensor, its first inner tensor is digested.
        most: Of a tensor with more elements than this, only an evenly spaced sample is digested.
    """
    if (values := readable(tensor)) is None:
        return None
    if most is not None and values.numel() > most:
        values = _sample(values)
    flat = values.resolve_conj().resolve_neg().contiguous().view(-1)
    if len(flat) == 1:  # `contiguous` leaves the stride of a single element as it was
        flat = flat.as_strided((1,), (1,))
    words = flat.view(_WORDS.get(flat.element_size(), torch.int32))
    first, *others = words.split(_ROW * _ROWS_AT_ONCE) if len(words) > _ROW else (words,)
    total = _weighted_sum(first)
    for part in others:
        total = total * _MIXERS[0] + _weighted_sum(part)
    return total >> 64 - _BITS


def readable(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return a plain tensor with the values, unless they are lazy, sparse or offloaded."""
    if torch.nn.parameter.is_lazy(tensor):
        return None
    part = next(filter(memory.is_dense, torch_private.parts_of(tensor)), None)
    if part is None or not part.numel() or (storage := memory.storage_of(part)) is None:
        return None
    if storage.nbytes() < memory.extent(part)[1]:
        return None
    return part.detach() if type(part) in _PLAIN else part.detach().as_subclass(torch.Tensor)


def _sample(values: torch.Tensor) -> torch.Tensor:
    """An odd stride reaches all columns. A view with gaps is thinned from its last dimension."""
    if memory.fills_extent(values):
        stride = values.numel() // _SAMPLE | 1
        return values.as_strided((values.numel() // stride,), (stride,))
    for dim in reversed(range(values.dim())):
        stride = min(values.numel() // _SAMPLE, values.size(dim)) or 1
        values = values[(slice(None),) * dim + (slice(None, None, stride),)]
    return values


def _weighted_sum(words: torch.Tensor) -> torch.Tensor:
    weights = _weights(words.device)
    if len(words) <= _ROW:
        return (words * weights[: len(words)]).sum()
    count = len(words) // _ROW
    rows = (words[: count * _ROW].view(count, _ROW) * weights[:_ROW]).sum(1)
    total = (rows * weights[_ROW : _ROW + count]).sum()
    return total + _weighted_sum(words[count * _ROW :]) if len(words) % _ROW else total


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    """They are computed on the device, since an upload would wait for it."""
    weights = torch.arange(1, _ROW + _ROWS_AT_ONCE + 1, device=device)
    for mixer in _MIXERS:
        weights = weights * mixer
        weights ^= weights >> 29
    return weights * _MIXERS[0] | 1
