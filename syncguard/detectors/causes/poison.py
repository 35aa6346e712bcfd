"""Fills the memory that some lines allocate, so that a read of it shows in the step's results.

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
from syncguard.detectors.causes.operators import Arguments, Keywords, Place, Watching, is_plain
from syncguard.state import memory

MILD = 0.5
"""This is a valid probability, and as an index it is 0."""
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


class Poison(Watching):
    """Allocations that are not chosen hold zeros, so with none chosen this is the control."""

    def __init__(
        self,
        lines: Collection[tuple[str, int]],
        chosen: Collection[Hashable] = (),
        value: float = 0,
    ) -> None:
        """`lines` are those that call an allocating function, and `chosen` are keys of `seen`."""
        super().__init__()
        self._lines, self._chosen, self._value = lines, chosen, value
        self.seen: dict[Hashable, tuple[str, Place]] = {}
        """This has the allocations of floats on those lines, with their operators."""
        self.has_foreign_operators = self.makes_indices = self.reinterprets = False
        self._on_host: list[tuple[torch.UntypedStorage, torch.dtype]] = []

    @own_work
    def allocated(self, name: str, tensor: torch.Tensor) -> None:
        super().allocated(name, tensor)
        place = self.place()
        caller = next((f for f in place.stack if stacks.library_of(f.file) != "torch"), None)
        if tensor.dtype in _FLOATS and caller and (caller.file, caller.line) in self._lines:
            self.seen.setdefault(place.stack, (name, place))
            if place.stack in self._chosen:
                _whole(tensor.untyped_storage(), tensor.dtype).fill_(self._value)
                self._hold([tensor], [])

    def call(self, operator: Any, args: Arguments, kwargs: Keywords) -> Any:
        name, inputs = dispatch.name_of(operator), torch_private.tensors_in(args, kwargs)
        if operator.namespace not in ("aten", "prim", "profiler"):
            self.has_foreign_operators = True
            devices = {each.device for each in inputs} if all(map(is_plain, inputs)) else set()
            if len(devices) == 1 and (kernel := torch_private.python_kernel(operator, *devices)):
                with self:  # its own allocations count too
                    return kernel(*args, **kwargs)
        elif name == "_assert_async":
            return None
        elif dispatch.does_work(operator) and not _carries_nan(operator, args, kwargs):
            written = set(map(id, torch_private.written_by(operator, args, kwargs)))
            args, kwargs = torch_private.with_tensors(
                (args, kwargs), lambda each: each if id(each) in written else _without_nan(each)
            )
        result = operator(*args, **kwargs)
        outputs = torch_private.tensors_in(result)
        if outputs and any(each.dtype in _FLOATS for each in inputs):
            self.makes_indices |= name in ("_to_copy", "copy_") and outputs[0].dtype in _INDICES
            self.reinterprets |= name == "view" and outputs[0].dtype != inputs[0].dtype
        self._hold(outputs, inputs)
        return result

    @own_work
    def _hold(self, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
        """Keep new host memory with a NaN in it from being freed before `wipe`."""
        if not math.isnan(self._value):
            return
        old = {
            torch_private.storage_id(each.untyped_storage()) for each in filter(is_plain, inputs)
        }
        for each in filter(is_plain, outputs):
            is_new = torch_private.storage_id(each.untyped_storage()) not in old
            if is_new and each.is_cpu and each.dtype in _FLOATS and each.isnan().any():
                self._on_host.append((each.untyped_storage(), each.dtype))

    def wipe(self) -> None:
        """Call this after the replay. A check zeroes the GPU's free memory, but not the host's."""
        with memory.plain_torch():
            while self._on_host:
                _whole(*self._on_host.pop()).nan_to_num_(0, math.inf, -math.inf)


def _whole(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor over a whole storage, with a version counter of its own."""
    view = torch.empty(0, dtype=dtype, device=storage.device)
    return view.set_(storage, 0, (storage.nbytes() // dtype.itemsize,), (1,))


def _carries_nan(operator: Any, args: Arguments, kwargs: Keywords) -> bool:
    name = dispatch.name_of(operator)
    if name in ("_to_copy", "copy_"):
        return (kwargs.get("dtype") or args[0].dtype) in _FLOATS
    return torch.Tag.pointwise in operator.tags or bool(_CARRIES_NAN.match(name))


@own_work
def _without_nan(tensor: torch.Tensor) -> torch.Tensor:
    has_nan = tensor.dtype in _FLOATS and is_plain(tensor) and tensor.isnan().any()
    return tensor.nan_to_num(MILD, math.inf, -math.inf) if has_nan else tensor
