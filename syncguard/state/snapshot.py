"""Saves all the state that a step can access, so that a replay can be undone.

A snapshot grows while replays run, as they reveal more of the state that the step uses. Each
addition is a layer. A later layer may hold values that a replay had already changed through an
alias in an earlier one, so the earliest is restored last.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.base.errors import CannotReplay
from syncguard.state import host_memory, memory, rng, settings, shared_memory
from syncguard.state.arrays import SavedArray, distinct_arrays
from syncguard.state.batch import BatchCopy
from syncguard.state.containers import MISSING, StateHolder
from syncguard.state.memory import Span
from syncguard.state.object_graph import ObjectGraph
from syncguard.state.placement import Placer
from syncguard.state.tensors import SavedTensor, SavedValues

NamedValues = list[tuple[str, Any]]
_SHARED_GPU_MEMORY = (
    "the step reaches GPU memory that is shared with another process",
    "A rollback could undo that process's writes. Exchange such tensors on the CPU.",
)


def graph_from(
    roots: Mapping[str, object],
    watch: Sequence[object] = (),
    exclude: Sequence[object] = (),
    parks_tensors: bool = True,
) -> ObjectGraph:
    """Return the graph of all the objects that a step can reach.

    Args:
        roots: The objects to start from, by name.
        watch: The objects to save in full, since no gate shows when the step uses them.
        exclude: The objects and the paths to leave alone.
        parks_tensors: Whether a large tensor may be parked behind a gate.
    """
    graph = ObjectGraph(exclude=exclude, parks_tensors=parks_tensors)
    graph.visit([*roots.items(), *torch_private.global_state().items()])
    if watch:
        reached = ObjectGraph(exclude=exclude, data_only=True).visit([("watch", watch)])
        graph.visit([("watch", watch)]).finish(reached.has_seen)
    return graph


class Snapshot:
    """A `Snapshot` saves a graph's objects, lists a replay's changes to them, and undoes those."""

    def __init__(self, graph: ObjectGraph, batch: BatchCopy, placer: Placer) -> None:
        self.graph, self._batch, self._placer = graph, batch, placer
        self.written_on_host: set[int] = set()
        """This has the ids of the host storages that replays have written to."""
        self.device: torch.device | None = None
        self.earlier_nodes: set[Any] = set()
        """These autograd nodes were made before the step. A replay must not free their tensors."""
        self.displaced: list[object] = []
        """This keeps alive the objects that a rollback removed from the state, until the replayer
        frees them."""
        self.shares_autocast_cache = is_inside_autocast() and not graph.compiled
        """This says whether replays must go without autocast's cache, since it may hold casts that
        the loop has made. Compiled code would compile again if the cache were off, so for such code
        this is false, and the cache is cleared instead."""
        self._layers: list[_Layer] = []
        self._saved_tensors = self._saved_arrays = 0
        self.has_private_copies = False
        self._private_copies = contextlib.ExitStack()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.extend()
            self._process = [*rng.global_holders(), *settings.holders(self.device is not None)]
            on_failure.pop_all()

    def close(self) -> None:
        """Point tensors back at the shared memory they were moved from, after the last rollback."""
        self._private_copies.close()

    @property
    def is_behind(self) -> bool:
        """Return whether the graph has found values that are not saved yet."""
        graph = self.graph
        return (len(graph.tensors), len(graph.arrays)) != (self._saved_tensors, self._saved_arrays)

    def extend(self) -> None:
        """Save the tensors and arrays that the graph has found since the last layer."""
        graph = self.graph
        graph.raise_if_refused()
        tensors, arrays = graph.tensors[self._saved_tensors :], graph.arrays[self._saved_arrays :]
        self.device = _only_gpu([tensor for _, tensor in tensors], self.device)
        if self.device is not None:
            torch.cuda.synchronize(self.device)
        try:
            spans = self._unshared(memory.spans_of(tensor for _, tensor in tensors), tensors)
            layer = _Layer(graph, tensors, spans, arrays, self._batch, self._placer)
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
                raise _no_room([*tensors, *arrays]) from None
            raise
        self._layers.append(layer)
        self._saved_tensors, self._saved_arrays = len(graph.tensors), len(graph.arrays)
        copies = {id(ours) for _, _, ours in self._batch.fields}  # their graphs are private too
        nodes = (each.node for each in layer.tensors if id(each.tensor) not in copies)
        self.earlier_nodes.update(filter(None, nodes))

    def _unshared(self, spans: dict[int, Span], tensors: NamedValues) -> dict[int, Span]:
        """Move the tensors in shared memory to private copies, and return the spans after that.

        Another process may write to shared memory meanwhile, and must not see a replay's writes.
        On a GPU no copy would do, since a CUDA graph or DDP may go on using the old address.
        """
        mappings = self.graph.shared_mappings
        own = [span for key, span in spans.items() if key not in self._batch.loader_storages]
        if any(mappings.holds_gpu_storage(span.storage) for span in own):
            raise CannotReplay(*_SHARED_GPU_MEMORY)
        shared = [span for span in own if mappings.holds_storage(span.storage)]
        if not shared:
            return spans
        if not host_memory.has_room(2 * sum(span.size for span in shared)):
            raise _no_room(tensors)
        self.has_private_copies = True
        for span in shared:
            self._private_copies.enter_context(shared_memory.private_copy(span))
        return memory.spans_of(tensor for _, tensor in tensors)

    @property
    def device_bytes(self) -> int:
        return sum(layer.device_bytes for layer in self._layers)

    def settle(self) -> None:
        """Move to the GPU the `undecided` host copies of storages that a replay left in place.

        This is called before the replay's rollback.
        """
        if not any(layer.undecided for layer in self._layers):
            return
        torch.cuda.synchronize(self.device)  # a race may still be writing to free memory
        graph = ObjectGraph(exclude=[*self.graph.gates.parked, *self.graph.excluded.values()])
        graph.visit(self.graph.roots).finish(lambda _: True)
        spans = memory.spans_of(tensor for _, tensor in graph.tensors)
        reached = {span.storage.data_ptr() for span in spans.values()}
        for layer in self._layers:
            undecided, layer.undecided = layer.undecided, {}
            with memory.plain_torch(), contextlib.suppress(torch.OutOfMemoryError):
                layer.values.move_to_gpu({key for key, at in undecided.items() if at in reached})

    def observe(self, results: Mapping[str, object]) -> Iterator[tuple[str, Any]]:
        """Yield the step's results, and each tensor, array or plain value it may have changed."""
        changes = list(results.items())
        for layer in self._layers:
            for saved in layer.compared:
                changes.extend(saved.changes())
        for holder in self.graph.holders:
            changes.extend(holder.changes())
        new = ObjectGraph(known=self.graph, data_only=True).visit(changes)
        yield from (*new.plain, *new.tensors, *new.arrays)
        for layer in self._layers:
            yield from layer.changed()

    def _holders(self) -> list[StateHolder]:
        return [*reversed(self.graph.holders), *self._process]

    def mark(self) -> StateMark:
        """Return a `StateMark` of the current Python state, to find later changes in a replay."""
        return StateMark(self._holders())

    def restore_python(self) -> list[object]:
        """Put back only the Python state, since tensors cannot be restored once CUDA has failed.

        Returns:
            The objects that were taken out of the state.
        """
        displaced: list[object] = []
        for holder in self._holders():
            with contextlib.suppress(RuntimeError):
                displaced.append(holder.restore())
        return displaced

    def restore(self) -> None:
        """Roll a replay back, and keep the objects that it had stored alive in `displaced`."""
        if self.device is not None:
            torch.cuda.synchronize(self.device)
        for holder in self._holders():
            if (displaced := holder.restore()) is not None:
                self.displaced.append(displaced)
        for layer in reversed(self._layers):
            self.written_on_host |= layer.restore()
        if not self.shares_autocast_cache:
            torch.clear_autocast_cache()
        if self.device is not None:
            torch.cuda.synchronize(self.device)


