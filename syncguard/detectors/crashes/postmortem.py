"""Reads the leftover files of a process that was killed before Python saw the error."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from syncguard.base import stacks
from syncguard.detectors.crashes import messages, ring_buffer, shared_memory
from syncguard.detectors.crashes.retry.launcher import Retry
from syncguard.findings import Finding

FORMAT = 1
_PATTERN = "running-rank*.json"
_PROVOKED = "It ended in a replay with a delayed stream: look for a race, or pass provoke=False."


def announce(dirpath: Path, rank: int, ring_path: str) -> Path:
    """Write a marker file that names this process's ring. A clean exit removes it."""
    dirpath.mkdir(parents=True, exist_ok=True)
    path = dirpath / _PATTERN.replace("*", f"{rank}-{Path(ring_path).name[-8:]}")
    process = {"host": socket.gethostname(), "pid": os.getpid(), "rank": rank}
    path.write_text(json.dumps({"format": FORMAT, **process, "ring": Path(ring_path).name}))
    return path


@dataclass(frozen=True)
class Leftovers:
    """What a killed rank left. It gives a finding only if a breadcrumb holds a bad value."""

    finding: Finding | None
    note: str
    rank: int
    files: tuple[Path, ...]

    def remove(self) -> None:
        for path in self.files:
            path.unlink(missing_ok=True)


def examine(dirpath: Path) -> Iterator[Leftovers]:
    for path in sorted(dirpath.glob(_PATTERN)):
        try:
            leftovers = _examine(path, json.loads(path.read_text()))
        except (OSError, ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
            note = f"A run has not ended in order, and what {path.name} points to cannot be read"
            leftovers = Leftovers(None, f"{note} ({error}).", -1, ())
        if leftovers is not None:
            yield leftovers


def _examine(path: Path, marker: dict[str, Any]) -> Leftovers | None:
    if marker["format"] != FORMAT:
        raise ValueError(f"it has format {marker['format']}, and this version reads {FORMAT}")
    rank, name = int(marker["rank"]), Path(marker["ring"]).name
    ring_path = Path(shared_memory.SHARED_FOLDER, name)
    is_here = marker["host"] == socket.gethostname()
    if is_here and _is_running(int(marker["pid"])):
        return None
    if not (is_here and name.startswith(shared_memory.PREFIX) and ring_path.exists()):
        where = f"Its breadcrumbs can be read on {marker['host']} only, until that node restarts."
        return Leftovers(None, f"Rank {rank} has not ended in order. {where}", rank, ())
    ring = ring_buffer.Ring(ring_path.read_bytes())
    step, crumb = ring.culprit()
    note = f"Rank {rank} was killed"
    if step is not None:
        note += f" with the GPU in {step.loop} batch {step.batch_index} (step {step.number})"
    note += f". {_PROVOKED}" if ring.provoking else "."
    if crumb is None:
        return Leftovers(None, note + _last_crumb(ring), rank, (ring_path, path))
    finding = messages.crash_finding(step, crumb, Retry(), notes=[note])
    return Leftovers(replace(finding, rank=rank), note, rank, (ring_path, path))


def _last_crumb(ring: ring_buffer.Ring) -> str:
    if (crumb := next(ring.crumbs(), None)) is None or not crumb.stack:
        return ""
    place = stacks.where(stacks.innermost(crumb.stack) or crumb.stack[0])
    held = f"{crumb.smallest:g} to {crumb.largest:g}"
    return f" Its last breadcrumb, {crumb.operator} at {place}, held valid values ({held})."


def _is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
