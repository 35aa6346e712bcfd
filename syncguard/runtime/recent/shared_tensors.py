"""Finds tensors in shared memory, which is how a loader's workers hand over their batches."""

from __future__ import annotations

import gc
import types
import weakref
from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from syncguard.base import torch_private
from syncguard.base.torch_private import sparse_values
from syncguard.state import memory

_SEARCHES, _MOST_OBJECTS = 16, 512
# A step may be given its state as an argument. That is no part of the loader's batch.
_NOT_DATA = (
    *(type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType),
    *(torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer),
    *(torch.utils.data.Dataset, torch.utils.data.DataLoader),
)


def is_shared(value: object) -> bool:
    """Return whether a tensor, or the one that an array was made from, lies in shared memory."""
    owner: Any = value
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not (isinstance(owner, torch.Tensor) and owner.is_cpu):
        return False
    if "sparse" in str(owner.layout):
        owner = sparse_values(owner)
    return any(map(is_in_shared_storage, torch_private.parts_of(owner)))


def is_in_shared_storage(tensor: torch.Tensor) -> bool:
    storage = memory.storage_of(tensor)
    return storage is not None and storage.is_shared()


class Finder:
    """A finder tells which objects contain tensors in shared memory.

    It searches only the first few objects of each class, and takes the rest to be alike.
    """

    def __init__(self) -> None:
        self._searches: Counter[type] = Counter()
        self._holders: set[type] = set()
        self._seen: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def holds_one(self, value: object) -> bool:
        """Return whether an object is new to the finder, and of a class that holds shared memory.

        An object that is passed again does not count, since the job keeps it alive anyway.
        """
        kind = type(value)
        if kind not in self._holders and self._searches[kind] < _SEARCHES:
            self._searches[kind] += 1
            if _reaches_one(value):
                self._holders.add(kind)
        if kind not in self._holders or id(value) in self._seen:
            return False
        with suppress(TypeError):
            self._seen[id(value)] = value
        return True


def _reaches_one(root: object) -> bool:
    found = [root]
    for value in found:
        if issubclass(type(value), _NOT_DATA):
            continue
        if issubclass(type(value), torch.Tensor | np.ndarray):
            if is_shared(value):
                return True
        elif len(found) < _MOST_OBJECTS:
            found += gc.get_referents(value)[:_MOST_OBJECTS]
    return False
