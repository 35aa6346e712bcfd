CALLBACK: int
"""The address of the function that CUPTI is to call."""

def describe(
    id: int, kind: int, flags: int, stream: int, a: int, b: int, c: int, unit: int
) -> None:
    """Say how to read one driver call's parameters."""

def turn(on: bool) -> bool:
    """Start or stop recording. Returns whether the driver can describe a kernel's arguments."""

def forward(callback: int, ids: bytes) -> None:
    """Pass this thread's calls on to another callback, where `ids[id]` is set. 0 ends that."""

def own_work(is_own: bool) -> bool:
    """Say whether this thread is doing the guard's work. Returns what held before."""

def probe(on: bool) -> int:
    """Have this thread's kernels recorded even in the guard's work. Returns the ring's position."""

def note_host_access(kind: int, address: int, size: int, is_sure: bool) -> bool:
    """Record that the CPU uses this memory, if it is pinned. Returns whether it was recorded."""

def mark(kind: int, loop: int, serial: int) -> tuple[int, ...]:
    """Record a boundary. Returns the fields of `Totals`."""

def read(position: int) -> bytes | None:
    """The entries from there on, or None if some have been overwritten."""

def stack(id: int) -> list[tuple[str, int, str]]: ...
def callers_of_poll(id: int) -> bytes:
    """The native return addresses of the first successful poll under this stack."""

def kernel(id: int) -> tuple[bytes, bytes]:
    """Its name, and the offset and size of each parameter as 32-bit numbers."""
