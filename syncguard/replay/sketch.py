"""What a replay produced, reduced to eight numbers a value so that it is cheap to keep.

Each element is given a fixed random sign and added to one of eight sums. The sketch is linear, so
the distance between two sketches estimates the distance between the tensors themselves. Huge
elements drown the others in those sums, so a checksum of the bits, as float32, is kept as well.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from syncguard.base import torch_private
from syncguard.state import memory

WIDTH = 8
NUMBER = "number"
ROUNDING = 1e-6
"""Up to this distance, two values may differ only in the order of a sum."""
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_COMMON = (torch.float32, torch.bfloat16, torch.float16, torch.int64)
_ROW = 8192
_ROWS_AT_ONCE = {"cuda": 2048, "cpu": 256}
_NAN, _INFINITY, _LARGEST = 12345.5, 23456.5, 1e150


@dataclass(frozen=True)
class Values:
    """The sketches of all that one replay produced, by name."""

    names: list[str]
    forms: list[Hashable]
    """A tensor's shape, NUMBER for a Python number, or a checksum for text."""
    sketches: np.ndarray
    """For each value, its sums and then its checksum."""

    @functools.cached_property
    def _rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.names)}

    def form(self, name: str) -> Hashable:
        return self.forms[self._rows[name]] if name in self._rows else None

    def scalar(self, name: str) -> float | None:
        """The value itself, if it is a single number."""
        if self.form(name) not in (NUMBER, (), (1,)):
            return None
        value = float(self.sketches[self._rows[name], 0])
        return {_NAN: np.nan, _INFINITY: np.inf, -_INFINITY: -np.inf}.get(value, value)

    def distances(self, other: Values) -> dict[str, float]:
        """Relative distances, for the values that differ. One that only one side has counts 1."""
        pairs = [(row, other._rows.get(name, -1)) for name, row in self._rows.items()]
        pairs = [(a, b) for a, b in pairs if b >= 0 and self.forms[a] == other.forms[b]]
        ours, theirs = self.sketches[[a for a, _ in pairs]], other.sketches[[b for _, b in pairs]]
        checksums = (ours[:, WIDTH] - theirs[:, WIDTH] + 2**31) % 2**32 - 2**31
        ours, theirs = ours[:, :WIDTH], theirs[:, :WIDTH]
        gaps = np.linalg.norm(ours - theirs, axis=1)
        scales = np.maximum(np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1))
        found = {}
        for i in np.flatnonzero(gaps + abs(checksums)):
            name, form = self.names[pairs[i][0]], self.forms[pairs[i][0]]
            distance = gaps[i] / scales[i] if gaps[i] else 0.0
            if distance <= ROUNDING and isinstance(form, tuple):
                distance = abs(checksums[i]) / 2**31 / math.sqrt(max(1, math.prod(form)))
            if distance:
                found[name] = float(distance)
        paired = {self.names[a] for a, _ in pairs}
        return found | {name: 1.0 for name in (*self.names, *other.names) if name not in paired}


def sketch(observed: Iterable[tuple[str, Any]], only: Collection[str] | None = None) -> Values:
    names: dict[str, Hashable] = {}
    numbers: dict[int, float] = {}
    groups: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = defaultdict(dict)
    with memory.plain_torch():
        for name, value in observed:
            while name in names:
                name += "'"
            if only is not None and name not in only:
                names[name] = None
            elif isinstance(value, str | bytes):
                text = value if isinstance(value, bytes) else value.encode(errors="replace")
                names[name] = zlib.crc32(text)
            elif isinstance(value, int | float | np.integer | np.floating | np.bool_):
                numbers[len(names)] = _finite(value)
                names[name] = NUMBER
            elif (flat := _flat(value)) is not None:
                groups[flat.device, flat.dtype][len(names)] = flat
                names[name] = tuple(value.shape)
        sketches = np.zeros((len(names), WIDTH + 1))
        sketches[list(numbers), 0] = list(numbers.values())
        for group in groups.values():
            sketches[list(group)] = _sketch_all(list(group.values()))
    return Values(list(names), list(names.values()), sketches)


