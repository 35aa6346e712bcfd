"""Has the GPU copy the weights to the host if a gradient is not finite, with no sync.

Python runs ahead of the GPU, so it learns of a NaN only after the update has spoilt the weights. A
kernel between the backward pass and the update can still save them. While the gradient is finite,
that kernel reads only the one small gradient.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import operator
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from syncguard.base import torch_private
from syncguard.cuda import driver, health

MOST_BYTES = 1 << 30
"""The weights are copied only if they total at most this many bytes. Pinning memory is slow, and
the host cannot page it out."""
BYTES_PER_S = 5e9
"""This is the estimated speed, in bytes per second, at which one block of threads copies the
weights. It sets how much time a copy is charged to the budget."""

_THREADS, _WORD = 1024, 4
_MADV_WIPEONFORK = 18
_SERIAL, _SERIAL_AT = struct.Struct("<Q"), 8
_ROW, _ROWS_AT = struct.Struct("<QQQ"), 16
_EXPONENTS = {
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F80,
    torch.float64: 0x7FF0,
}
"""This maps each float type to the exponent mask of its two highest bytes. A value is not finite if
all those bits are set."""

# `state` starts with a bit for each probe whose latest gradient was bad. The copy's serial follows,
# and then a row for each weight: its address, that of its copy, and its length in words.
_KERNEL = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry copy_on_nan(
    .param .u64 p_first, .param .u64 p_stride, .param .u64 p_count, .param .u64 p_exponent,
    .param .u64 p_bit, .param .u64 p_serial, .param .u64 p_state, .param .u64 p_rows)
{
    .reg .pred p, bad, is_leader;
    .reg .b32 word, exponent, bit, before, after;
    .reg .b64 thread, threads, i, count, stride, source, target, at, state, row, rows, serial;
    cvt.u64.u32 thread, %tid.x;
    cvt.u64.u32 threads, %ntid.x;
    setp.eq.u64 is_leader, thread, 0;

    // Look at the two highest bytes of each element of the gradient.
    ld.param.u64 source, [p_first];
    ld.param.u64 stride, [p_stride];
    ld.param.u64 count, [p_count];
    ld.param.u32 exponent, [p_exponent];
    setp.ne.u64 bad, thread, thread;
    mov.u64 i, thread;
SCAN:
    setp.ge.u64 p, i, count;
    @p bra SCANNED;
    mad.lo.u64 at, i, stride, source;
    ld.global.u16 word, [at];
    and.b32 word, word, exponent;
    setp.eq.or.u32 bad, word, exponent, bad;
    add.u64 i, i, threads;
    bra SCAN;
SCANNED:
    bar.red.or.pred bad, 0, bad;

    // Note the verdict. Go on only if no probe was bad before, since the weights may be spoilt.
    ld.param.u64 state, [p_state];
    ld.param.u32 bit, [p_bit];
    mov.u32 before, 0;
    @is_leader ld.volatile.global.u32 before, [state];
    or.b32 after, before, bit;
    @!bad xor.b32 after, after, bit;
    setp.ne.and.u32 p, after, before, is_leader;
    @p st.volatile.global.u32 [state], after;
    setp.eq.and.u32 p, before, 0, bad;
    bar.red.and.pred p, 0, p;
    @!p ret;

    // Copy each weight, and then publish the serial.
    ld.param.u64 rows, [p_rows];
    add.u64 row, state, 16;
NEXT_WEIGHT:
    setp.eq.u64 p, rows, 0;
    @p bra COPIED;
    ld.global.u64 source, [row];
    ld.global.u64 target, [row+8];
    ld.global.u64 count, [row+16];
    add.u64 row, row, 24;
    sub.u64 rows, rows, 1;
    mov.u64 i, thread;
NEXT_WORD:
    setp.ge.u64 p, i, count;
    @p bra NEXT_WEIGHT;
    mad.lo.u64 at, i, 4, source;
    ld.global.u32 word, [at];
    mad.lo.u64 at, i, 4, target;
    st.global.u32 [at], word;
    add.u64 i, i, threads;
    bra NEXT_WORD;
COPIED:
    membar.sys;
    bar.sync 0;
    ld.param.u64 serial, [p_serial];
    @is_leader st.volatile.global.u64 [state+8], serial;
    ret;
}
"""

