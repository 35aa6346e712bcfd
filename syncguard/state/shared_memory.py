"""Keeps replays and rollbacks away from memory that another process may be using."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from syncguard.base import torch_private
from syncguard.state import memory


class SharedMappings:
    """`SharedMappings` knows which addresses are mapped as shared.

    It asks the kernel at most once.
    """

    @functools.cached_property
    def _ranges(self) -> list[range]:
        rows = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
        shared = (row[0].split(b"-") for row in rows if row[1].endswith(b"s"))
        return [range(int(start, 16), int(stop, 16)) for start, stop in shared]

    def holds(self, address: int) -> bool:
        return any(address in each for each in self._ranges)

    def holds_storage(self, storage: torch.UntypedStorage) -> bool:
        if storage.device.type != "cpu":
            return False
        if storage.is_shared() or storage.resizable():
            return storage.is_shared()
        return self.holds(storage.data_ptr()) and not _is_pinned(storage)  # CUDA maps that so too

    @functools.cached_property
    def _gpu_ranges(self) -> list[range]:
        """Return the addresses of the GPU memory that is shared with other processes.

        Sending a tensor shares the whole allocator segment that it lies in.
        """
        storages = [each for each in torch_private.exchanged_storages() if each.is_cuda]
        segments = [
            range(segment["address"], segment["address"] + segment["total_size"])
            for segment in (torch_private.memory_segments() if storages else ())
        ]
        own = (range(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages)
        return [next((whole for whole in segments if part.start in whole), part) for part in own]

    def holds_gpu_storage(self, storage: torch.UntypedStorage) -> bool:
        return any(storage.data_ptr() in each for each in self._gpu_ranges)


def _is_pinned(storage: torch.UntypedStorage) -> bool:
    return torch.cuda.is_initialized() and bool(storage.is_pinned())


@contextmanager
def private_copy(span: memory.Span) -> Iterator[None]:
    """Point a span's tensors at a private copy of their memory until the context ends."""
    with memory.plain_torch():
        originals, home = [tensor.data for tensor in span.tensors], span.copy()
        for tensor in span.tensors:
            tensor.data = memory.view_like(tensor, span, home)
    try:
        yield
    finally:
        for tensor, original in zip(span.tensors, originals, strict=True):
            tensor.data = original