class StateMark:
    """A `StateMark` records the contents of some `StateHolder`s, and lists their later changes."""

    def __init__(self, holders: list[StateHolder]) -> None:
        self._earlier = [(holder, holder.contents()) for holder in holders]

    def changes(self) -> Iterator[tuple[StateHolder, dict[Any, Any]]]:
        """Yield each holder that has changed, with its new and its replaced entries."""
        for holder, earlier in self._earlier:
            now = holder.contents()
            new = {
                key: value for key, value in now.items() if earlier.get(key, MISSING) is not value
            }
            if new or len(now) != len(earlier):
                yield holder, new


class _Layer:
    """A `_Layer` holds the values of the tensors and arrays that were saved at one time."""

    def __init__(
        self,
        graph: ObjectGraph,
        tensors: NamedValues,
        spans: dict[int, Span],
        arrays: NamedValues,
        batch: BatchCopy,
        placer: Placer,
    ) -> None:
        self._shared = {key: spans[key] for key in batch.loader_storages if key in spans}
        """These are the spans of the real batch's memory that the step's state also refers to.

        The loader may be writing there, so a span is restored only if a replay has written to it.
        """
        arrays = distinct_arrays(arrays)
        array_bytes = sum(values.nbytes for _, values in arrays)
        if (places := placer.place(graph, spans, batch.own_storages, array_bytes)) is None:
            raise _no_room([*tensors, *arrays])
        self.device_bytes = places.device_bytes
        # By address, because each graph wraps a CuPy array in a storage of its own.
        self.undecided = {key: spans[key].storage.data_ptr() for key in places.undecided}
        device = _only_gpu([tensor for _, tensor in tensors], None)
        with memory.plain_torch():
            self.tensors = [SavedTensor(path, tensor) for path, tensor in _with_bases(tensors)]
            before = torch.cuda.memory_allocated(device) if self.device_bytes else 0
            self.values = SavedValues(spans, places.on_host)
        if self.device_bytes:  # the allocator rounds up
            copied = torch.cuda.memory_allocated(device) - before
            originals = sum(spans[key].size for key in places.on_host)
            self.device_bytes = max(self.device_bytes, copied + originals)
        self.compared = self.tensors[: len(tensors)]
        self._arrays = [SavedArray(path, values) for path, values in arrays]

    def changed(self) -> Iterator[tuple[str, Any]]:
        """Yield the tensors and arrays that a replay may have changed, with their paths."""
        changed = self.values.changed_on_host() - self._shared.keys()
        for saved in self.compared:
            if saved.dense and _may_differ(saved, changed, self._shared):
                yield saved.path, saved.tensor
        for array in self._arrays:
            yield from array.changed()

    def restore(self) -> set[int]:
        """Put the values back, and return the ids of the host storages that had changed."""
        with memory.plain_torch():
            untouched = self._untouched_loader_storages()
            for saved in self.tensors:
                saved.restore_binding()
            written = self.values.restore(leave=untouched)
            for saved in self.tensors:
                saved.restore_bookkeeping()
            for saved in self.tensors:
                saved.restore_version()
        for array in self._arrays:
            array.restore()
        return written

    def _untouched_loader_storages(self) -> set[int]:
        if not self._shared:
            return set()
        written = {id(saved.tensor) for saved in self.tensors if saved.was_written()}
        return {
            key
            for key, span in self._shared.items()
            if written.isdisjoint(id(tensor) for tensor in span.tensors)
        }


