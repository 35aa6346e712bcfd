"""Decodes the raw bytes of a kernel's arguments into the ranges of memory that it accesses.

Arguments have no types, and a large one may hold stale addresses in its unused parts. So an address
counts as real only in a parameter that is small, in a place that is known for that family of
kernels, or in a kernel of cuBLAS or cuDNN. Only the known families say which addresses are written.
In torch's other kernels, a `const` pointer is known to be only read.

A pointer is not yet an access to the byte that it names: a gather or a paged kernel is given the
base of a tensor, and touches other parts of it. Only the known families, cuBLAS and cuDNN start at
their pointers.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from syncguard.base import torch_private
from syncguard.cuda.driver_calls import Flag, Kind
from syncguard.cuda.kernel_names import Maker, maker_of
from syncguard.cuda.recording import Entry, KernelInfo, Recording


class Access(NamedTuple):
    """An `Access` is one range of GPU memory that a launch uses."""

    start: int
    stop: int
    """This is the end address of the range that is known to be used. The launch may go further."""
    writes: bool | None = None
    """This says whether the launch writes the range, and is None if that is not known."""
    is_real: bool = True
    """This says whether the launch uses the address. If not, it may be left from another launch."""
    is_buried: bool = False
    """This says whether the address lies in a large kernel parameter. That is weak evidence of an
    access, except at a tensor's start in a kernel of cuBLAS or cuDNN."""
    is_exact: bool = True
    """This says whether the range itself is touched, and not just some part of its tensor."""
    likely_bytes: int = 0
    """This is the probable size in bytes of a dense result, going by the types in its kernel's
    name, or 0 if there is no estimate."""

    def overlaps(self, start: int, stop: int) -> bool:
        return self.start < stop and start < self.stop


Reader = Callable[[Entry], list[Access]]
"""A `Reader` is a function, made for one kernel, that returns the memory accesses of a launch."""
_Parameters = tuple[tuple[int, int], ...]

_SMALL_BYTES = 64
"""A kernel parameter of up to this many bytes is assumed to contain no stale address.

A higher limit would prove more races in custom kernels, but would trust small tables of tensors.
"""
_LOWEST, _HIGHEST = 1 << 32, 1 << 48
"""These are the bounds within which a 64-bit argument may be an address. Sizes and indices are
lower, as a rule."""

# These describe torch's C++ structs. `layout_trials.py` confirms them before a proof uses them.
_OFFSETS_BYTES, _OFFSETS_BYTES_EACH = 304, 100  # an OffsetCalculator, and more for each operand
_REDUCTION_SOURCE = -64  # from the end of a ReduceOp. The result comes next
_LIST_LAYOUTS = ((320, np.uint8), (2240, np.uint16))  # the blocks of one launch, and their index
_LISTS = re.compile(r"(FusedOptimizer)?TensorList(?:ScalarList)?MetadataI([a-z]?)Li(\d)EE")
_SCALAR_BYTES = {"": 0, "a": 1, "b": 1, "h": 1, "s": 2, "i": 4, "f": 4, "l": 8, "d": 8}
_RESULT_LIST = re.compile(r"FunctorI\w*?Li\dELi\dELi(\d)EE")
_TYPE_BYTES = {"bool|compare|float8": 1, "half|float16": 2, "float": 4, "double|long": 8}
_TABLES = re.compile("multi_tensor_apply|CatArrayBatchedCopy")
_PLAIN_SIGNATURE = re.compile(r"\(([^()<>]+)\)$")


def accesses_of(entry: Entry, recording: Recording) -> list[Access]:
    """Return the ranges of GPU memory that a launch uses."""
    if entry.kind == Kind.KERNEL:
        return reader_for(recording.kernels[entry.a], recording.misread_families)(entry)
    found = []
    if entry.kind in (Kind.COPY, Kind.MEMSET) and entry.c:
        if not entry.flags & (Flag.TO_PINNED | Flag.TO_PAGEABLE):
            found.append(Access(entry.a, entry.a + entry.c, True))
        if entry.kind == Kind.COPY and not entry.flags & (Flag.FROM_PINNED | Flag.FROM_PAGEABLE):
            found.append(Access(entry.b, entry.b + entry.c, False))
    return found


