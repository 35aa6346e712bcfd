"""Tells the recorder of reads of pinned memory that call no operator.

They are `tolist()`, pickling, `torch.save`, and whatever is done with a NumPy view.
"""

from __future__ import annotations

import copy
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch

from syncguard.base import stacks, torch_private
from syncguard.base.process import is_replaying
from syncguard.cuda.driver_calls import Kind
from syncguard.cuda.native import native
from syncguard.detectors.recordings import saves, view_uses
from syncguard.detectors.recordings.shared_patches import SharedPatches
from syncguard.state import memory

_After = Callable[[torch.Tensor, Any, FrameType], None]
"""An `_After` hook runs after a method of Tensor. It gets the tensor, what the method returned, and
the frame that called the method.
"""


def note(tensor: object, kind: Kind, is_sure: bool = True) -> bool:
    """Record a use of all of a tensor by the CPU, and return False if the tensor is not pinned."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    assert isinstance(tensor, torch.Tensor)
    if not (tensor.is_cpu and tensor.numel() and memory.fills_extent(tensor)):
        return False
    return native.note_host_access(kind, tensor.data_ptr(), tensor.nbytes, is_sure)


class HostReads:
    """This object records the reads of pinned memory that call no operator, until it is closed."""

    def __init__(self) -> None:
        _methods.add(self)
        saves.listeners.add(self)

    def close(self) -> None:
        _methods.remove(self)
        saves.listeners.remove(self)

    @contextmanager
    def saving(self, saved: object) -> Iterator[None]:
        """Record a `torch.save`'s reads of pinned tensors once the save is over.

        They are recorded at its end, since a save that has a CUDA tensor waits for the GPU.
        """
        yield
        with suppress(Exception):  # whatever a checkpoint holds, its save must go on
            for _, part in saves.parts_of(saved):
                note(part, Kind.HOST_READ)


class _Method:
    """This wraps a method of Tensor, to run a hook after each call outside a replay.

    It compares equal to the original method, which tensor subclasses look up.
    """

    def __init__(self, after: _After, original: Any) -> None:
        functools.update_wrapper(self, original)
        self._after, self._original = after, original

    def __get__(self, tensor: object, owner: object = None) -> Any:
        return self if tensor is None else types.MethodType(self, tensor)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (torch.Tensor, self._original.__name__)

    @torch_private.never_compiled
    def __call__(self, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        result = self._original(tensor, *args, **kwargs)
        if not is_replaying():
            with suppress(Exception):  # as under `torch.func.grad`, where it has no memory
                self._after(tensor, result, sys._getframe(torch_private.CALLER_DEPTH))
        return result


def _listed(tensor: torch.Tensor, result: object, caller: FrameType) -> None:
    note(tensor, Kind.HOST_READ)


def _pickled(tensor: torch.Tensor, result: object, caller: FrameType) -> None:
    """Record a read by pickling. `copy.copy` reads nothing, and `torch.save` reads later."""
    if caller.f_globals is not vars(copy) and caller.f_globals is not vars(torch.serialization):
        note(tensor, Kind.HOST_READ)


def _viewed(tensor: torch.Tensor, view: Any, caller: FrameType) -> None:
    """Record that a NumPy view is made, and arrange to record when it is dropped."""
    if note(tensor, Kind.HOST_VIEW, view_uses.is_sure_to_use(caller)):
        dropped = weakref.finalize(view, _dropped, tensor.data_ptr(), tensor.nbytes, caller.f_code)
        dropped.atexit = False


@torch_private.never_compiled
def _dropped(address: int, size: int, maker: types.CodeType) -> None:
    """Record that a NumPy view is freed, and whether that is by reassigning a variable.

    Only an assignment in `maker`, the function that made the view, counts.
    """
    frames = stacks.all_frames(sys._getframe())
    dropper = next((frame for frame in frames if frame.f_code is maker), None)
    is_replaced = dropper is not None and view_uses.is_assigning(dropper)
    native.note_host_access(Kind.VIEW_DROPPED, address, size, is_replaced)


_methods: SharedPatches[HostReads] = SharedPatches(
    {
        (torch.Tensor, name): functools.partial(_Method, after)
        for name, after in {"tolist": _listed, "__reduce_ex__": _pickled, "numpy": _viewed}.items()
    }
)