def _finite(number: Any) -> float:
    if number != number:
        return _NAN
    if abs(number) > _LARGEST:
        return _INFINITY if number > 0 else -_INFINITY
    return float(number)


def _flat(value: Any) -> torch.Tensor | None:
    """The values in the order in which they lie in memory, which is the same in every replay."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(value.astype(np.float32).reshape(-1))
    if not isinstance(value, torch.Tensor):
        return None
    if type(value) in _PLAIN_TENSORS and _is_simple(value):
        return value.data if value.dim() == 1 else value.data.view(-1)
    if value.is_sparse:
        value = value.detach().coalesce().values()
    if not memory.is_dense(value) or value.is_quantized or not _is_backed(value):
        return None
    tensor = value.detach() if type(value) in _PLAIN_TENSORS else value.as_subclass(torch.Tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_contiguous():
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        tensor = tensor.permute(order)
        for dim in range(tensor.dim()):
            if tensor.stride(dim) == 0:  # expanded: one copy says it all
                tensor = tensor.narrow(dim, 0, min(1, tensor.size(dim)))
    return tensor.reshape(-1)


def _is_simple(tensor: torch.Tensor) -> bool:
    if tensor.dtype not in _COMMON or not memory.is_dense(tensor):
        return False
    return tensor.is_contiguous() and _is_backed(tensor)


def _is_backed(tensor: torch.Tensor) -> bool:
    """FSDP keeps the shape of a parameter whose memory it has freed."""
    storage = memory.storage_of(tensor)
    return storage is not None and (storage.nbytes() > 0 or not tensor.numel())


def _sketch_all(flats: list[torch.Tensor]) -> np.ndarray:
    """Many tensors share one scratch buffer, each padded to whole rows, to keep launches few."""
    device = flats[0].device
    capacity = _ROWS_AT_ONCE.get(device.type, _ROWS_AT_ONCE["cpu"])
    counts = np.array([_rows_of(flat) for flat in flats])
    scratch = torch.empty(min(capacity, counts.sum()) * _ROW, dtype=torch.float32, device=device)
    signs = torch.from_numpy(_signs()[:_ROW]).to(device)
    sums = [_row_sums(pieces, scratch, signs) for pieces in _packed(flats, capacity)]
    rows, checksums = (torch.cat(each).cpu().numpy() for each in zip(*sums, strict=True))
    rows = np.nan_to_num(rows.astype(np.float64), nan=_NAN, posinf=_INFINITY, neginf=-_INFINITY)
    starts = counts.cumsum() - counts
    within = np.arange(len(rows)) - starts.repeat(counts)
    signs_of_rows = _signs()[within % len(_signs()), None]
    return np.add.reduceat(np.column_stack([rows, checksums]) * signs_of_rows, starts)


def _rows_of(flat: torch.Tensor) -> int:
    return max(1, -(-flat.numel() // _ROW))


def _packed(flats: list[torch.Tensor], capacity: int) -> Iterator[list[torch.Tensor]]:
    pieces: list[torch.Tensor] = []
    used = 0
    for flat in flats:
        for piece in flat.split(capacity * _ROW) if flat.numel() > capacity * _ROW else (flat,):
            if used + _rows_of(piece) > capacity:
                yield pieces
                pieces, used = [], 0
            pieces.append(piece)
            used += _rows_of(piece)
    yield pieces


def _row_sums(pieces: list[torch.Tensor], scratch: torch.Tensor, signs: torch.Tensor) -> Any:
    sizes = [n for each in pieces for n in (each.numel(), _rows_of(each) * _ROW - each.numel())]
    used = scratch[: sum(sizes)].zero_()
    torch_private.copy_all(used.split(sizes)[::2], pieces)
    rows = used.nan_to_num_(_NAN, _INFINITY, -_INFINITY).view(-1, _ROW).mul_(signs)
    checksums = rows.view(torch.int32).sum(1, dtype=torch.int32)
    return rows.view(len(rows), -1, WIDTH).sum(1, dtype=torch.float32), checksums


@functools.cache
def _signs() -> np.ndarray:
    """The first is positive, so that a scalar's sketch is the scalar."""
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), size=1 << 16)
    signs[0] = 1
    return signs
