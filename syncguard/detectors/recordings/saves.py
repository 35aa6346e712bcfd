"""Lets detectors see what `torch.save` writes, on any thread and however it was imported."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

import torch

from syncguard.base import torch_private
from syncguard.detectors.recordings.shared_patches import SharedPatches

_DEEPEST, _MOST_PARTS = 6, 100_000


class SaveListener(Protocol):
    """A listener is told of every `torch.save` while it is among `listeners`."""

    def saving(self, saved: object) -> AbstractContextManager[None]:
        """Return a context that lasts while an object is written. It must not raise."""


def _listened_to(write: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(write)
    def writing(obj: object, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for listener in listeners.users:
                stack.enter_context(listener.saving(obj))
            return write(obj, *args, **kwargs)

    return writing


listeners: SharedPatches[SaveListener] = SharedPatches(
    dict.fromkeys(torch_private.SAVE_WRITERS, _listened_to)
)


def parts_of(saved: object) -> list[tuple[str, object]]:
    """Return an object and the values nested in its dicts, lists and modules, with dotted names."""
    return list(itertools.islice(_walk("", saved, _DEEPEST), _MOST_PARTS))


def _walk(name: str, value: object, depth: int) -> Iterator[tuple[str, object]]:
    yield name, value
    children: list[tuple[object, object]] = []
    if isinstance(value, torch.nn.Module):
        children += [*value.named_parameters(), *value.named_buffers()]
    elif isinstance(value, dict):
        children += dict.items(value)
    elif isinstance(value, list | tuple):
        children += enumerate(value[:_MOST_PARTS])
    for key, child in children if depth else ():
        yield from _walk(f"{name}.{key}" if name else str(key), child, depth - 1)
