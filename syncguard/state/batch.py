"""Makes a private copy of a batch, so that replays never touch the loader's memory."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch

from syncguard.base import torch_private
from syncguard.base.errors import CannotReplay
from syncguard.state import memory, rng
from syncguard.state.arrays import same_elements
from syncguard.state.object_graph import ObjectGraph
from syncguard.state.stop_types import namespace_of

Field = torch.Tensor | np.ndarray

_SAMPLES = 4096

# A plain step may be given these as arguments. They are its state, not its data.
_STATE = (
    torch.nn.Module,
    torch.nn.Parameter,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
    *rng.KINDS,
    np.random.Generator,
)


def graph_of_batch(batch: Any) -> ObjectGraph:
    """Return the object graph of a batch's data, with every tensor and array inside it."""
    return ObjectGraph(data_only=True, stop_at_types=_STATE).visit([("batch", batch)])


def fields_in(graph: ObjectGraph) -> list[tuple[str, Field]]:
    """Return the tensors and arrays of a batch's graph, each with its path."""
    return [*graph.tensors, *graph.arrays]


def has_finalizer(value: object) -> bool:
    """Return whether an object has a `__del__`, by which a copy could close shared resources.

    Tensors and arrays do not count.
    """
    return hasattr(type(value), "__del__") and not isinstance(value, torch.Tensor | np.ndarray)


class BatchCopy:
    """A `BatchCopy` is the batch that replays get, with the same strides, alignment and pinning."""

    def __init__(self, batch: Any) -> None:
        graph = graph_of_batch(batch)
        if graph.gates.met:
            reason = graph.refusal(graph.gates.met).reason
            raise CannotReplay(reason, "Give the step its values instead.")
        tensors = [tensor for _, tensor in graph.tensors]
        if torch.cuda.is_initialized() and any(map(_may_be_in_flight, tensors)):
            torch.cuda.synchronize(next((t.device for t in tensors if t.is_cuda), None))
        spans = memory.spans_of(tensors)
        shared = (*graph.outside, *filter(has_finalizer, graph.seen()))
        copies: dict[int, Any] = {id(each): each for each in shared}
        with memory.plain_torch():
            for span in spans.values():
                copies.update(_copy_span(span))
            copies.update({id(t): t.clone() for t in tensors if id(t) not in copies})
        copies.update({id(values): values.copy(order="K") for _, values in graph.arrays})
        self.fields: list[tuple[str, Field, Field]] = [
            (path, field, copies[id(field)]) for path, field in fields_in(graph)
        ]
        """This lists each tensor or array of the batch as its path, the original and the copy."""
        self.loader_storages = set(spans)
        self.own_storages = set(memory.spans_of(copies[id(tensor)] for tensor in tensors))
        self.has_signals = bool(graph.signals)
        try:
            self.batch = copy.deepcopy(batch, copies)
        except Exception as error:
            reason = f"the batch cannot be copied ({type(error).__name__})"
            raise CannotReplay(reason, f"copy.deepcopy must work on it: {error}") from error
        for original in copies.get(id(copies), ()):  # `deepcopy` lists there all that it has copied
            if namespace_of(original) is original:  # a dict that serves as its own attributes
                copies[id(original)].__dict__ = copies[id(original)]

    def only_reads(self, address: int, written_storages: set[int]) -> bool:
        """Return whether a host address lies in a part of the copy that no replay wrote to."""
        holding = [ours for _, _, ours in self.fields if address in addresses_of(ours)]
        tensors = [each for each in holding if isinstance(each, torch.Tensor)]
        return bool(tensors) and written_storages.isdisjoint(memory.spans_of(tensors))

    def changed_fields(self) -> list[str]:
        """Return the paths of the loader's fields that have changed since the copy was made."""
        return [path for path, theirs, ours in self.fields if not same_bits(theirs, ours)]


def addresses_of(field: Field) -> range:
    """Return the addresses from a tensor's or an array's first byte to its last."""
    if isinstance(field, np.ndarray):
        return range(field.ctypes.data, field.ctypes.data + field.nbytes)
    if not memory.is_dense(field) or (storage := memory.storage_of(field)) is None:
        return range(0)
    start, stop = memory.extent(field)
    return range(storage.data_ptr() + start, storage.data_ptr() + stop)


def same_bits(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray):
        return bool(one.dtype == object or same_elements(one, other))
    if not memory.is_dense(one):
        return True
    if one.shape != other.shape:
        return False
    if one.is_cpu and one.stride() == other.stride() and memory.fills_extent(one):
        return memory.same_bytes(one, other)
    return torch.equal(bits_of(one), bits_of(other))


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of a tensor as integers, in which a NaN equals itself."""
    tensor = tensor.detach().resolve_conj()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers[tensor.element_size()])


def sample_of(field: Field) -> Any:
    """Return a copy of evenly spread values of a tensor or an array.

    A loader that refills a buffer changes much of it, so a sample shows the refill.
    """
    if isinstance(field, np.ndarray):
        return field.flat[:: field.size // _SAMPLES | 1]
    tensor = field.detach()
    steps = (max(1, round(size / _SAMPLES ** (1 / tensor.dim()))) for size in tensor.shape)
    return tensor[tuple(slice(None, None, step) for step in steps)].clone()


def _may_be_in_flight(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda or (tensor.is_cpu and memory.is_dense(tensor) and tensor.is_pinned())


def _copy_span(span: memory.Span) -> dict[int, torch.Tensor]:
    home = span.copy()
    return {id(t): _like(t, memory.view_like(t, span, home)) for t in span.tensors}


def _like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    if type(original) is not torch.Tensor:
        values = values.as_subclass(type(original))
    if original.requires_grad:
        values.requires_grad_()
        if not memory.is_leaf(original):
            # It may be edited in place, but its graph must not be entered.
            with torch.enable_grad():
                values = values.clone()
    elif torch_private.version(original) is None:
        with torch.inference_mode():  # compiled code is specialised on this
            alias = torch.empty(0, dtype=values.dtype, device=values.device)
            layout = (values.storage_offset(), values.shape, values.stride())
            alias.set_(values.untyped_storage(), *layout)
            values = alias.as_subclass(type(original))
    vars(values).update(vars(original))
    return values
