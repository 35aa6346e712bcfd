"""Makes a ring that kernels can write to, in shared memory where there is any."""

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
from syncguard.detectors.crashes import ring_buffer
from syncguard.state import memory

SHARED_FOLDER, PREFIX = "/dev/shm", "syncguard-ring-"  # a file on disk cannot be pinned
_KEPT_S, _KEPT_WITH_A_FAULT_S = 3600, 7 * 86400


class MappedRing:
    """A `MappedRing` is a ring that kernels write to directly.

    A copy could queue behind a large one.
    """

    def __init__(self) -> None:
        self.path: str | None = None
        self._registered = 0
        if driver.available():
            self._memory: Any = self._map()
            self._registered = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
            try:
                address = driver.map_to_device(self._registered, ring_buffer.SIZE)
            except driver.DriverError:
                self._registered = 0
                self.unlink()
        if not self._registered:
            pinned = torch.zeros(ring_buffer.SIZE, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._memory, address = pinned.numpy().data, pinned.data_ptr()
        self.ring = ring_buffer.Ring(self._memory, new=True)
        self._cells: dict[torch.dtype, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        with memory.plain_torch():
            self._on_device = streams.bytes_at(address, ring_buffer.SIZE)
            self._finished = self._on_device.view(torch.int64)[ring_buffer.FINISHED_AT // 8]
        self._finished_at = address + ring_buffer.FINISHED_AT
        self._device_index = torch.cuda.current_device()

    def _map(self) -> mmap.mmap:
        try:
            sweep()
            descriptor, self.path = tempfile.mkstemp(prefix=PREFIX, dir=SHARED_FOLDER)
            with open(descriptor, "wb") as file:
                _lock(file)  # the map keeps the file open, and so locked
                os.posix_fallocate(file.fileno(), 0, ring_buffer.SIZE)  # or a full disk is a SIGBUS
                return mmap.mmap(file.fileno(), ring_buffer.SIZE)
        except OSError:
            self.unlink()
            return mmap.mmap(-1, ring_buffer.SIZE)

    def cells(self, dtype: torch.dtype) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return the GPU's views of where each breadcrumb's smallest and largest value go."""
        if dtype not in self._cells:
            typed, size = self._on_device.view(dtype), dtype.itemsize
            shape, step = (ring_buffer.CRUMBS,), (ring_buffer.CRUMB_BYTES // size,)
            columns = [
                typed.as_strided(shape, step, at // size).unbind() for at in ring_buffer.EXTREMES_AT
            ]
            self._cells[dtype] = list(zip(*columns, strict=True))
        return self._cells[dtype]

    def finish_step(self, serial: int) -> None:
        """Have the GPU write a turn's serial once it gets here.

        The stream itself writes where it can. A kernel takes several times as long to launch, and
        would show in a profile.
        """
        stream = torch_private.current_stream_handle(self._device_index)
        if not (self._registered and driver.write_value(stream, self._finished_at, serial)):
            self._finished.fill_(serial)

    def unlink(self) -> None:
        if self.path is not None:
            with suppress(OSError):
                os.unlink(self.path)
            self.path = None

    def close(self) -> None:
        """Free the ring. The GPU must be idle by now."""
        self.unlink()
        if self._registered:
            driver.unmap(self._registered)
            self._registered = 0


def _lock(file: IO[bytes]) -> None:
    import fcntl  # only reached where there is a CUDA driver for Linux

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def sweep(folder: str = SHARED_FOLDER) -> None:
    """Free the rings of killed jobs, once there has been time to read them."""
    for path in Path(folder).glob(f"{PREFIX}*"):
        with suppress(OSError, ValueError), path.open("rb") as file:
            if (age := time.time() - path.stat().st_mtime) > _KEPT_S:
                _lock(file)
                if age > _KEPT_WITH_A_FAULT_S or ring_buffer.Ring(file.read()).culprit()[1] is None:
                    path.unlink()