def may_hold_stale_addresses(kernel: KernelInfo) -> bool:
    """Return whether a large parameter may be a table of tensors that a launch fills in part."""
    maker = maker_of(kernel.name)
    return maker not in (Maker.TORCH, Maker.MATH_LIBRARY) or bool(_TABLES.search(kernel.name))


@functools.lru_cache(maxsize=16384)
def reader_for(kernel: KernelInfo, misread_families: frozenset[str] = frozenset()) -> Reader:
    """Return the most exact trustworthy function for finding the memory accesses of a kernel."""
    maker = maker_of(kernel.name)
    scan = functools.partial(_scan, kernel.parameters, maker is Maker.MATH_LIBRARY)
    if maker is not Maker.TORCH:
        return scan
    family, reader = family_of(kernel)
    if reader is None or family in misread_families:
        return _by_signature(kernel) or scan
    return functools.partial(_checked, reader, scan)


def _by_signature(kernel: KernelInfo) -> Reader | None:
    """Return a reader that takes `const` pointers as inputs, or None for a complex signature."""
    signature = _PLAIN_SIGNATURE.search(torch_private.demangled(kernel.name))
    types = signature[1].split(", ") if signature else []
    if not types or len(types) != len(kernel.parameters):
        return None
    typed = list(zip(kernel.parameters, types, strict=True))
    inputs = tuple(place for place, name in typed if re.fullmatch(r"[^*]+ const\*", name))
    return functools.partial(_with_inputs, inputs, tuple(p for p, _ in typed if p not in inputs))


def _with_inputs(inputs: _Parameters, others: _Parameters, entry: Entry) -> list[Access]:
    """Return the accesses that two sets of a kernel's parameters point to.

    An address in `inputs` counts as only read, unless `others` has it too.
    """
    found = {access.start: access._replace(writes=False) for access in _scan(inputs, False, entry)}
    return list((found | {access.start: access for access in _scan(others, False, entry)}).values())


