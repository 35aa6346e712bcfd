"""Why a line waits for the GPU, and what to try in its place."""

from __future__ import annotations

import ast
import os
from typing import NamedTuple

from syncguard.base import torch_private
from syncguard.findings import Frame
from syncguard.replay.plan import Wait, Work


class Cause(NamedTuple):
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
    "Keep the shape fixed: multiply by the mask, or use torch.where or masked_fill.",
)
_UPLOAD = Cause(
    "a blocking or unpinned copy to the GPU",
    "Make the tensor once, or on the GPU (torch.full), or upload it from pinned memory with "
    "non_blocking=True.",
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


def cause_of(wait: Wait, source: str) -> Cause:
    """A wait inside one of torch's own layers is listed at its caller, who cannot rewrite it."""
    cause = _cause(wait, source)
    is_in_a_layer = bool(wait.stack) and "/torch/nn/" in _posix(wait.stack[0])
    return cause._replace(fix=_LESS_OFTEN) if is_in_a_layer else cause


def _cause(wait: Wait, source: str) -> Cause:
    operation = wait.operation
    if any(_posix(frame).endswith(torch_private.PRINTING_FILE) for frame in wait.stack):
        return _PRINT
    if operation in ("_local_scalar_dense", "equal"):
        return _BRANCH if _branches(source) else _NUMBER
    if wait.copy is Work.BLOCKING_UPLOAD:
        return _UPLOAD
    if operation.startswith((*_SIZED_BY_DATA, *_ALSO_SIZED_BY_DATA)):
        return _SIZE
    if operation in _COPIES:
        return _DOWNLOAD if wait.copy else _EXPLICIT
    return Cause(f"{operation} needs a value on the CPU", _LESS_OFTEN)


def _posix(frame: Frame) -> str:
    return frame.file.replace(os.sep, "/")


def _branches(source: str) -> bool:
    if source.startswith(("if ", "elif ", "while ", "assert ")):
        return True
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # part of a longer statement
        return False
    return any(isinstance(node, ast.IfExp | ast.BoolOp) for node in nodes)
