"""Works out how much of the host's memory one rank's snapshot may take."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

_MAX_RANKS_ASSUMED = 8
_V2_FILES = ("memory.max", "anon", "shmem")
_V1_FILES = ("memory.limit_in_bytes", "total_rss", "total_shmem")

ranks_on_host: int | None = None
"""This many ranks share the host. It is known after the first rendezvous."""


def has_room(size: int) -> bool:
    """Return whether this rank may allocate `size` bytes of host memory.

    The ranks of a host all ask at once, and together get half of what is free.
    """
    if sys.platform != "linux":
        return True
    shared = all(size <= free // (2 * _sharers()) for free in free_bytes(Path("/")))
    return shared and all(size <= free // 2 for free in _address_space())


def _sharers() -> int:
    if not (dist.is_available() and dist.is_initialized()):
        return 1
    return ranks_on_host or min(dist.get_world_size(), _MAX_RANKS_ASSUMED)


def free_bytes(root: Path) -> Iterator[int]:
    """Yield the free bytes of the host, and those under the limit of each enclosing cgroup."""
    with suppress(OSError, KeyError):
        yield _table(root / "proc/meminfo")["MemAvailable:"] * 1024
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                yield from _under_limits(root / "sys/fs/cgroup", group, _V2_FILES)
            elif "memory" in controllers.split(","):
                yield from _under_limits(root / "sys/fs/cgroup/memory", group, _V1_FILES)


def _under_limits(mount: Path, group: str, names: tuple[str, str, str]) -> Iterator[int]:
    """Yield the free bytes under the limit of a cgroup, and under those of its parents.

    A container sees only the upper part of its group's path. The page cache counts as free, since
    it can be dropped.
    """
    limit, *used = names
    for folder in (Path(group), *Path(group).parents):
        with suppress(OSError, KeyError, ValueError):  # no such folder, or no limit
            usage = _table(mount / folder.relative_to("/") / "memory.stat")
            most = int((mount / folder.relative_to("/") / limit).read_text())
            yield most - sum(usage.get(name, 0) for name in used)


def _address_space() -> Iterator[int]:
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit != resource.RLIM_INFINITY:
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        yield limit - pages * resource.getpagesize()


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows}