def family_of(kernel: KernelInfo) -> tuple[str, Reader | None]:
    """Return the name and the reader of a known family of torch's kernels, or "" and None."""
    name, parameters = kernel
    if not (parameters and name.startswith("_ZN2at6native")):
        return "", None
    if "multi_tensor_apply_kernel" in name and (lists := _LISTS.search(name)):
        depth, extra = int(lists[3]), 8 if lists[1] else _SCALAR_BYTES.get(lists[2], 0)
        size = parameters[0][1] - (0 if lists[2] else 8)  # less the index of the first tensor
        reader = functools.partial(_tensor_lists, size, extra, _writes_by_list(name, depth))
        return "fused optimizer" if lists[1] else "foreach", reader
    if re.search("(vectorized|unrolled)_elementwise_kernelI.*St5arrayIPc", name):
        offset, size = parameters[2]
        return "elementwise", functools.partial(_operands, offset, size // 8, _type_bytes(name))
    if "18elementwise_kernelI" in name and "gpu_kernel_impl" in name:
        offset, size = parameters[1]
        count = (size - _OFFSETS_BYTES) // (_OFFSETS_BYTES_EACH + 8)
        calculator_bytes = _OFFSETS_BYTES + count * _OFFSETS_BYTES_EACH
        offset += (calculator_bytes + 7) // 8 * 8  # the pointers that follow it are aligned
        return "strided elementwise", functools.partial(_operands, offset, count, 0)
    if "13reduce_kernelI" in name:
        return "reduction", functools.partial(_reduction, sum(parameters[0]) + _REDUCTION_SOURCE)
    if "CatArrayBatchedCopy" in name:
        return "cat", functools.partial(_concatenation, parameters[1][0])
    return "", None


def _type_bytes(name: str) -> int:
    """Return the size in bytes of the narrowest type that a kernel's name mentions, or 1."""
    plain = torch_private.demangled(name).lower()
    return next((size for types, size in _TYPE_BYTES.items() if re.search(types, plain)), 1)


def _checked(family: Reader, scan: Reader, entry: Entry) -> list[Access]:
    """Return the accesses that `family` decodes, or those from `scan` if they are implausible.

    Another version of torch may lay the family out otherwise. An empty tensor has the address 0.
    """
    try:
        accesses = [access for access in family(entry) if access.start]
    except (struct.error, ValueError):
        accesses = []
    fits = accesses and all(_LOWEST <= access.start < _HIGHEST for access in accesses)
    return accesses if fits else scan(entry)


def _words(entry: Entry, offset: int, count: int) -> tuple[int, ...]:
    return struct.unpack_from(f"<{count}Q", entry.arguments, offset)


def _scan(parameters: _Parameters, is_dense: bool, entry: Entry) -> list[Access]:
    """Return an access for each word of some parameters that looks like an address.

    `is_dense` is for cuBLAS and cuDNN, whose operands start at their pointers, and which make even
    their large parameters anew for each launch.
    """
    found = {}
    for offset, size in parameters:
        count = min(size, len(entry.arguments) - offset) // 8
        if count > 0 and not offset % 8:
            is_small = size <= _SMALL_BYTES
            for word in _words(entry, offset, count):
                if _LOWEST <= word < _HIGHEST and (is_small or word not in found):
                    is_real = is_small or is_dense
                    found[word] = Access(word, word + 1, None, is_real, not is_small, is_dense)
    return list(found.values())


def _operands(offset: int, count: int, type_bytes: int, entry: Entry) -> list[Access]:
    """Return the accesses of an elementwise kernel, whose result is its first operand.

    `type_bytes` is 0 if the operands have gaps.
    """
    size = max(1, _words(entry, 0, 1)[0] & 0x7FFFFFFF) if type_bytes else 1  # a byte an element
    result, *inputs = _words(entry, offset, count)
    written = Access(result, result + size, True, likely_bytes=size * type_bytes)
    return [written, *(Access(start, start + size, False) for start in inputs)]


def _reduction(offset: int, entry: Entry) -> list[Access]:
    source, result = _words(entry, offset, 2)
    return [Access(source, source + 1, False), Access(result, result + 1, True)]


def _concatenation(offset: int, entry: Entry) -> list[Access]:
    """Return the accesses of a `cat` kernel, whose grid has a row for each input.

    One launch may fill only a later part of the result.
    """
    (result,) = _words(entry, 0, 1)
    inputs = _words(entry, offset, entry.b >> 32)
    written = Access(result, result + 1, True, is_exact=False)
    return [written, *(Access(start, start + 1, False) for start in inputs)]


def _writes_by_list(name: str, depth: int) -> list[bool | None]:
    """Return for each tensor list of a `foreach` kernel whether it is written, None if unknown."""
    if re.search("Lp(Norm|Max)Functor", name):  # their result is no list
        return [False] * depth
    if result := _RESULT_LIST.search(name):
        return [row == int(result[1]) for row in range(depth)]
    is_optimizer = re.search(r"Fused(Adam|Sgd|Adagrad)Math", name)
    return [True if is_optimizer and not row else None for row in range(depth)]


def _tensor_lists(size: int, extra: int, writes: list[bool | None], entry: Entry) -> list[Access]:
    """Return the accesses of a `foreach` kernel, or none if no known layout fits.

    Its first parameter has a row of addresses for each list, a row of sizes, `extra` bytes for each
    tensor, and then each thread block's tensor and chunk.
    """
    depth, blocks = len(writes), entry.b & 0xFFFFFFFF
    for most, index_type in _LIST_LAYOUTS:
        front = size - most * (4 + np.dtype(index_type).itemsize)
        columns, rest = divmod(front, 8 * depth + 8 + extra)
        if front <= 0 or rest or not 0 < blocks <= most:
            continue
        owners = np.frombuffer(entry.arguments, index_type, blocks, front).astype(np.int64)
        if owners[0] or owners[-1] >= columns or not set(np.diff(owners).tolist()) <= {0, 1}:
            continue
        table = np.frombuffer(entry.arguments, np.uint64, (depth + 1) * columns)
        *rows, sizes = table.reshape(-1, columns)[:, : owners[-1] + 1].tolist()
        if all(0 < elements < _LOWEST for elements in sizes):
            return [
                Access(start, start + count, is_written)
                for starts, is_written in zip(rows, writes, strict=True)
                for start, count in zip(starts, sizes, strict=True)
            ]
    return []
