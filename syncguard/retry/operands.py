"""Lists the tensors that a launch is given, from the frames of its call or of its error.

After a fault a tensor's values are lost, but its shape and its strides can still be read.
"""

from __future__ import annotations

import dis
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple, TypeGuard

import torch

from syncguard.base import stacks, torch_private
from syncguard.state import memory

_MOST_OPERANDS = 8
_LOADS_A_VARIABLE = ("LOAD_FAST", "LOAD_DEREF")


class Operand(NamedTuple):
    """An `Operand` describes one tensor of a launch, in values that JSON can hold."""

    name: str
    dtype: str
    shape: list[int]
    last_offset: int
    """This is the offset, in elements, from the tensor's first element to its last."""

    @property
    def is_huge(self) -> bool:
        """Return whether an offset into the tensor can overflow a signed 32-bit integer."""
        return self.last_offset >= 2**31

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} {self.shape}"


class _Call(NamedTuple):
    """A `_Call` is a frame, with the instruction and the line at which it made a call."""

    frame: FrameType
    instruction: int
    line: int


def of_error(error: BaseException) -> list[Operand]:
    """Describe the tensor variables that the call which raised an error uses, up to eight."""
    calls = [_Call(e.tb_frame, e.tb_lasti, e.tb_lineno) for e in _entries(error.__traceback__)]
    return _of_innermost(reversed(calls))


def of_running_call() -> list[Operand]:
    """Describe the tensor variables that this thread's innermost call uses, up to eight."""
    return _of_innermost(_Call(frame, frame.f_lasti, frame.f_lineno) for frame in stacks.frames())


def _of_innermost(calls: Iterable[_Call]) -> list[Operand]:
    """Describe the tensor variables of the first call outside launchers, wrappers and the guard.

    The list is empty for a call of `backward`, whose variables are not its kernels' tensors.
    """
    for call in calls:
        frame = stacks.frame_at(call.frame, call.line)
        if frame.function == torch_private.ENTERS_BACKWARD:
            break
        if not (stacks.is_guard(frame.file) or stacks.is_wrapper(frame)):
            return _named_by(call)
    return []


def _named_by(call: _Call) -> list[Operand]:
    variables = call.frame.f_locals
    named = ((name, variables.get(name)) for name in _variables_of(call))
    operands = (_operand(name, value) for name, value in named if _is_strided(value))
    return list(itertools.islice(operands, _MOST_OPERANDS))


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _variables_of(call: _Call) -> list[str]:
    """Return the names of the variables that a frame's bytecode loads on its call's lines."""
    code, names = call.frame.f_code, list[str]()
    start = _start_of_call(code, call.instruction, call.line)
    for instruction in dis.get_instructions(code):
        is_in_call = start <= instruction.offset < call.instruction
        if is_in_call and any(load in instruction.opname for load in _LOADS_A_VARIABLE):
            loaded = instruction.argval  # from Python 3.13, one instruction may name two
            pair = loaded if isinstance(loaded, tuple) else (loaded,)
            names += pair[1:] if instruction.opname.startswith("STORE") else pair
    return list(dict.fromkeys(names))


def _start_of_call(code: CodeType, offset: int, line: int) -> int:
    """Return the offset at which a call's code begins. Its arguments may lie on later lines."""
    earlier_lines = (
        end for _, end, number in code.co_lines() if end <= offset and number and number < line
    )
    return max(earlier_lines, default=0)


def _is_strided(value: object) -> TypeGuard[torch.Tensor]:
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    return memory.is_dense(value)


def _operand(name: str, tensor: torch.Tensor) -> Operand:
    start, stop = memory.extent(tensor)
    dtype, last_offset = str(tensor.dtype), (stop - start) // tensor.element_size() - 1
    return Operand(name, dtype.removeprefix("torch."), list(tensor.shape), last_offset)
