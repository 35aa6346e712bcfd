"""Says why an operator waits for the GPU, and what to try in its place."""

from __future__ import annotations

import os
from typing import NamedTuple

from syncguard.base import torch_private
from syncguard.findings import Frame
from syncguard.replay.plan import Wait, Work


class Cause(NamedTuple):
    """A cause says why the host waits, and how to avoid that."""

    why: str
    fix: str


_BRANCH = Cause(
    "a branch needs the value on the CPU",
    "Keep the choice on the GPU with torch.where, or count on the GPU and look now and then.",
)
_NUMBER = Cause(
    "copies a number to the CPU",
    "Keep the tensor, detached, and read it only when you log.",
)
_PRINT = Cause("printing needs the values on the CPU", "Print less often, or outside the step.")
_SIZE = Cause(
    "the result's size depends on the data",
    "Keep the shape fixed: multiply by the mask, or use masked_fill or torch.where(mask, a, b).",
)
_UPLOAD = Cause(
    "a blocking or unpinned copy to the GPU",
    "Make the tensor once, or on the GPU (torch.full), or upload it from pinned memory with "
    "non_blocking=True.",
)
_UNPINNED = Cause(
    "an upload from memory that is not pinned",
    "Give the DataLoader pin_memory=True, or pin the tensor, and upload with non_blocking=True.",
)
_DOWNLOAD = Cause(
    "copies a tensor to the CPU",
    "Keep it on the GPU, and copy once when the values are needed.",
)
_EXPLICIT = Cause(
    "an explicit synchronize",
    "If it orders two streams, a wait_stream does that without stopping Python.",
)
_LESS_OFTEN = "Call it less often, if you can."

_SIZED_BY_DATA = ("nonzero", "index", "_index_put", "masked_select", "unique", "_unique")
_ALSO_SIZED_BY_DATA = ("repeat_interleave", "bincount", "argwhere")
_COPIES = ("_to_copy", "copy_", "lift_fresh", "")


def cause_of(wait: Wait) -> Cause:
    """Return the cause of a host sync, with advice on avoiding it.

    A sync inside `torch.nn` gets no advice to rewrite it.
    """
    cause = _cause(wait)
    is_in_a_layer = bool(wait.stack) and "/torch/nn/" in _posix(wait.stack[0])
    return cause._replace(fix=_LESS_OFTEN) if is_in_a_layer else cause


def _cause(wait: Wait) -> Cause:
    operation = wait.operation
    if any(_posix(frame).endswith(torch_private.PRINTING_FILE) for frame in wait.stack):
        return _PRINT
    if operation in ("_local_scalar_dense", "equal"):
        return _BRANCH if wait.is_truth_value else _NUMBER
    if wait.copy is Work.BLOCKING_UPLOAD:
        return _UNPINNED if wait.is_unpinned else _UPLOAD
    if operation.startswith((*_SIZED_BY_DATA, *_ALSO_SIZED_BY_DATA)):
        return _SIZE
    if operation in _COPIES:
        return _DOWNLOAD if wait.copy else _EXPLICIT
    return Cause(f"{operation} needs a value on the CPU", _LESS_OFTEN)


def _posix(frame: Frame) -> str:
    return frame.file.replace(os.sep, "/")
