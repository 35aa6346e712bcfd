"""Remembers for each NaN and infinity in a tensor where it came from.

A tensor may hold harmless ones, such as padding or a mask, beside the one that spoils the loss.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

from syncguard.base import torch_private

_Label = TypeVar("_Label")
_STAND_IN = 0.5
"""This number replaces a NaN or an infinity when an operator is run again without it. Few operators
are undefined at this number."""


class Labels(Generic[_Label]):
    """`Labels` gives elements of tensors a label each, which views of those tensors share."""

    def __init__(self) -> None:
        self._labels: list[_Label | None] = [None]
        self._indices: Any = WeakIdKeyDictionary()
        """This maps a storage to a tensor with each element's index in `_labels`."""

    def _indices_of(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        count, indices = storage.nbytes() // tensor.element_size(), self._indices.get(storage)
        if indices is None or len(indices) != count:
            with torch.inference_mode(False):
                indices = torch.zeros(count, dtype=torch.int32, device=tensor.device)
            self._indices[storage] = indices
        return indices.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def assign(self, tensor: torch.Tensor, where: torch.Tensor, label: _Label | None) -> None:
        """Label a tensor's elements that the mask `where` selects. None removes their labels."""
        if label not in self._labels:
            self._labels.append(label)
        self._indices_of(tensor).masked_fill_(where, self._labels.index(label))

    def found_in(self, tensor: torch.Tensor) -> list[tuple[_Label, torch.Tensor]]:
        """Return each label on a tensor's NaNs and infinities, with a mask of those elements."""
        if tensor.untyped_storage() not in self._indices:
            return []
        indices = self._indices_of(tensor).where(~tensor.isfinite(), 0)
        labels = ((self._labels[each], each) for each in indices.unique().tolist())
        return [(label, indices == each) for label, each in labels if label is not None]


def outputs_without(
    call: Callable[..., Any], arguments: Any, masks: Sequence[tuple[torch.Tensor, torch.Tensor]]
) -> list[torch.Tensor]:
    """Run an operator on copies of its tensors, in which the masked elements are finite.

    Args:
        call: The operator.
        arguments: Its positional and its keyword arguments.
        masks: Each pair is one of its tensors and a mask of elements to replace there.
    """

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        copy = tensor.clone()
        for owner, mask in masks:
            copy = copy.masked_fill(mask, _STAND_IN) if owner is tensor else copy
        return copy

    args, kwargs = torch_private.with_tensors(arguments, copied)
    result = call(*args, **kwargs)
    return torch_private.tensors_in((args, kwargs) if result is None else result)
