"""Lists the driver calls that recordings and replays see, and where their parameters lie.

The ids are those of cupti_driver_cbid.h, and the offsets those of generated_cuda_meta.h.
"""

from __future__ import annotations

import enum
from typing import NamedTuple


class Kind(enum.IntEnum):
    """A `Kind` says what a driver call does, or what else an entry of a recording stands for.

    The comments give the entry's fields `a`, `b` and `c`. The kinds up to `MEMSET` are launches.
    `_recorder.c` uses the same numbers.
    """

    KERNEL = 1  # the kernel's id, its grid as x + (y << 32)
    OPAQUE = 2  # a graph, or a copy whose addresses are not read
    COPY = 3  # the target, the source, the size
    MEMSET = 4  # the target, nothing, the size
    RECORD = 5  # the event
    WAIT = 6  # the event
    WAIT_ALL = 7  # a stream waits for a value in memory, which any stream may write
    SYNC_EVENT = 8  # the event, nothing, the nanoseconds waited
    SYNC_STREAM = 9
    SYNC_ALL = 10
    CAPTURE_BEGIN = 11
    CAPTURE_END = 12
    ALLOC_ASYNC = 13  # the address, nothing, the size
    UNLOAD = 14  # is not recorded
    SOURCE_CHANGED = 15  # the source of an earlier upload, its entry's time, its size
    OWN_WORK = 16  # when the guard's work began
    HOST_READ = 17  # the address, nothing, the size
    HOST_WRITE = 18
    STEP_START = 19  # the step's serial number
    STEP_END = 20
    CHECK = 21
    SIGNAL = 22  # a stream writes a value or signals a semaphore, which others may wait for
    DESTROY_STREAM = 23  # is not recorded
    MAP = 24  # is not recorded
    HOST_VIEW = 25  # the address, whether the NumPy view is sure to be used, the size
    VIEW_DROPPED = 26  # the address, whether only one variable held it, the size


class Flag:
    """These are the bit flags of an `Entry` or a `Layout`, as plain integers, which test faster."""

    OWN = 1  # the guard made the call
    POLL = 2  # the call asks whether work is done, and does not wait
    IMPLIED = 4  # the call may order more than it says, as a free or a host function does
    LEGACY = 8  # the call is on the default stream
    BLOCKING = 16  # the stream keeps in order with the default one
    AUTOGRAD = 32  # autograd's thread made the call
    BACKGROUND = 64  # a thread of NCCL's, such as its watchdog, made the call
    TO_PINNED = 128
    TO_PAGEABLE = 256
    FROM_PINNED = 512
    FROM_PAGEABLE = 1024
    GRAPH = 2048
    PER_THREAD = 1 << 16  # of a layout: no stream means the thread's own
    CONFIGURED = 1 << 17  # of a layout: the stream is in a launch configuration
    PITCHED = 1 << 18  # of a layout: the first parameter describes a 2D copy


class Layout(NamedTuple):
    """A `Layout` gives the byte offset of each of a call's parameters, or -1 if it has none.

    For a kernel, `a`, `b` and `c` are its function, its arguments and its `extra`.
    """

    kind: Kind
    flags: int = 0
    stream: int = -1
    a: int = -1
    b: int = -1
    c: int = -1
    unit: int = 1
    """This is the size in bytes of one of the elements that the parameter `c` counts."""


def _opaque(stream: int = -1) -> Layout:
    return Layout(Kind.OPAQUE, stream=stream)


_COPY = Layout(Kind.COPY, a=0, b=8, c=16)
_MEMSET = Layout(Kind.MEMSET, a=0, c=16)

