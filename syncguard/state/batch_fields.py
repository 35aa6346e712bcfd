"""Walks a batch by its containers and attributes, and gives each field a path.

This is quick enough for real steps. A replay must find every object inside a batch, however it is
stored, so it uses an `ObjectGraph`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from syncguard.state.containers import item_name
from syncguard.state.stop_types import namespace_of, slot_values

DEEPEST = 16
PLAIN = (str, bytes, int, float)
_LONGEST_OPENED = 8
_VALUES = (torch.Tensor, np.ndarray, PurePath, *PLAIN)
_NOT_OPENED = (*_VALUES, torch.nn.Module, torch.optim.Optimizer, type)


class Field(NamedTuple):
    """A field is a tensor, an array or any other value of a batch that has no entries."""

    path: str
    value: Any
    is_attribute: bool = False
    """This is true for an object's attribute, and false for an item of a list or a dict."""


def entries_of(value: Any) -> Mapping[Any, Any] | None:
    """Return a container's items or an object's attributes, or None for a value with no entries."""
    if isinstance(value, _NOT_OPENED):
        return None
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return {key if type(key) in (int, str) else str(key): each for key, each in value.items()}
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return namespace_of(value) | slot_values(value) or None


def flatten(batch: Any) -> Iterator[Field]:
    """Yield a batch's fields in order, under paths such as `batch['ids']`.

    A long list of numbers or strings is one field. A container that comes again is passed over.
    """
    return _flatten(Field("batch", batch), DEEPEST, {})


def _flatten(field: Field, depth: int, seen: dict[int, object]) -> Iterator[Field]:
    value = field.value
    if _is_a_column(value) or (entries := entries_of(value)) is None:
        yield field
    elif depth and id(value) not in seen:
        seen[id(value)] = value  # while it is alive, no other object has its id
        has_attributes = not isinstance(value, list | tuple | Mapping)
        for key, entry in entries.items():
            inner = Field(item_name(field.path, key), entry, has_attributes)
            yield from _flatten(inner, depth - 1, seen)


def _is_a_column(value: Any) -> bool:
    is_long = isinstance(value, list | tuple) and len(value) > _LONGEST_OPENED
    return is_long and all(isinstance(item, PLAIN) for item in value)