def is_inside_autocast() -> bool:
    """Return whether this thread is in an autocast block, whose cache of casts lasts as long."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def _no_room(values: NamedValues) -> CannotReplay:
    def size(entry: tuple[str, Any]) -> int:
        value = entry[1]
        return int(value.numel() * value.element_size() if torch.is_tensor(value) else value.nbytes)

    largest = max(values, key=size)[0]
    return CannotReplay(
        "there is no room for a snapshot, on the GPU or on the host",
        f"Its largest part is {largest}. If the step only reads that, pass exclude=[{largest!r}].",
    )


def _may_differ(saved: SavedTensor, changed_on_host: set[int], shared: Collection[int]) -> bool:
    """Return whether a replay may have changed a tensor, without comparing any GPU values."""
    if (storage := memory.storage_of(saved.tensor)) is None:
        return False
    key = torch_private.storage_id(storage)
    if not saved.tensor.is_cpu:
        return key not in shared
    rebound = saved.alias is None or saved.alias.data_ptr() != saved.tensor.data_ptr()
    return rebound or key in changed_on_host


def _with_bases(tensors: NamedValues) -> NamedValues:
    """Return the tensors together with the base of each view among them.

    A base's autograd history changes if its view is written to with gradients on.
    """
    known = {id(tensor) for _, tensor in tensors}
    bases = {}
    for path, tensor in tensors:
        if (base := torch_private.view_base(tensor)) is not None and id(base) not in known:
            bases[id(base)] = (path, base)
    return [*tensors, *bases.values()]


def _only_gpu(tensors: list[torch.Tensor], known: torch.device | None) -> torch.device | None:
    """Return the one GPU that some tensors and `known` are on, or None if they are on none.

    If they are on several, `CannotReplay` is raised.
    """
    devices = {tensor.device for tensor in tensors if tensor.is_cuda} | ({known} - {None})
    if len(devices) > 1:
        raise CannotReplay("the step spans several GPUs in one process", "DDP's steps are checked.")
    return next(iter(devices), None)
