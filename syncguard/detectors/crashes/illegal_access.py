"""Suggests why a kernel's access was illegal, from the tensors that it was given.

What a custom kernel does with its tensors is not known, so each fix is worded as a condition.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from syncguard.retry import saved_batch
from syncguard.retry.operands import Operand
from syncguard.retry.saved_batch import Holder

_FAR = 16
"""An index counts as far out of range if it is over this many times the length of the call's
longest tensor.
"""
_INDEX_TYPES = {torch.int32: "int32", torch.int64: "int64"}


class Suspicion(NamedTuple):
    """A `Suspicion` holds a suggested fix for an illegal access, and any batch field it blames."""

    fix: str = ""
    field: Holder | None = None


def suspicion(operands: Sequence[Operand], batch: Any) -> Suspicion:
    """Return the likely cause of an illegal access, or an empty one if nothing stands out."""
    if (field := _far_index(operands, batch)) is not None:
        value = int(field.tensor[tuple(field.found[0])])
        fix = (
            f"The batch holds {value:,}, which is far outside each of the call's tensors.\n"
            "If the kernel uses it as an index, correct the sample or mask that access."
        )
        return Suspicion(fix, field)
    if (huge := next((each for each in operands if each.is_huge), None)) is not None:
        return Suspicion(
            f"Offsets into {huge.name} pass 2^31, up to {huge.last_offset:,}. "
            "If the kernel works them out in 32 bits, they wrap.\n"
            "Use 64 bits, as with tl.program_id(0).to(tl.int64), or give it the tensor in parts."
        )
    return Suspicion()


def _far_index(operands: Sequence[Operand], batch: Any) -> Holder | None:
    """Return the batch's field that seems to hold a few indices far out of range, or None.

    It must have an operand's dtype and shape. Most of its values must be possible indices, which
    rules out hashes and timestamps.
    """
    if not any(each.dtype not in _INDEX_TYPES.values() for each in operands):
        return None  # the table is not among them
    length = 1 + max(each.last_offset for each in operands)
    given = [(each.dtype, each.shape) for each in operands]
    for path, values in saved_batch.fields(batch):
        if (_INDEX_TYPES.get(values.dtype), list(values.shape)) in given:
            sizes = values.double().abs()
            is_far, is_near = sizes > _FAR * length, sizes < length
            if (is_far | is_near).all() and 0 < is_far.sum() < is_near.sum():
                return Holder(path, values, is_far.nonzero())
    return None
