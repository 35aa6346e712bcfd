"""Saves the failing batch as a file for the user, and finds where it holds a bad value."""

from __future__ import annotations

import dataclasses
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from syncguard.runtime.recent.batch_backup import MAX_BATCH_BYTES, TensorCopy
from syncguard.state import memory
from syncguard.state.batch_fields import DEEPEST, entries_of, flatten

FORMAT = 1
FILE = "batch.pt"
_LARGEST_MAPPED_BYTES = 16 << 20
Fields = Iterable[tuple[str, torch.Tensor]]


@dataclasses.dataclass(frozen=True)
class StepRecord:
    """A `StepRecord` identifies a step by its serial, loop, number and batch index."""

    serial: int
    loop: str
    number: int
    batch_index: int


def new_folder(dirpath: Path | None, kind: str, number: int, rank: int) -> Path:
    if dirpath is not None:
        dirpath.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f"{kind}-step{number}-rank{rank}-", dir=dirpath))


def private_file(path: Path) -> IO[bytes]:
    """Create a file that only its owner can read, since it will hold training data."""
    return open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")


def plain(batch: Any) -> Any:
    """Return a batch as values that `torch.load(weights_only=True)` accepts.

    Objects become dicts of their attributes, and what cannot be stored becomes a note in a string.
    """
    return _plain(batch, DEEPEST, {})


def _plain(value: Any, depth: int, seen: dict[int, object]) -> Any:
    if isinstance(value, TensorCopy):
        missing = f"<{value.dtype} {'on the GPU' if value.is_cuda else 'in shared memory'}>"
        return missing if (values := value.values()) is None else values
    if _is_a_data_set(value):
        return f"<{type(value).__name__} of shape {tuple(value.shape)}>"
    if isinstance(value, torch.Tensor):  # a view would take its whole storage along
        return value.detach().as_subclass(torch.Tensor).clone() if value.is_cpu else "<GPU tensor>"
    if isinstance(value, np.ndarray | np.generic):
        numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        return torch.from_numpy(value.copy()) if numeric else _plain(value.tolist(), depth, seen)
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if depth and id(value) not in seen and (entries := entries_of(value)) is not None:
        if not isinstance(value, list | tuple | dict):  # objects may refer to one another
            seen[id(value)] = value
        items = {key: _plain(entry, depth - 1, seen) for key, entry in entries.items()}
        if isinstance(value, list | tuple):
            return [*items.values()] if isinstance(value, list) else tuple(items.values())
        return items
    return str(value) if isinstance(value, str | os.PathLike) else f"<{type(value).__name__}>"


def _is_a_data_set(value: Any) -> bool:
    """Return whether a field is too large to be one batch. A step may be given all the data."""
    if isinstance(value, np.memmap):
        return value.nbytes > _LARGEST_MAPPED_BYTES
    is_dense = isinstance(value, torch.Tensor) and memory.is_dense(value)
    return (is_dense or isinstance(value, np.ndarray)) and value.nbytes > MAX_BATCH_BYTES


def save(folder: Path, batch: Any, step: StepRecord, rank: int) -> Path:
    """Save a batch that `plain` has converted, and return the file's path."""
    where = {"loop": step.loop, "step": step.number, "batch_index": step.batch_index}
    with private_file(folder / FILE) as file:
        torch.save({"format": FORMAT, "rank": rank, **where, "batch": batch}, file)
    return folder / FILE


def load(folder: Path) -> tuple[StepRecord | None, Any]:
    """Return a saved batch's step and values, or two Nones if the file cannot be read."""
    try:
        saved = torch.load(folder / FILE, weights_only=True)
        if saved["format"] == FORMAT:
            return StepRecord(0, saved["loop"], saved["step"], saved["batch_index"]), saved["batch"]
    except (OSError, RuntimeError, KeyError, EOFError, pickle.UnpicklingError):
        pass
    return None, None


class Holder(NamedTuple):
    """A `Holder` is a batch's field that has a searched-for value, with the value's indices."""

    path: str
    tensor: torch.Tensor
    found: torch.Tensor

    @property
    def place(self) -> str:
        """Return the value's first place, such as `batch['ids'][3, 511]`, and count the rest."""
        others = len(self.found) - 1
        more = f" (and {others} more of {self.tensor.numel()})" if others else ""
        return f"{self.path}{self.found[0].tolist() or ''}{more}"

    def rows(self, count: int) -> list[int]:
        return self.found[:, 0].unique().tolist() if self.tensor.shape[:1] == (count,) else []


def fields_holding(value: float, named: Fields) -> list[Holder]:
    alike = (f for f in named if f[1].is_floating_point() == isinstance(value, float))
    holders = (Holder(path, each, (each.double() == value).nonzero()) for path, each in alike)
    return [each for each in holders if len(each.found)]


def row_count(named: Fields) -> int:
    return next((len(each) for _, each in named if each.dim()), 0)


def fields(batch: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a batch's tensors with their paths, which are the same before and after `plain`."""
    for path, value, _ in flatten(batch):
        if (
            isinstance(value, np.ndarray)
            and value.dtype.kind in "biuf"
            and value.flags.c_contiguous
        ):
            yield path, torch.from_numpy(value)
        elif isinstance(value, torch.Tensor) and memory.is_dense(value):
            yield path, value.detach()