_pinned: dict[int, mmap.mmap] = {}
"""This maps each weight copy's host address to its buffer, to keep the buffer alive while
pinned."""
_unused: list[tuple[torch.device, int]] = []
"""This lists the GPU and the host address of each closed `CopyOnNan` buffer that is not freed
yet."""


def can_read(tensor: torch.Tensor) -> bool:
    """Return whether the NaN-checking kernel can read a dense GPU tensor: a float with data.

    The tensor must also be aligned to four bytes. The caller ensures that it has no gaps.
    """
    return tensor.dtype in _EXPONENTS and tensor.numel() > 0 and not tensor.data_ptr() % _WORD


class CopyOnNan:
    """A `CopyOnNan` holds the host memory to which the current GPU can copy some weights.

    Raises:
        DriverError: The kernel cannot be loaded, or the memory cannot be pinned.
    """

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._launch = driver.Launcher(driver.load_kernel(_KERNEL, b"copy_on_nan"), _THREADS, 8)
        self._weights, self._device_index = weights, torch.cuda.current_device()
        self._on_its_gpu = torch.cuda.device(self._device_index)
        self._places = self._places_now()
        sizes = [_ROWS_AT + _ROW.size * len(weights), *(weight.nbytes for weight in weights)]
        *self._offsets, self.nbytes = itertools.accumulate(size + -size % 8 for size in sizes)
        self._memory = mmap.mmap(-1, self.nbytes, mmap.MAP_PRIVATE)
        with suppress(OSError):  # or each fork would copy the pinned pages at once
            self._memory.madvise(_MADV_WIPEONFORK)
        self._on_host = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._on_device = driver.map_to_device(self._on_host, self.nbytes)
        _pinned[self._on_host] = self._memory
        for row, (weight, offset) in enumerate(zip(weights, self._offsets, strict=True)):
            fields = weight.data_ptr(), self._on_device + offset, -(-weight.nbytes // _WORD)
            _ROW.pack_into(self._memory, _ROWS_AT + row * _ROW.size, *fields)

    def _places_now(self) -> list[int]:
        addresses = map(torch.Tensor.data_ptr, self._weights)
        return [*addresses, *map(operator.attrgetter("nbytes"), self._weights)]

    def launch(self, gradient: torch.Tensor, probe: int, serial: int) -> None:
        """Launch a kernel that copies the weights if `gradient` is the first to be non-finite.

        `serial` labels the copy, and `probe` numbers the gradient among the watched ones. Nothing
        is launched while a weight is at a new address, since its old memory may be gone.
        """
        if gradient.get_device() != self._device_index or not can_read(gradient):
            return
        size = gradient.element_size()
        scan = gradient.data_ptr() + size - 2, size, gradient.numel(), _EXPONENTS[gradient.dtype]
        arguments = *scan, 1 << probe, serial, self._on_device, len(self._weights)
        with self._on_its_gpu:
            if self._places == self._places_now() and not torch.cuda.is_current_stream_capturing():
                self._launch(torch_private.current_stream_handle(self._device_index), arguments)

    @property
    def serial(self) -> int:
        """Return the serial of the latest copy that the GPU has finished, or 0."""
        return int(_SERIAL.unpack_from(self._memory, _SERIAL_AT)[0])

    def values(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield each weight with a view of its host copy, or nothing if any weight has moved.

        The GPU must be idle.
        """
        if self._places == self._places_now():
            for weight, offset in zip(self._weights, self._offsets, strict=True):
                bytes_ = memoryview(self._memory)[offset : offset + weight.nbytes]
                flat = torch.frombuffer(bytes_, dtype=weight.dtype)
                yield weight, flat.as_strided(weight.shape, weight.stride())

    def close(self, gpu_idle: bool) -> None:
        """Free the memory, or leave that to a later run if a kernel may still write to it."""
        _unused.append((torch.device("cuda", self._device_index), self._on_host))
        while gpu_idle and _unused and health.becomes_idle(_unused[-1][0]):
            _, address = _unused.pop()
            driver.unmap(address)
            del _pinned[address]
