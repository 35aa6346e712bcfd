"""Fills chosen allocations with poison, so that an uninitialized read changes a step's results.

Poison must not fault the GPU. So only floats get it, and a NaN only passes through operators that
neither make an index of it nor assert on it. Where other kernels run, the poison is `MILD`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Hashable
from typing import Any

import torch

from syncguard.base import stacks, torch_private
from syncguard.base.process import own_work
from syncguard.cuda import dispatch
from syncguard.detectors.causes.operators import (
    Arguments,
    ExperimentMode,
    Keywords,
    OperatorOrigin,
    is_plain,
    tensors_of,
)
from syncguard.replay.fence import PARTLY_WRITTEN
from syncguard.state import memory

MILD = 0.5
"""This is the poison for use where a NaN is unsafe. It is a valid probability, and as an index it
is 0.
"""
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INDICES = (torch.int32, torch.int64)
_CARRIES_NAN = re.compile(
    r"_?(foreach|fused)_(?!moving)|(add|b|badd|addb)?m[mv]$|dot$|convolution|(cudnn_|native_).*norm"
    r"|_(log_|safe_)?softmax|_scaled_dot_product|(nll|mse)_loss|.*_like$|new_|(select|slice)_backward"
    r"|(sum|mean|var|std|var_mean|amax|amin|max|min|cumsum|logsumexp|linalg_vector_norm|cat|stack"
    r"|clone|flip|roll|repeat|constant_pad_nd|native_dropout|index|index_select|gather|embedding"
    r"|fill_|zero_|masked_fill_?|index_put_?|index_add_?|index_copy_?|scatter_?|scatter_add_?"
    r"|gelu|relu|_local_scalar_dense)$"
)


class Poison(ExperimentMode):
    """This mode fills the chosen allocations with poison, and all others with zeros.

    With none chosen, a replay under it is the control.

    Args:
        lines: The lines outside torch that call an allocating function.
        chosen: The keys of `seen` whose allocations get the poison.
        value: The poison.
        replaces_nans: Whether to keep NaNs from operators that could assert on them, which takes
            a sync for each. It must be the same for a poisoned replay and its control.
    """

    def __init__(
        self,
        lines: Collection[tuple[str, int]],
        chosen: Collection[Hashable] = (),
        value: float = 0,
        replaces_nans: bool = True,
    ) -> None:
        super().__init__()
        self._lines, self._chosen, self._value = lines, chosen, value
        self._replaces_nans = replaces_nans
        self.seen: dict[Hashable, tuple[str, OperatorOrigin]] = {}
        """This maps the stack of each allocation of floats on `lines` to its operator's name and
        origin.
        """
        self.has_foreign_operators = self.makes_indices = self.reinterprets = False
        self._on_host: list[tuple[torch.UntypedStorage, torch.dtype]] = []

    @own_work
    def allocated(self, name: str, tensor: torch.Tensor) -> None:
        super().allocated(name, tensor)
        if tensor.dtype in _FLOATS and self._is_on_a_line() and self._is_chosen(name):
            self._fill(_whole(tensor.untyped_storage(), tensor.dtype))
            self._hold([tensor], [])

    def _fill(self, values: torch.Tensor) -> None:
        values.fill_(self._value)

    @own_work
    def _is_on_a_line(self) -> bool:
        callers = (
            frame for frame in self.origin().stack if stacks.library_of(frame.file) != "torch"
        )
        caller = next(callers, None)
        return caller is not None and (caller.file, caller.line) in self._lines

    def _is_chosen(self, name: str) -> bool:
        """Record the running allocation in `seen`, and return whether it is to get poison."""
        origin = self.origin()
        self.seen.setdefault(origin.stack, (name, origin))
        return origin.stack in self._chosen

    def call(self, operator: Any, args: Arguments, kwargs: Keywords) -> Any:
        name, inputs = dispatch.name_of(operator), tensors_of(*args, *kwargs.values())
        if operator.namespace not in ("aten", "prim", "profiler"):
            self.has_foreign_operators = True
            devices = {tensor.device for tensor in inputs} if all(map(is_plain, inputs)) else set()
            if len(devices) == 1 and (kernel := torch_private.python_kernel(operator, *devices)):
                with self:  # its own allocations count too
                    return kernel(*args, **kwargs)
        elif name == "_assert_async":
            return None
        elif (
            self._replaces_nans
            and dispatch.does_work(operator)
            and not _carries_nan(operator, args, kwargs)
        ):
            args, kwargs = _without_nans(operator, args, kwargs)
        if name in PARTLY_WRITTEN and self._is_on_a_line():
            result = self._run_filling_output(operator, args, kwargs)
        else:
            result = operator(*args, **kwargs)
        outputs = tensors_of(result)
        if outputs and any(tensor.dtype in _FLOATS for tensor in inputs):
            self.makes_indices |= name in ("_to_copy", "copy_") and outputs[0].dtype in _INDICES
            self.reinterprets |= name == "view" and outputs[0].dtype != inputs[0].dtype
        self._hold(outputs, inputs)
        return result

    @own_work
    def _run_filling_output(self, operator: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Run an operator that allocates its output in C++, and fill the unwritten elements.

        They get the poison if this allocation is chosen, and zeros if not. Under deterministic
        algorithms, torch fills the output with NaN first. So its NaNs are the unwritten elements,
        provided that the inputs are finite.
        """
        floats = [tensor for tensor in tensors_of(*args) if tensor.is_floating_point()]
        if not all(is_plain(t) and t.dtype in _FLOATS and t.isfinite().all() for t in floats):
            return operator(*args, **kwargs)
        with torch_private.deterministic_without_fill():  # this puts both settings back
            torch.utils.deterministic.fill_uninitialized_memory = True  # type: ignore[attr-defined]
            output = operator(*args, **kwargs)
        value = self._value if self._is_chosen(dispatch.name_of(operator)) else 0
        unwritten = output.isnan()
        _whole(output.untyped_storage(), output.dtype).nan_to_num_(0, math.inf, -math.inf)
        return output.masked_fill_(unwritten, value)

    @own_work
    def _hold(self, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
        """Keep new host memory with a NaN in it from being freed before `wipe`."""
        if not math.isnan(self._value):
            return
        old = {torch_private.storage_id(t.untyped_storage()) for t in filter(is_plain, inputs)}
        for output in filter(is_plain, outputs):
            is_new = torch_private.storage_id(output.untyped_storage()) not in old
            if is_new and output.is_cpu and output.dtype in _FLOATS and output.isnan().any():
                self._on_host.append((output.untyped_storage(), output.dtype))

    def wipe(self) -> None:
        """Overwrite the NaNs that a replay has left on the host. A check zeroes only the GPU."""
        with memory.plain_torch():
            while self._on_host:
                _whole(*self._on_host.pop()).nan_to_num_(0, math.inf, -math.inf)


class FleetingPoison(Poison):
    """This mode poisons allocations, and can zero the poison left in them when the step ends.

    Only a read of the poison then changes the step's results.

    Args:
        marker: The value to take out. A control takes out the same, since a step may write it too.
        args: The arguments of `Poison`.
    """

    def __init__(self, marker: float, *args: Any) -> None:
        super().__init__(*args)
        self._marker = marker
        self._filled: list[torch.Tensor] = []

    def _fill(self, values: torch.Tensor) -> None:
        super()._fill(values)
        self._filled.append(values)

    def take_out(self) -> None:
        """Zero the poisoned allocations' elements that equal `marker`, after the mode has ended."""
        with torch.inference_mode():  # the step may have made them in that mode
            while self._filled:
                values, marker = self._filled.pop(), self._marker
                values.masked_fill_(values.isnan() if math.isnan(marker) else values == marker, 0)


def _whole(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor over a whole storage, with a version counter of its own."""
    view = torch.empty(0, dtype=dtype, device=storage.device)
    return view.set_(storage, 0, (storage.nbytes() // dtype.itemsize,), (1,))


def _carries_nan(operator: Any, args: Arguments, kwargs: Keywords) -> bool:
    """Return whether an operator is known to take a NaN without indexing by it or asserting."""
    name = dispatch.name_of(operator)
    if name in ("_to_copy", "copy_"):
        return (kwargs.get("dtype") or args[0].dtype) in _FLOATS
    return torch.Tag.pointwise in operator.tags or bool(_CARRIES_NAN.match(name))


def _without_nans(operator: Any, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
    """Return an operator's arguments with each NaN replaced by `MILD`, except in its outputs."""
    written = set(map(id, torch_private.written_by(operator, args, kwargs)))
    args, kwargs = torch_private.with_tensors(
        (args, kwargs), lambda tensor: tensor if id(tensor) in written else _without_nan(tensor)
    )
    return args, kwargs


@own_work
def _without_nan(tensor: torch.Tensor) -> torch.Tensor:
    has_nan = tensor.dtype in _FLOATS and is_plain(tensor) and tensor.isnan().any()
    return tensor.nan_to_num(MILD, math.inf, -math.inf) if has_nan else tensor
