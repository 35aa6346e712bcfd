"""Saves tensors' values and bookkeeping, and puts both back in place.

Values are saved by storage, which keeps strides and aliasing. Every GPU value is written back:
version counters and operator schemas both miss writes, batch norm's among them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch

from syncguard.base import torch_private
from syncguard.state import memory
from syncguard.state.containers import Entries
from syncguard.state.memory import Span

_UNPACKED = (torch.strided, torch.jagged)
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class SavedTensor:
    """A `SavedTensor` saves a tensor's metadata, such as its gradient and autograd history."""

    __slots__ = (
        *("_grad", "_holds_grad", "_in_graph", "_no_hooks", "_packed", "_requires_grad"),
        *("alias", "dense", "node", "path", "tensor", "version"),
    )

    def __init__(self, path: str, tensor: torch.Tensor) -> None:
        self.path, self.tensor = path, tensor
        self.dense = memory.is_dense(tensor)
        self.alias = tensor.data if self.dense and memory.storage_of(tensor) is not None else None
        self.version = torch_private.version(tensor)
        self.node = memory.node_of(tensor)
        self._requires_grad = tensor.requires_grad
        self._holds_grad = memory.is_leaf(tensor) or tensor.retains_grad
        self._grad = tensor.grad if self._holds_grad else None
        self._no_hooks = [n for n in torch_private.TENSOR_HOOKS if getattr(tensor, n) is None]
        is_packed = not self.dense and (tensor.layout not in _UNPACKED or tensor.is_quantized)
        self._packed = tensor.detach().clone() if is_packed else None
        """This is a copy of a sparse or a quantized tensor, which is more than its storage."""
        self._in_graph = None
        owns_history = self.node is not None and torch_private.view_base(tensor) is None
        if owns_history and self.alias is not None:
            with torch.enable_grad():
                self._in_graph = tensor.clone()
            self._in_graph.data = self.alias  # only its place in the graph is wanted

    def changes(self) -> Entries:
        """Yield the tensor's gradient with its path, if a replay has replaced that."""
        if self._holds_grad and memory.is_leaf(self.tensor) and self.tensor.grad is not self._grad:
            yield f"{self.path}.grad", self.tensor.grad

    def was_written(self) -> bool:
        return torch_private.version(self.tensor) != self.version

    def restore_binding(self) -> None:
        """Point the tensor at the memory, shape and dtype that it had."""
        tensor, alias = self.tensor, self.alias
        if alias is not None and not (tensor.dtype == alias.dtype and _is_set_to(tensor, alias)):
            tensor.data = alias
        elif self._packed is not None:
            _refill(tensor, self._packed)

    def restore_bookkeeping(self) -> None:
        """Put back the tensor's history, its gradient, `requires_grad` and its lack of hooks."""
        tensor = self.tensor
        may_have_history = tensor.requires_grad or self.node is not None
        if may_have_history and self.was_written() and memory.node_of(tensor) is not self.node:
            self._restore_history()
        if tensor.requires_grad != self._requires_grad and memory.is_leaf(tensor):
            tensor.requires_grad_(self._requires_grad)
        if self._holds_grad and tensor.grad is not self._grad:
            tensor.grad = self._grad
        for name in self._no_hooks:
            if hooks := getattr(tensor, name):
                hooks.clear()

    def restore_version(self) -> None:
        if self.version is not None and self.was_written():
            torch_private.set_version(self.tensor, self.version)

    def _restore_history(self) -> None:
        """Restore a tensor's autograd history after an in-place change such as `total += loss`.

        A view is left alone, since it follows its base.
        """
        if torch_private.view_base(self.tensor) is None:
            self.tensor.detach_()
            if self._in_graph is not None:
                self._in_graph.data = self.tensor.data
                with torch.enable_grad():
                    self.tensor.copy_(self._in_graph)
                self.node = self.tensor.grad_fn


class SavedValues:
    """`SavedValues` holds copies of some storages' bytes, on their own device or on the host."""

    def __init__(self, spans: dict[int, Span], on_host: Collection[int]) -> None:
        self._keys = list(spans)
        self._spans = list(spans.values())
        self._sizes = [span.storage.nbytes() for span in self._spans]
        self._views = [span.bytes() for span in self._spans]
        self._copies = [
            view.to("cpu", copy=True) if key in on_host else view.clone()
            for key, view in zip(self._keys, self._views, strict=True)
        ]

    def move_to_gpu(self, keys: Collection[int]) -> None:
        for index, key in enumerate(self._keys):
            if key in keys:
                self._copies[index] = self._copies[index].to(self._views[index].device)

    def changed_on_host(self) -> set[int]:
        """Return the ids of the host storages that differ from their copies."""
        return {
            torch_private.storage_id(span.storage)
            for span, size, view, copy in self._each()
            if view.is_cpu and (span.storage.nbytes() != size or not memory.same_bytes(view, copy))
        }

    def restore(self, leave: set[int]) -> set[int]:
        """Write back all but the storages in `leave`. Unchanged host memory is not touched.

        Returns:
            The ids of the host storages that had changed.
        """
        targets, sources, changed = [], [], set()
        for span, size, view, copy in self._each():
            if leave and torch_private.storage_id(span.storage) in leave:
                continue
            if memory.storage_of(view) is None:
                _move_to_copy(span, copy)
                continue
            if span.storage.nbytes() != size:
                span.storage.resize_(size)
            if view.is_cuda and copy.is_cuda:
                targets.append(view)
                sources.append(copy)
            elif not view.is_cpu or not memory.same_bytes(view, copy):
                view.copy_(copy)
                changed.add(torch_private.storage_id(span.storage))
        torch_private.copy_all(targets, sources)
        return changed

    def _each(self) -> Iterator[tuple[Span, int, torch.Tensor, torch.Tensor]]:
        return zip(self._spans, self._sizes, self._views, self._copies, strict=True)


def _refill(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    """Put back a sparse or a quantized tensor.

    A write through `values()` leaves no trace in the version, so this is always done.
    """
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.layout in _COMPRESSED:
            tensor.resize_as_sparse_(saved)
        tensor.copy_(saved)


def _move_to_copy(span: Span, copy: torch.Tensor) -> None:
    """Point tensors that have become unreadable at a copy of their saved values.

    They were the last outputs of a CUDA graph, which a replay has run again.
    """
    home = copy.to(span.storage.device, copy=True)
    for tensor in span.tensors:
        tensor.data = memory.view_like(tensor, span, home)


def _is_set_to(tensor: torch.Tensor, alias: torch.Tensor) -> bool:
    try:
        return tensor.device == alias.device and tensor.is_set_to(alias)
    except RuntimeError:  # see _move_to_copy
        return True
