"""Zeroes free memory, so that a racing read cannot find the last replay's correct values there."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

import torch

from syncguard.base import torch_private
from syncguard.cuda import streams

_LARGEST_SMALL_BLOCK = 1 << 20
_SPARE_PINNED_BLOCKS = 1
_MAX_PINNED_BYTES = 1 << 30
_GROWTH_BYTES, _GROWTH_SHARE = 16 << 20, 0.02

_grown: Counter[torch.device] = Counter()
"""This counts, for each GPU, the bytes by which zeroing has made the allocator's cache grow."""


def is_possible() -> bool:
    """Return whether the allocator is torch's own, the only one that lists its free blocks."""
    return torch.cuda.get_allocator_backend() == "native"


def zero(
    device: torch.device, pinned_blocks: Mapping[int, int], used: Collection[int | None] = ()
) -> None:
    """Zero the free blocks of a GPU and of pinned memory.

    Blocks are claimed through the allocator, since another thread may take one that looks free.
    Zero is a valid index, which a NaN pattern is not. CUDA graphs' pools are left alone.

    Args:
        device: The free blocks of this GPU are zeroed.
        pinned_blocks: This says how many pinned blocks of each size the step downloads into.
        used: These streams have worked since the last call. It is empty if that is not known.
    """
    torch.cuda.synchronize(device)
    if is_possible():
        torch.empty(1, device=device)  # an allocation releases the blocks that waited on events
        before = torch.cuda.memory_reserved(device)
        free = _free_blocks(device)
        for handle in _streams_to_zero(free, used, device):
            with torch.cuda.stream(streams.from_handle(handle, device)):
                for sizes in free[handle].values():
                    _zero(sorted(sizes, reverse=True), device=device)
        _grown[device] += max(0, torch.cuda.memory_reserved(device) - before)
    for size, count in pinned_blocks.items():
        count = min(count + _SPARE_PINNED_BLOCKS, max(1, _MAX_PINNED_BYTES // size))
        _zero([size] * count, device=torch.device("cpu"))
    torch.cuda.synchronize(device)


def release_growth(device: torch.device) -> None:
    """Empty the allocator's cache if zeroing has made it grow by much.

    A thread that allocates while its free blocks are claimed gets new memory from CUDA. The next
    `zero` claims that as well, so without this the cache would grow with every replay.
    """
    grown = _grown[device]
    if grown > _GROWTH_BYTES and grown > _GROWTH_SHARE * torch.cuda.memory_reserved(device):
        torch.cuda.empty_cache()
        _grown.clear()


def _streams_to_zero(
    owners: Collection[int], used: Collection[int | None], device: torch.device
) -> list[int]:
    """Return the streams whose free blocks are to be zeroed.

    Work on more streams than CUDA has queues can leave two of the step's in the same queue, and
    then a delay on one stalls both. So the unused streams, which are still clean, are then left
    out.
    """
    if not used or None in used or len({*owners, *used}) < streams.work_queues():
        return list(owners)
    current = torch.cuda.current_stream(device).cuda_stream
    return [handle for handle in owners if handle in used or handle == current]


def _zero(sizes: list[int], device: torch.device) -> None:
    pinned = device.type == "cpu"
    blocks = [torch.empty(n, dtype=torch.uint8, device=device, pin_memory=pinned) for n in sizes]
    torch_private.zero_all(blocks if pinned else [block.view(torch.int64) for block in blocks])
    while blocks:
        blocks.pop()  # the pinned allocator hands out first what it got back last


def _free_blocks(device: torch.device) -> dict[int, dict[int, list[int]]]:
    """Return the byte sizes to allocate to take all of a GPU's free blocks, by stream and group.

    The allocations of one group must be alive together, so that each gets a different block.
    """
    groups: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for segment in torch_private.memory_segments():
        if segment["device"] != device.index or tuple(segment["segment_pool_id"]) != (0, 0):
            continue
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                continue
            size = block["size"]
            if segment["segment_type"] == "large":
                groups[segment["stream"]][size].append(size)
            else:  # a larger request would be served from the other pool
                whole, rest = divmod(size, _LARGEST_SMALL_BLOCK)
                pieces = Counter({_LARGEST_SMALL_BLOCK: whole, rest: int(rest > 0)})
                groups[segment["stream"]][0].extend(pieces.elements())
    return groups
