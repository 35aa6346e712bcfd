"""Learns which samples of a dataset each batch holds, by listening to the DataLoader's sampler."""

from __future__ import annotations

import array
import functools
import sys
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset, default_collate

from syncguard.base import torch_private
from syncguard.base.patching import patched
from syncguard.base.process import is_replaying, process
from syncguard.runtime.recent.shared_tensors import is_shared

_LOOKS_BACK, _DEEPEST = 72, 8  # Hugging Face's Trainer fetches all that it accumulates at once
_ANY_FAILURE = suppress(Exception)  # a failure to follow the samples must not reach the loader
_MOVERS = {
    "accelerate.data_loader": "send_to_device",
    "lightning.fabric.wrappers": "move_data_to_device",
    "lightning_fabric.wrappers": "move_data_to_device",
}
"""This maps a module to the function with which its wrapped loader moves a batch to the device."""
_ORDERLY_COLLATORS = (
    *("default_data_collator", "DefaultDataCollator", "DataCollatorWithPadding"),
    *(f"DataCollatorFor{task}" for task in ("TokenClassification", "Seq2Seq", "LanguageModeling")),
)


class Samples(NamedTuple):
    """A `Samples` says which items of a dataset one batch was made from."""

    position: int
    indices: Sequence[Any] | None
    """These are the dataset indices that the sampler gave, or None for an iterable dataset."""
    dataset: object
    is_in_order: bool
    """This is true if the batch's row `i` is known to be the sample at `indices[i]`."""

    @property
    def plain_indices(self) -> list[Any] | None:
        """Return the indices as Python's own numbers, whatever type the sampler made."""
        return None if self.indices is None else [_plain(each) for each in self.indices]

    def digest(self) -> int:
        """Return a digest of the indices, which is the same whatever type of integer they are."""
        try:
            return zlib.crc32(array.array("q", self.indices or ()))
        except (TypeError, ValueError, RuntimeError, OverflowError):  # not a list of integers
            return zlib.crc32(ascii(self.plain_indices).encode())

    def evidence(self, rows: Sequence[int], row_count: int) -> dict[str, Any]:
        """Return a finding's evidence on which samples are in the bad `rows` of a batch.

        `row_count` is the number of rows in the whole batch.
        """
        if (everyone := self.plain_indices) is None:
            where = f", row {_joined(rows)}" if rows else ""
            return {"sample": f"batch {self.position} of an iterable dataset{where}"}
        bad = [everyone[row] for row in rows] if row_count == len(everyone) else []
        if len(everyone) == 1:
            return {"sample": self._named(everyone), "dataset_indices": everyone}
        if bad and self.is_in_order:
            return {"sample": f"{self._named(bad)}, in row {_joined(rows)}", "dataset_indices": bad}
        text = f"the batch holds {self._named(everyone) if everyone else 'no sample'}"
        if bad:
            text = f"{self._named(bad)}, if row {_joined(rows)} is in the sampler's order\n{text}"
        return {"sample": text, "dataset_indices": everyone}

    def _named(self, indices: list[Any]) -> str:
        text = f"dataset {'index' if len(indices) == 1 else 'indices'} {_joined(indices)}"
        dataset = self.dataset
        while isinstance(dataset, Subset):
            indices, dataset = [_plain(dataset.indices[each]) for each in indices], dataset.dataset
        return text if dataset is self.dataset else f"{text} (under the Subset: {_joined(indices)})"


