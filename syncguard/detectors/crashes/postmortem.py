"""Reads the leftover files of a process that was killed before Python saw the error."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from syncguard.base import stacks
from syncguard.detectors.crashes import culprits, launch_log, messages, ring_buffer, shared_memory
from syncguard.findings import BETWEEN_BATCHES, Finding
from syncguard.reporting import console, files
from syncguard.retry import launcher
from syncguard.retry.subject import Subject

FORMAT = 1
_PATTERN = "running-rank*.json"
_WITNESS = (
    "import sys, pathlib; sys.stdin.read(); from syncguard.detectors.crashes import postmortem; "
    "postmortem.report_death(pathlib.Path(sys.argv[1]))"
)
_PROVOKED = "It ended in a replay with a delayed stream: look for a race, or pass provoke=False."


class Signpost:
    """A `Signpost` is a file that points to this process's ring buffer, until the run ends cleanly.

    Under cudaMallocAsync, the first tensor that is freed after a failed kernel aborts the process.
    With that allocator, a small helper process waits for the abort, and then reads the ring.
    """

    def __init__(self, dirpath: Path, rank: int, ring_path: str, log_path: str | None) -> None:
        dirpath.mkdir(parents=True, exist_ok=True)
        self.path = dirpath / _PATTERN.replace("*", f"{rank}-{Path(ring_path).name[-8:]}")
        process = {"host": socket.gethostname(), "pid": os.getpid(), "rank": rank}
        names = {"ring": Path(ring_path).name, "launches": Path(log_path or "").name}
        self.path.write_text(json.dumps({"format": FORMAT, **process, **names}))
        self._witness: subprocess.Popen[bytes] | None = None
        if torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            command = launcher.python_command(_WITNESS, self.path)
            environment = launcher.environment(None, blocking=False)
            self._witness = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        if self._witness is not None:
            self._witness.kill()
            self._witness.communicate()


def report_death(signpost: Path) -> None:
    """Print and store the finding of a process that has just died, if it left one."""
    killed = _examine(signpost, json.loads(signpost.read_text())) if signpost.exists() else None
    if killed is not None and killed.finding is not None:
        files.append_finding(signpost.parent, killed.rank, killed.finding, {})
        print(f"\n{console.render_finding(killed.finding)}", file=sys.stderr)
        killed.remove()


@dataclass(frozen=True)
class KilledRun:
    """A `KilledRun` holds a killed rank's leftover files, a status note, and any crash finding."""

    finding: Finding | None
    note: str
    rank: int
    files: tuple[Path, ...]

    def remove(self) -> None:
        for path in self.files:
            path.unlink(missing_ok=True)


def examine(dirpath: Path) -> Iterator[KilledRun]:
    for path in sorted(dirpath.glob(_PATTERN)):
        try:
            killed = _examine(path, json.loads(path.read_text()))
        except (OSError, ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
            note = f"A run has not ended in order, and what {path.name} points to cannot be read"
            killed = KilledRun(None, f"{note} ({error}).", -1, ())
        if killed is not None:
            yield killed


def _examine(path: Path, signpost: dict[str, Any]) -> KilledRun | None:
    if signpost["format"] != FORMAT:
        raise ValueError(f"it has format {signpost['format']}, and this version reads {FORMAT}")
    rank, name = int(signpost["rank"]), Path(signpost["ring"]).name
    ring_path = Path(shared_memory.SHARED_FOLDER, name)
    is_here = signpost["host"] == socket.gethostname()
    if is_here and _is_running(int(signpost["pid"])):
        return None
    if not (is_here and name.startswith(shared_memory.PREFIX) and ring_path.exists()):
        where = f"Its breadcrumbs can be read on {signpost['host']} only, and not for long."
        return KilledRun(None, f"Rank {rank} has not ended in order. {where}", rank, ())
    ring = ring_buffer.Ring(ring_path.read_bytes())
    log_path = Path(shared_memory.SHARED_FOLDER, Path(signpost.get("launches", "")).name)
    has_log = log_path.name.startswith(shared_memory.PREFIX) and log_path.exists()
    log = launch_log.LaunchLog(log_path.read_bytes()) if has_log else None
    marked, error = (culprits.marked(log, ring), log.error) if log else (culprits.Marked(), "")
    step, crumb = ring.culprit(marked.turn)
    note, left = f"Rank {rank} was killed", (ring_path, *[log_path] * has_log, path)
    if step is not None:
        where = f"in {step.loop} batch {step.batch_index}"
        where = "between batches" if step.batch_index == BETWEEN_BATCHES else where
        note += f" with the GPU {where} (step {step.number})"
    note += f". {_PROVOKED}" if ring.provoking else "."
    if crumb is None and not error:
        return KilledRun(None, note + _last_kernel(marked) + _last_crumb(ring), rank, left)
    known = Subject(step), crumb, launcher.Retry(), (), marked
    finding = messages.crash_finding(*known, error=error, notes=[note])
    return KilledRun(replace(finding, rank=rank), note, rank, left)


def _last_kernel(marked: culprits.Marked) -> str:
    if (launch := marked.culprit) is None:
        return ""
    place = stacks.location(culprits.site_of("", launch))
    return f" The GPU had got as far as {launch.name}, from {place}. No CUDA call had failed."


def _last_crumb(ring: ring_buffer.Ring) -> str:
    if (crumb := next(ring.crumbs(), None)) is None or not crumb.stack:
        return ""
    place = stacks.location(stacks.innermost(crumb.stack) or crumb.stack[0])
    held = f"{crumb.smallest:g} to {crumb.largest:g}"
    return f" Its last breadcrumb, {crumb.operator} at {place}, held valid values ({held})."


def _is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
