"""Saves NumPy arrays. They are compared piece by piece, so that each costs one copy and no more."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

_PIECE_BYTES = 4 << 20
NamedArrays = list[tuple[str, np.ndarray]]


def distinct_arrays(arrays: NamedArrays) -> NamedArrays:
    """Return the writable arrays, leaving out any view whose base is among them."""
    writable = {id(values) for _, values in arrays if values.flags.writeable}
    return [pair for pair in arrays if id(pair[1]) in writable and id(pair[1].base) not in writable]


def same_elements(one: np.ndarray, other: np.ndarray) -> bool:
    return all(ours.tobytes() == theirs.tobytes() for _, ours, theirs in _pieces("", one, other))


class SavedArray:
    """A `SavedArray` holds the values and the shape of a NumPy array."""

    def __init__(self, path: str, values: np.ndarray) -> None:
        self._path, self._values, self._shape = path, values, values.shape
        self._view = values.view(np.ndarray)  # a subclass may redefine copying
        self._copy = self._view.copy(order="K")

    def _changed_pieces(self) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        pieces = _pieces(self._path, self._view, self._copy)
        return (piece for piece in pieces if piece[1].tobytes() != piece[2].tobytes())

    def changed(self) -> Iterator[tuple[str, np.ndarray]]:
        return ((path, now) for path, now, _ in self._changed_pieces())

    def restore(self) -> None:
        if self._values.shape != self._shape:
            self._values.shape = self._shape
        for _, now, saved in self._changed_pieces():
            np.copyto(now, saved)


def _pieces(
    path: str, one: np.ndarray, other: np.ndarray
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield matching parts of two arrays, each with its path, that are small enough to copy."""
    if one.nbytes <= _PIECE_BYTES or one.size == 1:
        yield path, one, other
    elif rows := _PIECE_BYTES * len(one) // one.nbytes:
        for start in range(0, len(one), rows):
            part = slice(start, start + rows)
            yield f"{path}[{start}:{start + rows}]", one[part], other[part]
    else:
        for row in range(len(one)):
            yield from _pieces(f"{path}[{row}]", one[row, ...], other[row, ...])
