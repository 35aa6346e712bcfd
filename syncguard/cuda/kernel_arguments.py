"""What memory a kernel uses, read from the bytes of its arguments.

Arguments have no types, and a large one holds stale addresses in its unused parts. So an address
counts as real only in a parameter that is small, in a place that is known for that family of
kernels, or in a library's kernel if a tensor starts there. Only the known families say which
addresses are written. In torch's other kernels, a `const` pointer is known to be only read.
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
from syncguard.cuda.recording import Entry, Kernel, Recording


class Access(NamedTuple):
    start: int
    stop: int
    """The work is known to reach this far. It may reach further."""
    writes: bool | None = None
    """None: not known."""
    is_real: bool = True
    is_buried: bool = False
    """In a large parameter of a library's kernel. It is real only where a tensor starts."""

    def overlaps(self, start: int, stop: int) -> bool:
        return self.start < stop and start < self.stop


Reader = Callable[[Entry], list[Access]]
_Parameters = tuple[tuple[int, int], ...]

_SMALL_BYTES = 64
_LOWEST, _HIGHEST = 1 << 32, 1 << 48
_OFFSETS_BYTES, _OFFSETS_BYTES_EACH = 304, 100  # an OffsetCalculator, and more for each operand
_REDUCTION_SOURCE = -64  # from the end of a ReduceOp. The result comes next
_LIST_LAYOUTS = ((320, np.uint8), (2240, np.uint16))  # the blocks of one launch, and their index
_LISTS = re.compile(r"(FusedOptimizer)?TensorList(?:ScalarList)?MetadataI([a-z]?)Li(\d)EE")
_SCALAR_BYTES = {"": 0, "a": 1, "b": 1, "h": 1, "s": 2, "i": 4, "f": 4, "l": 8, "d": 8}
_RESULT_LIST = re.compile(r"FunctorI\w*?Li\dELi\dELi(\d)EE")
_PLAIN_SIGNATURE = re.compile(r"\(([^()<>]+)\)$")


def accesses_of(entry: Entry, recording: Recording) -> list[Access]:
    """Returns what a launch uses of the GPU's memory."""
    if entry.kind == Kind.KERNEL:
        return reader_for(recording.kernels[entry.a])(entry)
    found = []
    if entry.kind in (Kind.COPY, Kind.MEMSET) and entry.c:
        if not entry.flags & (Flag.TO_PINNED | Flag.TO_PAGEABLE):
            found.append(Access(entry.a, entry.a + entry.c, True))
        if entry.kind == Kind.COPY and not entry.flags & (Flag.FROM_PINNED | Flag.FROM_PAGEABLE):
            found.append(Access(entry.b, entry.b + entry.c, False))
    return found


@functools.lru_cache(maxsize=16384)
def reader_for(kernel: Kernel) -> Reader:
    name, parameters = kernel
    if not name.startswith("_ZN2at6native"):
        return functools.partial(_scan, parameters, not name.startswith(("ncclDev", "_Z23nccl")))
    scan = functools.partial(_scan, parameters, False)
    family = _family_of(kernel) if parameters else None
    return functools.partial(_checked, family, scan) if family else _by_signature(kernel) or scan


def _by_signature(kernel: Kernel) -> Reader | None:
    signature = _PLAIN_SIGNATURE.search(torch_private.demangled(kernel.name))
    types = signature[1].split(", ") if signature else []
    if not types or len(types) != len(kernel.parameters):
        return None
    typed = list(zip(kernel.parameters, types, strict=True))
    inputs = tuple(place for place, name in typed if re.fullmatch(r"[^*]+ const\*", name))
    return functools.partial(_with_inputs, inputs, tuple(p for p, _ in typed if p not in inputs))


def _with_inputs(inputs: _Parameters, others: _Parameters, entry: Entry) -> list[Access]:
    """A kernel that works in place has its input among the others too."""
    found = {each.start: each._replace(writes=False) for each in _scan(inputs, False, entry)}
    return list((found | {each.start: each for each in _scan(others, False, entry)}).values())