# Each id is followed by that of its per-thread-stream form, or by 0.
_BY_IDS: dict[tuple[int, ...], Layout] = {
    (307, 442): Layout(Kind.KERNEL, 0, 40, 0, 48, 56),  # cuLaunchKernel
    (477, 478): Layout(Kind.KERNEL, 0, 40, 0, 48),  # cuLaunchCooperativeKernel
    (652, 653): Layout(Kind.KERNEL, Flag.CONFIGURED, 32, 8, 16, 24),  # cuLaunchKernelEx
    (306, 418, 277, 421, 279, 422, 281, 423): _COPY._replace(stream=24),  # cuMemcpy*Async
    (305, 408, 276, 397, 278, 398, 280, 399): _COPY,  # cuMemcpy*
    (319, 426): Layout(Kind.COPY, 0, 40, 0, 16, 32),  # cuMemcpyPeerAsync
    (318, 409): Layout(Kind.COPY, 0, -1, 0, 16, 32),  # cuMemcpyPeer
    (216, 428): _MEMSET._replace(stream=24),  # cuMemsetD8Async
    (218, 429): _MEMSET._replace(stream=24, unit=2),
    (220, 430): _MEMSET._replace(stream=24, unit=4),
    (249, 411): _MEMSET,  # cuMemsetD8
    (250, 412): _MEMSET._replace(unit=2),
    (251, 413): _MEMSET._replace(unit=4),
    (837, 838): _COPY._replace(stream=32),  # cuMemcpyWithAttributesAsync
    (514, 515): Layout(Kind.OPAQUE, Flag.GRAPH, 8),  # cuGraphLaunch
    (289, 424): Layout(Kind.OPAQUE, Flag.PITCHED, 8),  # cuMemcpy2DAsync
    (291, 425, 321, 427): _opaque(8),  # cuMemcpy3DAsync, cuMemcpy3DPeerAsync
    (839, 840): _opaque(16),  # cuMemcpy3DWithAttributesAsync
    (320, 410): _opaque(),  # cuMemcpy3DPeer
    (287, 405, 288, 406, 290, 407, 252, 414, 253, 415, 254, 416): _opaque(),  # 2D and 3D
    (222, 431, 224, 432, 226, 433): _opaque(40),  # cuMemsetD2D*Async
    (776, 777): _opaque(64),  # cuMemcpyBatchAsync
    (796, 797): _opaque(56),
    (778, 779): _opaque(32),  # cuMemcpy3DBatchAsync
    (798, 799): _opaque(24),
    (119, 441, 587, 588): Layout(Kind.RECORD, stream=8, a=0),  # cuEventRecord
    (755, 0, 749, 0): Layout(Kind.RECORD, Flag.IMPLIED, a=8),  # cuCtxRecordEvent, cuGreenCtx-
    (756, 0, 750, 0): Layout(Kind.WAIT, Flag.IMPLIED, a=8),  # cuCtxWaitEvent, cuGreenCtx-
    (295, 436): Layout(Kind.WAIT, stream=0, a=8),  # cuStreamWaitEvent
    (458, 459, 473, 474, 659, 660, 661, 662): Layout(Kind.WAIT_ALL, stream=0),  # cuStreamWaitValue
    (462, 463, 667, 668): Layout(Kind.WAIT_ALL, stream=0),  # cuStreamBatchMemOp
    (492, 493): Layout(Kind.WAIT_ALL, stream=24),  # cuWaitExternalSemaphoresAsync
    (460, 461, 475, 476, 663, 664, 665, 666): Layout(Kind.SIGNAL, stream=0),  # cuStreamWriteValue
    (490, 491): Layout(Kind.SIGNAL, stream=24),  # cuSignalExternalSemaphoresAsync
    (120, 0): Layout(Kind.SYNC_EVENT, Flag.POLL, a=0),  # cuEventQuery
    (121, 0): Layout(Kind.SYNC_EVENT, a=0),
    (125, 439): Layout(Kind.SYNC_STREAM, Flag.POLL, 0),  # cuStreamQuery
    (126, 440): Layout(Kind.SYNC_STREAM, 0, 0),
    (527, 528, 831, 832, 346, 437): Layout(Kind.SYNC_STREAM, Flag.IMPLIED, 0),  # host functions
    (17, 0, 800, 0): Layout(Kind.SYNC_ALL),  # cuCtxSynchronize
    # cuMemFree, cuMemFreeHost, cuMemHostUnregister, cuCtxDestroy, cuDevicePrimaryCtxReset
    (245, 0, 38, 0, 302, 0, 322, 0, 545, 0): Layout(Kind.SYNC_ALL, Flag.IMPLIED),
    (598, 599, 611, 612): Layout(Kind.ALLOC_ASYNC, a=0, c=8),  # cuMemAllocAsync, -FromPoolAsync
    (495, 496, 539, 540, 720, 721): Layout(Kind.CAPTURE_BEGIN, stream=0),
    (497, 498): Layout(Kind.CAPTURE_END, stream=0),
    (22, 0, 680, 0): Layout(Kind.UNLOAD),  # cuModuleUnload, cuLibraryUnload
    (243, 0, 371, 0, 551, 0, 552, 0): Layout(Kind.MAP),  # cuMemAlloc, -Managed, cuMemMap, -Unmap
    (39, 0, 294, 0, 301, 0, 379, 0): Layout(Kind.MAP),  # cuMemHostAlloc, cuMemHostRegister
    (326, 0): Layout(Kind.DESTROY_STREAM, stream=0),
}
LAYOUTS = {
    number: layout._replace(flags=layout.flags | Flag.PER_THREAD * (place % 2))
    for numbers, layout in _BY_IDS.items()
    for place, number in enumerate(numbers)
    if number
}
"""This maps each CUPTI callback id to the layout of its call."""
_LOGGED = (Kind.KERNEL, Kind.RECORD, Kind.SIGNAL, Kind.CAPTURE_BEGIN, Kind.CAPTURE_END, Kind.UNLOAD)
_SHOW_ERRORS = (Kind.SYNC_EVENT, Kind.SYNC_STREAM, Kind.SYNC_ALL, Kind.COPY)
LOGGED_IDS = tuple(
    number
    for number, layout in LAYOUTS.items()
    if layout.kind in (*_LOGGED, *_SHOW_ERRORS) or layout.flags & Flag.GRAPH
)
"""These are the CUPTI callback ids of the driver calls that the launch log needs."""
