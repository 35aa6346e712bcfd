"""Tells from a caller's bytecode whether it is sure to use the value that it is about to get.

Making a NumPy view reads nothing. A view that is dropped before its download has been waited for
was either read too early or never read. This module serves only to rule out that it was never read.
"""

from __future__ import annotations

import dis
import functools
from types import CodeType, FrameType

_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_PASSES_VALUE_ON = ("EXTENDED", "JUMP_F")
_VARIABLES = ("_FAST", "_NAME", "_GLOBAL", "_DEREF")
_METADATA = ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags")


def is_sure_to_use(frame: FrameType | None) -> bool:
    """Return whether a frame is sure to use the result of the call that it is making.

    If the frame returns that result, its caller is asked instead.
    """
    while frame is not None:
        if (answer := _uses_result(frame.f_code, frame.f_lasti)) is not None:
            return answer
        frame = frame.f_back
    return False


def is_assigning(frame: FrameType) -> bool:
    """Return whether a frame is giving a variable a new value, which drops the old one."""
    return _is_variable(_instructions(frame.f_code).get(frame.f_lasti, _NONE)[0], "STORE")


_Step = tuple[dis.Instruction | None, int]
_NONE: _Step = (None, -1)


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> dict[int, _Step]:
    """Map each offset in some code to its instruction and to the offset of the next."""
    listed = list(dis.get_instructions(code))
    following = [*(instruction.offset for instruction in listed[1:]), -1]
    return {
        instruction.offset: (instruction, after)
        for instruction, after in zip(listed, following, strict=True)
    }


@functools.lru_cache(maxsize=1024)
def _uses_result(code: CodeType, call: int) -> bool | None:
    """Return whether the result of the call at an offset is used, or None if it is returned."""
    steps = _instructions(code)
    current, offset = steps[max(start for start in steps if start <= call)]
    if current is not None and current.opname == "PRECALL":  # Python 3.11 may make the call here
        offset = steps[offset][1]
    while (taker := steps.get(offset, _NONE)[0]) and taker.opname.startswith(_PASSES_VALUE_ON):
        offset = taker.argval if taker.opcode in _JUMPS else steps[offset][1]
    if taker is None or taker.opname == "RETURN_VALUE":
        return None
    if _is_variable(taker, "STORE"):
        name, *others = _names(taker)
        loads_it = "LOAD" in taker.opname and name in others
        return loads_it or _is_always_loaded(steps, steps[offset][1], name)
    return taker.opname != "POP_TOP" and not _is_metadata(taker)


def _is_always_loaded(steps: dict[int, _Step], start: int, name: str) -> bool:
    """Return whether every path loads a variable before it assigns it again or returns."""
    waiting, seen = [start], set()
    while waiting:
        if (offset := waiting.pop()) in seen:
            continue
        seen.add(offset)
        instruction, following = steps.get(offset, _NONE)
        if instruction is None or instruction.opname.startswith("RETURN"):
            return False
        if _is_variable(instruction, "STORE") and name == _names(instruction)[0]:
            return False
        is_loaded = _is_variable(instruction, "LOAD") and name in _names(instruction)
        if is_loaded and not _is_metadata(steps.get(following, _NONE)[0]):
            continue
        if instruction.opcode in _JUMPS:
            waiting.append(instruction.argval)
        if not instruction.opname.startswith((*_ALWAYS_JUMPS, "RAISE", "RERAISE")):
            waiting.append(following)
    return True


def _is_variable(instruction: dis.Instruction | None, action: str) -> bool:
    return instruction is not None and any(
        action + suffix in instruction.opname for suffix in _VARIABLES
    )


def _is_metadata(instruction: dis.Instruction | None) -> bool:
    """Return whether an instruction reads an attribute that needs none of an array's values."""
    return bool(
        instruction and instruction.opname == "LOAD_ATTR" and instruction.argval in _METADATA
    )


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    """Return the variable names that an instruction loads or stores: up to two from Python 3.13."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