def _family_of(kernel: Kernel) -> Reader | None:
    name, parameters = kernel
    if "multi_tensor_apply_kernel" in name and (lists := _LISTS.search(name)):
        depth, extra = int(lists[3]), 8 if lists[1] else _SCALAR_BYTES.get(lists[2], 0)
        size = parameters[0][1] - (0 if lists[2] else 8)  # less the index of the first tensor
        return functools.partial(_tensor_lists, size, extra, _writes_by_list(name, depth))
    if re.search("(vectorized|unrolled)_elementwise_kernelI.*St5arrayIPc", name):
        return functools.partial(_operands, parameters[2][0], parameters[2][1] // 8, True)
    if "18elementwise_kernelI" in name and "gpu_kernel_impl" in name:
        offset, size = parameters[1]
        count = (size - _OFFSETS_BYTES) // (_OFFSETS_BYTES_EACH + 8)
        offset += -(-(_OFFSETS_BYTES + count * _OFFSETS_BYTES_EACH) // 8) * 8
        return functools.partial(_operands, offset, count, False)
    if "13reduce_kernelI" in name:
        return functools.partial(_reduction, sum(parameters[0]) + _REDUCTION_SOURCE)
    if "CatArrayBatchedCopy" in name:
        return functools.partial(_concatenation, parameters[1][0])
    return None


def _checked(family: Reader, scan: Reader, entry: Entry) -> list[Access]:
    """Another version of torch may lay the family out otherwise. An empty tensor is at 0."""
    try:
        accesses = [each for each in family(entry) if each.start]
    except (struct.error, ValueError):
        accesses = []
    fits = accesses and all(_LOWEST <= each.start < _HIGHEST for each in accesses)
    return accesses if fits else scan(entry)


def _words(entry: Entry, offset: int, count: int) -> tuple[int, ...]:
    return struct.unpack_from(f"<{count}Q", entry.arguments, offset)


def _scan(parameters: _Parameters, trusts: bool, entry: Entry) -> list[Access]:
    """`trusts`: large parameters are made anew for each launch, as cuBLAS and cuDNN do."""
    found = {}
    for offset, size in parameters:
        count = min(size, len(entry.arguments) - offset) // 8
        if count > 0 and not offset % 8:
            is_small = size <= _SMALL_BYTES
            for word in _words(entry, offset, count):
                if _LOWEST <= word < _HIGHEST and (is_small or word not in found):
                    found[word] = Access(word, word + 1, None, is_small or trusts, not is_small)
    return list(found.values())


def _operands(offset: int, count: int, is_dense: bool, entry: Entry) -> list[Access]:
    """The result comes first. An element takes one byte at the least."""
    size = max(1, _words(entry, 0, 1)[0] & 0x7FFFFFFF) if is_dense else 1
    words = enumerate(_words(entry, offset, count))
    return [Access(word, word + size, not place) for place, word in words]


def _reduction(offset: int, entry: Entry) -> list[Access]:
    source, result = _words(entry, offset, 2)
    return [Access(source, source + 1, False), Access(result, result + 1, True)]


def _concatenation(offset: int, entry: Entry) -> list[Access]:
    """The grid has a row for each input."""
    (result,) = _words(entry, 0, 1)
    inputs = _words(entry, offset, entry.b >> 32)
    return [Access(result, result + 1), *(Access(each, each + 1, False) for each in inputs)]


def _writes_by_list(name: str, depth: int) -> list[bool | None]:
    if re.search("Lp(Norm|Max)Functor", name):  # their result is no list
        return [False] * depth
    if result := _RESULT_LIST.search(name):
        return [row == int(result[1]) for row in range(depth)]
    is_optimizer = re.search(r"Fused(Adam|Sgd|Adagrad)Math", name)
    return [True if is_optimizer and not row else None for row in range(depth)]


def _tensor_lists(size: int, extra: int, writes: list[bool | None], entry: Entry) -> list[Access]:
    """Rows of addresses, sizes, `extra` bytes a tensor, then each block's tensor and its chunk."""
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
        if all(0 < each < _LOWEST for each in sizes):
            return [
                Access(start, start + count, is_written)
                for starts, is_written in zip(rows, writes, strict=True)
                for start, count in zip(starts, sizes, strict=True)
            ]
    return []