def _plain(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else index


def _joined(items: Sequence[Any]) -> str:
    return ", ".join(map(str, items))


def _keeps_order(collate: Any) -> bool:
    if not str(getattr(collate, "__module__", "")).startswith("transformers."):
        return collate is default_collate
    if hasattr(collate, "data_collator"):  # it only removes columns
        return _keeps_order(collate.data_collator)
    return getattr(collate, "__name__", type(collate).__name__) in _ORDERLY_COLLATORS


def _fetches_in_order(dataset: Any) -> bool:
    """Return False if a dataset gets a whole batch's indices at once, and so may reorder them."""
    if (fetch := getattr(type(dataset), "__getitems__", None)) is None:
        return True
    if fetch is vars(Subset).get("__getitems__"):
        return _fetches_in_order(dataset.dataset)
    return str(getattr(fetch, "__module__", "")).startswith("datasets.")


class _Delivery(NamedTuple):
    """A delivery holds the samples of a batch that a loader has yielded.

    It identifies the batch by weak references to its first and last tensor, and by their shapes.
    """

    samples: Samples
    ends: list[weakref.ref[torch.Tensor] | None]
    shapes: list[torch.Size | None]

    @classmethod
    def of(cls, samples: Samples, batch: Any) -> _Delivery:
        first, last = ends = _ends(batch)
        references = [
            None if first is None else weakref.ref(first),
            None if last is None else weakref.ref(last),
        ]
        return cls(samples, references, _shapes(ends))

    @property
    def is_gone(self) -> bool:
        first, last = self.ends
        return (first and first()) is None and (last and last()) is None


class _Iterator:
    """An `_Iterator` tracks the indices asked for and the batches yielded by a DataLoader iterator.

    That covers one pass over the loader, or all passes if its workers are persistent.
    """

    def __init__(self, iterator: Any) -> None:
        self.loader = torch_private.settings_of_loader(iterator)
        collate, dataset = self.loader.collate, self.loader.dataset
        self.keeps_order = _keeps_order(collate) and _fetches_in_order(dataset)
        self.asked: dict[int, Any] = {}
        self.latest: _Delivery | None = None
        self.unclaimed = 0
        self.may_be_ahead = False
        """This is true if the loader may run ahead of the steps, so that its batches can be
        identified only by their tensors."""


class SampleTracker:
    """A tracker finds which samples of a dataset a step's batch holds.

    It matches the batch to one that a DataLoader has yielded: by its tensors, or else because only
    one has been yielded since the last match.
    """

    def __init__(self) -> None:
        self._users: set[int] = set()
        self._patches = ExitStack()
        self._iterators: weakref.WeakKeyDictionary[Any, _Iterator] = weakref.WeakKeyDictionary()
        self._delivered: list[_Delivery] = []
        self.has_seen_shared_memory = False
        """This is true once the first batch of any loader has been in shared memory."""
        self._seconds = 0.0

    def take_seconds(self) -> float:
        """Return the seconds spent on tracking batches since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def join(self, user: object) -> None:
        """Start following DataLoaders for `user`, until it calls `leave`.

        This must run before a loader's iterator is made, since that gives workers their indices.
        """
        if not self._users:
            self._listen()
        self._users.add(id(user))

    def leave(self, user: object) -> None:
        self._users.discard(id(user))
        if not self._users:
            self._patches.close()
            self._delivered.clear()
            self._iterators.clear()
            self.has_seen_shared_memory = False

    def _listen(self) -> None:
        kind, asks = torch_private.LOADER_ASKS
        ask, deliver = getattr(kind, asks), kind.__next__

        def asking(iterator: Any) -> Any:
            index = ask(iterator)
            with _ANY_FAILURE:
                number = torch_private.batches_asked_for(iterator)
                self._of(iterator).asked[number] = index.copy() if type(index) is list else index
            return index

        def delivering(iterator: Any) -> Any:
            batch, started = deliver(iterator), perf_counter()
            with _ANY_FAILURE:
                if not is_replaying():
                    self._note(iterator, batch)
            self._seconds += perf_counter() - started
            return batch

        self._patches.enter_context(patched(kind, asks, asking))
        self._patches.enter_context(patched(kind, "__next__", delivering))
        for name, function in _MOVERS.items():
            if (move := getattr(sys.modules.get(name), function, None)) is not None:
                following = functools.partial(self._follow_move, move)
                self._patches.enter_context(patched(sys.modules[name], function, following))

    def _follow_move(self, move: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Call a framework's `move` on a batch, and record that the result has the same samples.

        Some batches move in place, so the samples are looked up first.
        """
        samples, started = None, perf_counter()
        with _ANY_FAILURE:
            samples = None if is_replaying() else self._holding(_ends(batch))
        self._seconds += perf_counter() - started
        moved, started = move(batch, *args, **kwargs), perf_counter()
        with _ANY_FAILURE:
            if samples is not None:
                self._keep(_Delivery.of(samples, moved))
        self._seconds += perf_counter() - started
        return moved

    def _of(self, iterator: Any) -> _Iterator:
        if (known := self._iterators.get(iterator)) is None:
            known = self._iterators[iterator] = _Iterator(iterator)
        return known

    def _note(self, iterator: Any, batch: Any) -> None:
        known = self._of(iterator)
        loader = known.loader
        position = torch_private.batches_returned(iterator, loader.is_iterable) - 1
        if known.latest is None:
            known.may_be_ahead |= position > 0
            self.has_seen_shared_memory |= any(map(is_shared, _ends(batch)))
        known.unclaimed += 1
        process.batches_loaded += 1
        index = known.asked.pop(position, None)
        if loader.is_iterable:
            index = None
        elif index is None or not loader.is_in_order:
            known.may_be_ahead = True
            return
        elif not (loader.is_batched or isinstance(index, list)):
            index = [index]
        samples = Samples(position, index, loader.dataset, known.keeps_order)
        known.latest = _Delivery.of(samples, batch)
        self._keep(known.latest)

    def _keep(self, delivery: _Delivery) -> None:
        kept = self._delivered
        while kept and (len(kept) >= _LOOKS_BACK or kept[0].is_gone):
            del kept[0]
        if kept and kept[-1].samples is delivery.samples:
            del kept[-1]
        kept.append(delivery)

    def _holding(self, ends: list[torch.Tensor | None]) -> Samples | None:
        for samples, (first, last), _ in self._delivered[::-1]:
            if (first and first()) is ends[0] and (last and last()) is ends[1]:
                return samples if first or last else None
        return None

    def claim(self, batch: Any) -> Samples | None:
        """Return the dataset samples that a step's batch was made from, or None if unknown.

        A second call with the same batch gives the same answer.
        """
        if not self._delivered:
            return None
        ends, fresh = (
            _ends(batch),
            [each for each in list(self._iterators.values()) if each.unclaimed],
        )
        for each in fresh:
            each.may_be_ahead |= each.unclaimed > 1
            each.unclaimed = 0
        if ends[0] is None and ends[1] is None:
            return None
        if (samples := self._holding(ends)) is not None:
            return samples
        if len(fresh) == 1 and fresh[0].latest and not fresh[0].may_be_ahead:
            samples, _, shapes = fresh[0].latest
            if shapes == _shapes(ends):
                self._keep(_Delivery.of(samples._replace(is_in_order=False), batch))
                return self._delivered[-1].samples
        return None


def _ends(batch: Any) -> list[torch.Tensor | None]:
    """Return a batch's first and last field, with None for one that is not a tensor."""
    if type(batch) in (list, tuple) and batch:
        first, last = batch[0], batch[-1]
        if isinstance(first, torch.Tensor) and isinstance(last, torch.Tensor):
            return [first, last]
    return [_end(batch, 0), _end(batch, -1)]


def _end(value: Any, place: int) -> torch.Tensor | None:
    for _ in range(_DEEPEST):
        if isinstance(value, torch.Tensor):
            return value
        items = list(value.values()) if isinstance(value, Mapping) else value
        if not (isinstance(items, list | tuple) and items):
            return None
        value = items[place]
    return None


def _shapes(ends: list[torch.Tensor | None]) -> list[torch.Size | None]:
    first, last = ends
    return [None if first is None else first.shape, None if last is None else last.shape]


tracker = SampleTracker()
