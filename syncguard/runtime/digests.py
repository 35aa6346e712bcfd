"""Takes the digests of a real step's tensors, and hands them over once the GPU has made them."""

from __future__ import annotations

import itertools
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from syncguard.base import torch_private
from syncguard.cuda import kernel_overrides
from syncguard.cuda.readings import Readings
from syncguard.state import memory
from syncguard.state.batch_fields import PLAIN, Field, flatten
from syncguard.state.digest import digest

Digests = dict[str, int | None]
"""A `Digests` maps names to digests, with None for one that was not taken or has not arrived."""

# Larger tensors are sampled. The first holds 8 x 2,048 tokens, and the second takes a CPU 2 ms.
_MOST_OF_A_BATCH, _MOST_OF_A_WEIGHT_ON_THE_CPU = 1 << 14, 1 << 20
_MOST_FIELDS, _MOST_VISITED, _LONGEST_NAME = 8, 256, 40


def of_plain(value: object) -> int:
    """Return a digest of numbers and strings, and of lists and tuples of those."""
    return zlib.crc32(ascii(value).encode())


def of_weights(tensors: Mapping[str, torch.Tensor], readings: Readings) -> Digests:
    """Return a digest for each tensor. Those on a GPU are filled in once `readings` delivers."""
    return _of_tensors(tensors, readings, _MOST_OF_A_WEIGHT_ON_THE_CPU, None)


def of_batch(batch: Any, readings: Readings, with_plain: bool = True) -> Digests:
    """Return a digest for each of the batch's first fields, under names such as "batch[0]".

    Without `with_plain`, only its tensors count.
    """
    tensors, plain = {}, {}
    for path, value in itertools.islice(_readable_fields(batch), _MOST_FIELDS):
        if isinstance(value, torch.Tensor):
            tensors[path[:_LONGEST_NAME]] = value
        elif with_plain:
            plain[path[:_LONGEST_NAME]] = of_plain(value)
    digests = _of_tensors(tensors, readings, _MOST_OF_A_BATCH, _MOST_OF_A_BATCH)
    digests.update(plain)
    return digests


def covers_weights(tensors: Mapping[str, torch.Tensor]) -> bool:
    """Return whether `of_weights` reads every value of some tensors."""
    on_cpu = (each for each in tensors.values() if each.is_cpu and not is_lazy(each))
    return all(each.numel() <= _MOST_OF_A_WEIGHT_ON_THE_CPU for each in on_cpu)


def covers_batch(batch: Any) -> bool:
    """Return whether `of_batch` reads every value of a batch."""
    fields = (field for field in flatten(batch) if field.value is not None)
    first = list(itertools.islice(fields, _MOST_FIELDS + 1))
    return len(first) <= _MOST_FIELDS and all(map(_is_read_whole, first))


def _is_read_whole(field: Field) -> bool:
    if isinstance(value := field.value, torch.Tensor):
        return memory.is_dense(value) and value.numel() <= _MOST_OF_A_BATCH
    return _is_data(field) and (not isinstance(value, np.ndarray) or value.size <= _MOST_OF_A_BATCH)


def _is_data(field: Field) -> bool:
    """Return whether a field can be digested.

    Numbers and strings that are an object's attributes are left out, as they may be ids or times.
    """
    if isinstance(field.value, np.ndarray):
        return not field.value.dtype.hasobject
    is_plain = isinstance(field.value, PLAIN) and not field.is_attribute
    return is_plain or isinstance(field.value, torch.Tensor | list | tuple)


def _readable_fields(batch: Any) -> Iterator[tuple[str, object]]:
    """Yield the fields that can be digested, with a checksum in place of each array."""
    for path, value, _ in filter(_is_data, itertools.islice(flatten(batch), _MOST_VISITED)):
        if isinstance(value, np.ndarray):
            yield path, zlib.crc32(value.flat[:: value.size // _MOST_OF_A_BATCH | 1].tobytes())
        else:
            yield path, value


def _of_tensors(
    tensors: Mapping[str, torch.Tensor], readings: Readings, on_cpu: int, on_gpu: int | None
) -> Digests:
    digests: Digests = dict.fromkeys(tensors)
    if torch_private.is_profiling():  # a profile is to hold none of the guard's operators
        return digests
    taken: dict[torch.device, dict[str, torch.Tensor]] = defaultdict(dict)
    with memory.plain_torch(), kernel_overrides.bypassed(), suppress(torch.OutOfMemoryError):
        for name, tensor in tensors.items():
            if (found := digest(tensor, on_cpu if tensor.is_cpu else on_gpu)) is None:
                continue
            if found.is_cpu:
                digests[name] = int(found.item())
            else:
                taken[found.device][name] = found
        for group in taken.values():
            readings.request(torch.stack([*group.values()]), _filling(digests, list(group)))
    return digests


def _filling(digests: Digests, names: list[str]) -> Callable[[list[float]], None]:
    return lambda values: digests.update(zip(names, map(int, values), strict=True))
