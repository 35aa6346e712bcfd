"""Makes host memory that the GPU can write to, and that outlives the process where it can."""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch

from syncguard.base import torch_private
from syncguard.cuda import driver, streams
from syncguard.detectors.crashes import launch_log, ring_buffer
from syncguard.state import memory

SHARED_FOLDER, PREFIX = "/dev/shm", "syncguard-ring-"  # a file on disk cannot be pinned
_KEPT_S, _KEPT_WITH_A_FAULT_S = 3600, 7 * 86400


class SharedMemory:
    """A `SharedMemory` is a mapped file, whose first `pinned` bytes the GPU can write to.

    It has no file if the shared folder is missing or full.

    Raises:
        DriverError: The memory cannot be pinned.
    """

    def __init__(self, size: int, pinned: int) -> None:
        self.path: str | None = None
        self.on_host = self._map(size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.on_host))
        try:
            self.on_device = driver.map_to_device(self.address, pinned)
        except driver.DriverError:
            self.unlink()
            raise

    def _map(self, size: int) -> mmap.mmap:
        try:
            sweep()
            descriptor, self.path = tempfile.mkstemp(prefix=PREFIX, dir=SHARED_FOLDER)
            with open(descriptor, "wb") as file:
                _lock(file)  # the map keeps the file open, and so locked
                os.posix_fallocate(file.fileno(), 0, size)  # or a full disk is a SIGBUS
                return mmap.mmap(file.fileno(), size)
        except OSError:
            self.unlink()
            return mmap.mmap(-1, size)

    def unlink(self) -> None:
        if self.path is not None:
            with suppress(OSError):
                os.unlink(self.path)
            self.path = None

    def close(self) -> None:
        """Free the memory. The GPU must have done all its writing."""
        self.unlink()
        driver.unmap(self.address)


class MappedRing:
    """A `MappedRing` is a breadcrumb ring in pinned host memory, which kernels write to directly.

    A copy from the GPU could instead be queued behind a large transfer.
    """

    def __init__(self) -> None:
        self._shared: SharedMemory | None = None
        if driver.available():
            with suppress(driver.DriverError):
                self._shared = SharedMemory(ring_buffer.SIZE, pinned=ring_buffer.SIZE)
        if self._shared is not None:
            on_host: Any = self._shared.on_host
            address = self._shared.on_device
        else:
            pinned = torch.zeros(ring_buffer.SIZE, dtype=torch.uint8, device="cpu", pin_memory=True)
            on_host, address = pinned.numpy().data, pinned.data_ptr()
        self.path = self._shared.path if self._shared else None
        self.ring = ring_buffer.Ring(on_host, new=True)
        self._cells: dict[torch.dtype, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        with memory.plain_torch():
            self._on_device = streams.bytes_at(address, ring_buffer.SIZE)
            self._finished = self._on_device.view(torch.int64)[ring_buffer.FINISHED_AT // 8]
        self._finished_at = address + ring_buffer.FINISHED_AT
        self._device_index = torch.cuda.current_device()

    def cells(self, dtype: torch.dtype) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return the GPU tensors that receive each breadcrumb slot's minimum and maximum."""
        if dtype not in self._cells:
            typed, size = self._on_device.view(dtype), dtype.itemsize
            shape, step = (ring_buffer.CRUMBS,), (ring_buffer.CRUMB_BYTES // size,)
            columns = [
                typed.as_strided(shape, step, at // size).unbind() for at in ring_buffer.EXTREMES_AT
            ]
            self._cells[dtype] = list(zip(*columns, strict=True))
        return self._cells[dtype]

    def finish_step(self, serial: int) -> None:
        """Queue a write on the current stream that marks the turn with this serial as finished.

        The stream's own write operation is used where possible. A kernel takes several times as
        long to launch, and would show in a profile.
        """
        stream = torch_private.current_stream_handle(self._device_index)
        if not (self._shared and driver.write_value(stream, self._finished_at, serial)):
            self._finished.fill_(serial)

    def unlink(self) -> None:
        if self._shared is not None:
            self._shared.unlink()

    def close(self) -> None:
        """Free the ring. The GPU must be idle by now."""
        if self._shared is not None:
            self._shared.close()


def _lock(file: IO[bytes]) -> None:
    import fcntl  # only reached where there is a CUDA driver for Linux

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def sweep(folder: str = SHARED_FOLDER) -> None:
    """Free the rings and the launch logs of killed jobs, once there has been time to read them."""
    for path in Path(folder).glob(f"{PREFIX}*"):
        with suppress(OSError, ValueError), path.open("rb") as file:
            if (age := time.time() - path.stat().st_mtime) > _KEPT_S:
                _lock(file)
                if age > _KEPT_WITH_A_FAULT_S or not _shows_a_fault(file.read()):
                    path.unlink()


def _shows_a_fault(contents: bytes) -> bool:
    if len(contents) == launch_log.SIZE:
        return bool(launch_log.LaunchLog(contents).error)
    return ring_buffer.Ring(contents).culprit()[1] is not None
