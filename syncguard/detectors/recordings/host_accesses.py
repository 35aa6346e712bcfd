"""Tells the recorder when common CPU operators read or write pinned memory.

These are kernel overrides, not a dispatch mode: they see every thread, and change no operator's
path. Each listed operator uses all of its tensors, so a part that is still in flight counts.
"""

from __future__ import annotations

from typing import Any

from syncguard.cuda.bounds import Arguments
from syncguard.cuda.driver_calls import Kind
from syncguard.cuda.kernel_overrides import Kernel, Overrides
from syncguard.detectors.recordings import host_reads

_ARITHMETIC = tuple(
    f"{name}{mark}.Tensor" for name in ("add", "sub", "mul", "div") for mark in ("", "_")
)
_COMPARISONS = tuple(
    f"{name}.{form}"
    for name in ("eq", "ne", "gt", "ge", "lt", "le")
    for form in ("Scalar", "Tensor")
)
_OVERWRITING = ("copy_", "fill_.Scalar", "zero_", "normal_", "uniform_")
_READING = """
    _local_scalar_dense cat equal nonzero sum.dim_IntList mean.dim max max.dim min min.dim amax amin
    argmax argmin any all topk sort.stable cumsum var.correction std.correction linalg_vector_norm
    _softmax _log_softmax sigmoid tanh exp log sqrt round neg clamp pow.Tensor_Scalar mm addmm bmm
    mse_loss binary_cross_entropy bincount
"""
OPERATORS = (*_ARITHMETIC, *_COMPARISONS, *_OVERWRITING, *_READING.split())


class HostAccesses:
    """This object records the CPU operators that use pinned memory, until it is closed."""

    def __init__(self) -> None:
        self.calls = 0
        """This counts the intercepted calls of CPU operators, whose overhead is charged to the
        recordings' time budget.
        """
        self._overrides = Overrides(self._handle, OPERATORS, "CPU", in_real_steps=True)

    def close(self) -> None:
        self._overrides.close()

    def _handle(self, operator: str, args: Arguments, kernel: Kernel) -> Any:
        self.calls += 1
        writes = operator.partition(".")[0].endswith("_")
        for place, tensor in enumerate(args[0] if operator == "cat" else args):
            host_reads.note(tensor, Kind.HOST_WRITE if writes and not place else Kind.HOST_READ)
        return kernel(*args)
