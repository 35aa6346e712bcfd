"""Keeps data sets out of a capsule: mapped files go in by path, and other large data as zeros."""

from __future__ import annotations

import functools
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from syncguard.state import memory

Data = torch.Tensor | np.ndarray
_TORCHS_OWN = "/dev/shm/torch_"  # these files end with their tensors


class _Mapping(NamedTuple):
    """A mapping is a range of this process's memory that shows a part of a file."""

    addresses: range
    path: str
    offset: int
    is_writable: bool


class MappedFiles:
    """`MappedFiles` finds the file, if any, from which a tensor or an array is memory-mapped."""

    @functools.cached_property
    def _mappings(self) -> list[_Mapping]:
        """Return the process's mappings of files, less private ones that may have changed."""
        found = []
        with suppress(OSError):
            for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
                span, rights, offset, *_, path = line.split(maxsplit=5)
                if path.startswith("/") and ("s" in rights or "w" not in rights):
                    addresses = range(*(int(each, 16) for each in span.split("-")))
                    found.append(_Mapping(addresses, path, int(offset, 16), "w" in rights))
        return found

    def reduce(self, data: Data) -> tuple[Any, ...] | None:
        """Return a `__reduce__` tuple that maps the data from its file, or None if it has none."""
        address, _ = extent_of(data)
        home = next((each for each in self._mappings if address in each.addresses), None)
        if home is None or home.path.startswith(_TORCHS_OWN) or not os.path.isfile(home.path):
            return None
        place = home.path, home.offset + address - home.addresses.start
        if isinstance(data, torch.Tensor):
            return _mapped_tensor, (*place, data.dtype, data.shape, data.stride())
        layout = data.dtype, data.shape, data.strides
        return _mapped_array, (*place, *layout, type(data), home.is_writable)


def extent_of(data: Data) -> tuple[int, int]:
    """Return the address of the first element, and the size in bytes."""
    return data.data_ptr() if isinstance(data, torch.Tensor) else data.ctypes.data, data.nbytes


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether this is a CPU tensor that its values alone describe."""
    is_bare = type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.requires_grad
    return is_bare and memory.is_dense(tensor) and memory.storage_of(tensor) is not None


def zero_tensor(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor of zeros from NumPy, whose pages take no memory until they are written to."""
    zeros = np.zeros(shape.numel() * dtype.itemsize, np.uint8)
    return torch.from_numpy(zeros).view(dtype).view(shape)


def _mapped_array(
    path: str,
    offset: int,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    kind: type,
    is_writable: bool,
) -> np.ndarray:
    whole = np.memmap(path, np.uint8, "c" if is_writable else "r")
    return np.ndarray(shape, dtype, whole, offset, strides).view(kind)


def _mapped_tensor(
    path: str, offset: int, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]
) -> torch.Tensor:
    rest = np.memmap(path, np.uint8, "c", offset)
    values = torch.frombuffer(rest, dtype=dtype, count=len(rest) // dtype.itemsize)
    return values.as_strided(shape, strides)
