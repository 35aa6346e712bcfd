"""Treats the memory behind tensors as runs of bytes."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from syncguard.base import torch_private

_ALIGNMENT = 512  # the allocator's, which kernels are chosen by
_DEVICE_MARGIN_BYTES = 512 << 20
_MIN_SHARED_BYTES = 16 << 20

_memcmp = (ctypes.cdll.msvcrt if sys.platform == "win32" else ctypes.CDLL(None))["memcmp"]
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


@dataclass(slots=True)
class Span:
    """A `Span` is the part of one storage that some tensors cover."""

    storage: torch.UntypedStorage
    start: int
    stop: int
    tensors: list[torch.Tensor]

    @property
    def size(self) -> int:
        return self.stop - self.start

    def bytes(self) -> torch.Tensor:
        """Return a view of the bytes with its own version counter, so autograd notices no write."""
        view = torch.empty(0, dtype=torch.uint8, device=self.storage.device)
        return view.set_(self.storage, self.start, (self.size,), (1,))

    def copy(self) -> torch.Tensor:
        """Return a copy of the span's bytes on the same device, pinned if they are."""
        source = self.bytes()
        pinned = source.is_cpu and torch.cuda.is_initialized() and source.is_pinned()
        home = torch.empty(len(source), dtype=torch.uint8, device=source.device, pin_memory=pinned)
        return home.copy_(source)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Turn off inference mode and gradients, so the user's modes do not affect the guard's work."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's values are in its own storage, unlike a DTensor's, say."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return False
    return not torch_private.wraps_tensors(tensor)


def node_of(tensor: torch.Tensor) -> Any:
    """Return a tensor's `grad_fn`, or None if reading it raises, as it can for some views."""
    try:
        return tensor.grad_fn
    except RuntimeError:  # see is_leaf
        return None


def is_leaf(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is known to be a leaf.

    Reading `is_leaf` raises for a view whose base was changed in place, as FSDP1's weights are.
    """
    try:
        return tensor.is_leaf
    except RuntimeError:
        return False


def extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the first byte that a tensor covers in its storage, and the one past its last."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    if tensor.is_contiguous() or not tensor.numel():
        return start, start + tensor.numel() * tensor.element_size()
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def fills_extent(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has as many bytes as it spans, as one with no gaps has."""
    start, stop = extent(tensor)
    return stop - start == tensor.nbytes


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """Return a tensor's storage, or None for a CUDA graph's old output or a lazy weight."""
    try:
        storage = tensor.untyped_storage()
        storage.data_ptr()
    except (RuntimeError, ValueError):
        return None
    return storage


def has_memory(tensor: torch.Tensor) -> bool:
    """Return whether a dense tensor's storage holds all of it. Offloading may have freed that."""
    storage = storage_of(tensor)
    return storage is not None and storage.nbytes() >= extent(tensor)[1]


def spans_of(tensors: Iterable[torch.Tensor]) -> dict[int, Span]:
    """Return the span that some tensors cover in each of their storages, by the storage's id."""
    spans: dict[int, Span] = {}
    for tensor in tensors:
        if not is_dense(tensor) or (storage := storage_of(tensor)) is None:
            continue
        (start, stop), size = extent(tensor), storage.nbytes()
        start, stop = min(start, size) // _ALIGNMENT * _ALIGNMENT, min(stop, size)
        if (span := spans.get(key := torch_private.storage_id(storage))) is None:
            spans[key] = Span(storage, start, stop, [tensor])
        else:
            span.start, span.stop = min(span.start, start), max(span.stop, stop)
            span.tensors.append(tensor)
    return spans


def view_like(tensor: torch.Tensor, span: Span, copy: torch.Tensor) -> torch.Tensor:
    """Return a tensor that lies in a copy of a span as the given one lies in the span."""
    offset = int(tensor.storage_offset()) - span.start // tensor.element_size()
    view = torch.empty(0, dtype=tensor.dtype, device=copy.device)
    view.set_(copy.untyped_storage(), max(0, offset), tensor.shape, tensor.stride())
    return view.conj() if tensor.is_conj() else view


def same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Return whether two host tensors with the same layout and no gaps have the same bytes.

    `torch.equal` beats `memcmp` only on whole words, and with several threads to share them.
    """
    starts, size, shared = (one.data_ptr(), other.data_ptr()), one.nbytes, 0
    if size >= _MIN_SHARED_BYTES and torch.get_num_threads() > 1:
        shared = size - size % 8
        runs = ((ctypes.c_char * shared).from_address(start) for start in starts)
        if not torch.equal(*(torch.frombuffer(each, dtype=torch.int64) for each in runs)):
            return False
    return size == shared or not _memcmp(starts[0] + shared, starts[1] + shared, size - shared)


def device_has_room(device: torch.device, size: int) -> bool:
    """Return whether a snapshot of `size` bytes fits on a GPU.

    Cached blocks do not count as room: the replay needs those, and room for its gradients.
    """
    return size * 3 // 2 + _DEVICE_MARGIN_BYTES <= torch.cuda.mem_get_info(device)[0]
