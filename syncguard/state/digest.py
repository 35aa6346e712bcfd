"""Reduces a tensor to one number that changes with any bit of it, and with any change of order.

A tensor is cut into rows. A row's sum adds up its words, each times an odd 64-bit weight for its
position, and the digest adds up the rows' sums in the same way. Integer sums are exact in any
order, so every device gives the same digest. It is made on the tensor's own device, and nothing
here waits for that device.
"""

from __future__ import annotations

import functools

import numpy as np
import torch

from syncguard.base import torch_private
from syncguard.state import memory

ROW = 1 << 14
"""This is the number of elements in a row, the unit that tensors are cut into for a digest. A
shorter row has the same sum if it is padded with zeros."""
_BITS = 52  # so that a float64 holds a digest exactly
_ROWS_IN_A_BLOCK = 256  # for float32, this keeps the temporary tensor at 32 MiB
_MOST_WORDS = 4 * ROW  # complex128 has four words to an element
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
    if len(flat) < ROW:
        return row_sums(flat) >> 64 - _BITS
    in_whole_rows = len(flat) // ROW * ROW
    *earlier, last = flat[:in_whole_rows].view(-1, ROW).split(_ROWS_IN_A_BLOCK)
    total = _block_sum(last)
    for block in reversed(earlier):
        total = total * _MIXERS[0] + _block_sum(block)
    if in_whole_rows < len(flat):
        total = total + row_sums(flat[in_whole_rows:])
    return total >> 64 - _BITS


def row_sums(rows: torch.Tensor) -> torch.Tensor:
    """Return the weighted sum of each row's words. The last dimension must be contiguous."""
    words = rows.view(_WORDS.get(rows.element_size(), torch.int32))
    return (words * _weights(words.device)[: words.size(-1)]).sum(-1)


def from_row_sums(sums: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the digests of many tensors whose rows were summed together, to save launches.

    Args:
        sums: The `row_sums` of one tensor after another. An empty tensor has one row of zeros.
        sizes: The number of elements in each tensor.
    """
    counts = row_counts(sizes)
    starts = counts.cumsum() - counts
    rows = np.arange(len(sums)) - starts.repeat(counts)
    blocks, places = np.divmod(rows, _ROWS_IN_A_BLOCK)
    weights = _weights(torch.device("cpu")).numpy()[_MOST_WORDS + places] * _MIXERS[0] ** blocks
    is_whole = rows < (sizes // ROW).repeat(counts)
    return np.add.reduceat(sums * np.where(is_whole, weights, 1), starts) >> 64 - _BITS


def row_counts(sizes: np.ndarray) -> np.ndarray:
    """Return how many rows it takes to hold tensors of these sizes, at least one for each."""
    return np.maximum(1, -(-sizes // ROW))


def readable(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return a tensor's values as a plain tensor, or None if empty, lazy, sparse or offloaded."""
    if torch.nn.parameter.is_lazy(tensor):
        return None
    part = next(filter(memory.is_dense, torch_private.parts_of(tensor)), None)
    if part is None or not part.numel() or not memory.has_memory(part):
        return None
    return part.detach() if type(part) in _PLAIN else part.detach().as_subclass(torch.Tensor)


def _sample(values: torch.Tensor) -> torch.Tensor:
    """Return a view of evenly spaced elements.

    An odd stride reaches all columns. A view with gaps is thinned from its last dimension.
    """
    if memory.fills_extent(values):
        stride = values.numel() // _SAMPLE | 1
        return values.as_strided((values.numel() // stride,), (stride,))
    for dim in reversed(range(values.dim())):
        stride = min(values.numel() // _SAMPLE, values.size(dim)) or 1
        values = values[(slice(None),) * dim + (slice(None, None, stride),)]
    return values


def _block_sum(rows: torch.Tensor) -> torch.Tensor:
    return (row_sums(rows) * _weights(rows.device)[_MOST_WORDS : _MOST_WORDS + len(rows)]).sum()


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    """Return the weights of a row's words, followed by those of a block's rows.

    They are computed on the device, since an upload would wait for it.
    """
    weights = torch.arange(1, _MOST_WORDS + _ROWS_IN_A_BLOCK + 1, device=device)
    for mixer in _MIXERS:
        weights = weights * mixer
        weights ^= weights >> 29
    return weights * _MIXERS[0] | 1
