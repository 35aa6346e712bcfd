"""Describes the functions of the compiled recorder, `_recorder.c`."""

from collections.abc import Callable
from types import CodeType

CALLBACK: int
"""This is the address of the recorder's C callback, for subscribing to CUPTI."""

def describe(
    id: int, kind: int, flags: int, stream: int, a: int, b: int, c: int, unit: int
) -> None:
    """Tell the recorder how to read one driver call's parameters, as a `Layout` gives it."""

def turn(records: bool, logs: bool) -> bool:
    """Switch recording and the launch log on or off.

    Return whether the driver can describe kernels' arguments.
    """

def open_log(on_host: int, on_device: int, context: int) -> None:
    """Log one CUDA context's launches to the pinned memory at these addresses."""

def close_log() -> bool:
    """Stop using the launch log, and return whether the GPU has written every marker to it."""

def begin_turn(serial: int, stride: int, is_suspect: Callable[[bytes], bool]) -> None:
    """Log launches under a turn's serial, with markers around one in `stride` suspect launches.

    `is_suspect` is called once with the name of each kernel that is new since the last call.
    """

def follow_autograd(next_number: int, module: int, offset: int, number_offset: int) -> None:
    """Log each launch's autograd node from now on, given the fields of an `AutogradLayout`."""

def note_override(code: CodeType) -> None:
    """Register the code object through which overridden operators enter Python.

    A stack's pattern leaves out that code's frames and those inside them, so that removing an
    override does not make the same calls count as new.
    """

def forward(callback: int, ids: bytes) -> None:
    """Pass each driver call of this thread to `callback` if `ids[id]` is set.

    A `callback` of 0 stops the forwarding.
    """

def own_work(is_own: bool) -> bool:
    """Set whether this thread's CUDA calls are the guard's, and return the earlier setting."""

def probe(on: bool) -> int:
    """Set whether the guard's kernels on this thread are recorded. Return the buffer's position."""

def note_host_access(kind: int, address: int, size: int, is_sure: bool) -> bool:
    """Record a CPU access to memory that is pinned, and return whether it was recorded."""

def mark(kind: int, loop: int, serial: int) -> tuple[int, ...]:
    """Record the start or end of a step, or the start of a check. Return the fields of `Totals`."""

def read(position: int) -> bytes | None:
    """Return the entries from a position on, or None if some of them have been overwritten."""

def stack(id: int) -> list[tuple[str, int, str]]:
    """Return the rows of a recorded stack, innermost first."""

def callers_of_poll(id: int) -> bytes:
    """Return the native return addresses of the first successful event query from a stack."""

def kernel(id: int) -> tuple[bytes, bytes]:
    """Return a kernel's name, and the offset and size of each parameter as 32-bit numbers."""
