"""Reduces each value that a replay produced to a few numbers, which are cheap to keep.

A tensor's digest tells whether any bit of it differs between two replays, and its sketch tells by
how much. For the sketch, each element is given a fixed random sign and added to one of eight sums.
That is linear, so the distance between two sketches estimates the distance between the tensors.
Huge elements, such as those of a mask, drown the others in the sums. So a tensor that has them is
sketched a second time, with its elements clamped.
"""

from __future__ import annotations

import functools
import zlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from syncguard.base import torch_private
from syncguard.state import digest, memory
from syncguard.state.digest import ROW

WIDTH = 8
NUMBER = "number"
ROUNDING = 1e-6
"""This is the largest relative distance that a different order of summation may explain.

It is about eight times the spacing of float32, and two streams may add to a tensor in either order.
"""
_FAINTEST = 1e-12
"""This is the least relative distance that is reported for two values whose bits differ."""
_HUGE = 1e4
"""Larger elements are clamped to this magnitude for a tensor's second sketch. It leaves an element
of size 1 well above `ROUNDING`."""
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_COMMON = (torch.float32, torch.bfloat16, torch.float16, torch.int64)
_WIDER_THAN_FLOAT32 = (torch.int32, torch.int64, torch.float64)
_SCRATCH_BYTES = {"cuda": 64 << 20, "cpu": 1 << 20}
_SHORT_ROWS = (128, 1024, 4096)
"""These are the row lengths, in elements, for small CPU tensors. Each gets one row of the shortest
length that fits it, since on the CPU padding costs more than calls do."""
_NAN, _INFINITY, _LARGEST = 12345.5, 23456.5, 1e150


@dataclass(frozen=True)
class Values:
    """`Values` holds the sketch and the digest of each value that one replay produced."""

    names: list[str]
    forms: list[Hashable]
    """A value's form is a tensor's shape, `NUMBER` for a Python number, or the CRC of a text."""
    sketches: np.ndarray
    clamped_sketches: np.ndarray
    digests: np.ndarray

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def form(self, name: str) -> Hashable:
        """Return a value's form, or None if the replay produced nothing of that name."""
        return self.forms[self._indices[name]] if name in self._indices else None

    def scalar(self, name: str) -> float | None:
        """Return the value with this name if it is a single number, or else None."""
        if self.form(name) not in (NUMBER, (), (1,)):
            return None
        value = float(self.sketches[self._indices[name], 0])
        return {_NAN: np.nan, _INFINITY: np.inf, -_INFINITY: -np.inf}.get(value, value)

    def distances(self, other: Values) -> dict[str, float]:
        """Return the relative distance of each value that differs from the other replay's.

        It is 1 for a value that only one replay has, or that has another form there.
        """
        paired = {
            name: index
            for name, index in self._indices.items()
            if name in other._indices and self.forms[index] == other.form(name)
        }
        names, ours = list(paired), list(paired.values())
        theirs = [other._indices[name] for name in names]
        plain = _distances(self.sketches[ours], other.sketches[theirs])
        clamped = _distances(self.clamped_sketches[ours], other.clamped_sketches[theirs])
        distances = np.where(plain > ROUNDING, plain, np.maximum(plain, clamped))
        differ = (distances > 0) | (self.digests[ours] != other.digests[theirs])
        found = {names[i]: max(float(distances[i]), _FAINTEST) for i in np.flatnonzero(differ)}
        return found | {name: 1.0 for name in (*self.names, *other.names) if name not in paired}


def _distances(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    gaps = np.linalg.norm(ours - theirs, axis=1)
    scales = np.maximum(np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1))
    return np.asarray(gaps / np.where(gaps > 0, scales, 1))


def sketch(observed: Iterable[tuple[str, Any]], only: Collection[str] | None = None) -> Values:
    """Return the sketches and digests of a replay's tensors, arrays, numbers and texts.

    Args:
        observed: Each value, with its name. A repeated name gets the suffix `'`.
        only: If it is given, the values of other names are listed but not reduced.
    """
    forms: dict[str, Hashable] = {}
    numbers: dict[int, float] = {}
    groups: dict[Hashable, dict[int, torch.Tensor]] = defaultdict(dict)
    with memory.plain_torch():
        for name, value in _with_distinct_names(observed):
            if only is not None and name not in only:
                forms[name] = None
            elif (flat := _flat(value)) is not None:
                groups[flat.device, flat.dtype, _row_length(flat)][len(forms)] = flat
                forms[name] = tuple(value.shape)
            elif isinstance(value, str | bytes):
                text = value if isinstance(value, bytes) else value.encode(errors="replace")
                forms[name] = zlib.crc32(text)
            elif isinstance(value, int | float | np.integer | np.floating | np.bool_):
                numbers[len(forms)] = _finite(value)
                forms[name] = NUMBER
        sketches, clamped = np.zeros((2, len(forms), WIDTH))
        digests = np.zeros(len(forms), np.int64)
        sketches[list(numbers), 0] = list(numbers.values())
        for group in groups.values():
            indices, flats = list(group), list(group.values())
            sketches[indices], digests[indices] = _reduce(flats)
            clamped[indices] = _clamped(flats, sketches[indices])
    return Values(list(forms), list(forms.values()), sketches, clamped, digests)


def _with_distinct_names(observed: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    repeats: dict[str, int] = {}
    for name, value in observed:
        while name in repeats:
            repeats[name] += 1
            name += "'" if repeats[name] == 1 else f"'{repeats[name]}"
        repeats[name] = 0
        yield name, value


def _finite(number: Any) -> float:
    """Return a number as a float, with a finite stand-in for NaN, infinity or a huge value."""
    number = number.item() if isinstance(number, np.generic) else number
    if number != number:
        return _NAN
    if abs(number) > _LARGEST:
        return _INFINITY if number > 0 else -_INFINITY
    return float(number)


def _flat(value: Any) -> torch.Tensor | None:
    """Return a tensor or an array as a flat tensor, or None if it cannot be sketched.

    A tensor's elements come in their order in memory, which is the same in every replay.
    """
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
    """Return whether a tensor has memory. FSDP keeps the shape of a parameter that it has freed."""
    storage = memory.storage_of(tensor)
    return storage is not None and (storage.nbytes() > 0 or not tensor.numel())


def _row_length(flat: torch.Tensor) -> int:
    size = flat.numel() if flat.is_cpu else ROW
    return next((length for length in _SHORT_ROWS if size <= length), ROW)


def _clamped(flats: list[torch.Tensor], sketches: np.ndarray) -> np.ndarray:
    """Return the sketches of some tensors with their elements clamped to `_HUGE`.

    Only the few that have huge sums are sketched again.
    """
    has_huge_sums = np.flatnonzero(abs(sketches).max(1) > _HUGE)
    huge = [index for index in has_huge_sums if flats[index].numel() > 1]
    clamped = sketches.copy()
    if huge:
        clamped[huge] = _reduce([flats[index] for index in huge], _HUGE)[0]
    return clamped


def _reduce(flats: list[torch.Tensor], limit: float | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the sketches and the digests of tensors of one device, dtype and row length.

    To keep launches few, many tensors share one scratch buffer, each padded to whole rows. The
    elements are clamped to `limit` for the sketches, if it is given.
    """
    first, sizes = flats[0], np.array([flat.numel() for flat in flats])
    dtype = first.dtype if first.dtype in _WIDER_THAN_FLOAT32 else torch.float32
    length, counts = _row_length(first), digest.row_counts(sizes)
    scratch_bytes = _SCRATCH_BYTES.get(first.device.type, _SCRATCH_BYTES["cpu"])
    capacity = min(scratch_bytes // dtype.itemsize // length, int(counts.sum()))
    scratch = torch.empty(capacity, length, dtype=dtype, device=first.device)
    signs = torch.from_numpy(_signs()[:length]).to(first.device)
    signed_sums: list[torch.Tensor] = []
    word_sums: list[torch.Tensor] = []
    for rows in _packed(flats, scratch):
        # Words are summed as int64, so half of the buffer at a time takes as much memory again.
        word_sums += map(digest.row_sums, rows.split(scratch_bytes // 8 // length))
        floats = rows.float().nan_to_num_(_NAN, _INFINITY, -_INFINITY)
        floats = floats if limit is None else floats.clamp_(-limit, limit)
        signed = floats.mul_(signs).view(len(rows), -1, WIDTH)
        signed_sums.append(signed.sum(1, dtype=torch.float32))
    sketches = _sum_rows(torch.cat(signed_sums).cpu().numpy(), counts)
    return sketches, digest.from_row_sums(torch.cat(word_sums).cpu().numpy(), sizes)


def _packed(flats: list[torch.Tensor], scratch: torch.Tensor) -> Iterator[torch.Tensor]:
    """Copy the tensors to the scratch buffer, and yield the rows in use each time it is full."""
    length, capacity = scratch.size(1), scratch.numel()
    pieces: list[torch.Tensor] = []
    sizes: list[int] = []  # of each piece and of its padding, in turn
    used = 0
    for flat in flats:
        for piece in flat.split(capacity) if flat.numel() > capacity else (flat,):
            size = piece.numel()
            padding = -size % length if size else length
            if used + size + padding > capacity:
                yield _filled(scratch[: used // length], pieces, sizes)
                pieces, sizes, used = [], [], 0
            pieces.append(piece)
            sizes += (size, padding)
            used += size + padding
    yield _filled(scratch[: used // length], pieces, sizes)


def _filled(rows: torch.Tensor, pieces: list[torch.Tensor], sizes: list[int]) -> torch.Tensor:
    torch_private.copy_all(rows.zero_().view(-1).split(sizes)[::2], pieces)
    return rows


def _sum_rows(rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return each tensor's sketch by adding up its rows' sums, each with a fixed random sign.

    `counts` has the number of rows of each tensor.
    """
    rows = np.nan_to_num(rows.astype(np.float64), nan=_NAN, posinf=_INFINITY, neginf=-_INFINITY)
    starts = counts.cumsum() - counts
    within = np.arange(len(rows)) - starts.repeat(counts)
    return np.add.reduceat(rows * _signs()[within % len(_signs()), None], starts)


@functools.cache
def _signs() -> np.ndarray:
    """Return the random signs. The first is positive, so that a scalar's sketch is the scalar."""
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), size=1 << 16)
    signs[0] = 1
    return signs
