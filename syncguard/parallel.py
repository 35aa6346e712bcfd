"""Which of the wrappers that a step reaches allow a replay, and when."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from syncguard import torch_private
from syncguard.state import limits

_UNSAFE = {
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel": "FSDP1",
    "deepspeed.runtime.engine.DeepSpeedEngine": "DeepSpeed",
}
NOT_YET = "DDP has not yet rebuilt its gradient buckets"
MID_ACCUMULATION = "DDP with find_unused_parameters is in the middle of an accumulation"
PASSING = (NOT_YET, MID_ACCUMULATION)


def unsafe(name: str) -> str:
    return f"{name} keeps state that cannot be rolled back"


def interrupted(modules: Iterable[torch.nn.Module]) -> list[DistributedDataParallel]:
    """Those whose backward pass was cut short. They allow no more replays in this check."""
    wrappers = (each for each in modules if isinstance(each, DistributedDataParallel))
    return list(filter(torch_private.is_reducing, wrappers))


def drain(modules: Iterable[torch.nn.Module], ranks: int) -> None:
    """Wait for the collectives of a replay that raised on all `ranks`, or they would write after
    its rollback. A device sync does that for NCCL, but gloo works in threads of its own."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() == ranks:
        for group in (None, *(each.process_group for each in interrupted(modules))):
            if dist.get_backend(group) != "nccl":
                dist.barrier(group)


def recover(modules: Iterable[torch.nn.Module]) -> None:
    """After the last rollback of a check that was cut short."""
    for module in interrupted(modules):
        torch_private.abandon_reduction(module)


def obstacle(modules: Iterable[torch.nn.Module], trains: bool) -> str:
    for module in modules:
        for qualified, name in _UNSAFE.items():
            if limits.descends_from(type(module), qualified):
                return unsafe(name)
        if isinstance(module, torch.nn.DataParallel) and len(module.device_ids) > 1:
            return "the step spans several GPUs in one process"
        if isinstance(module, DistributedDataParallel) and trains:
            if not torch_private.buckets_are_final(module):
                return NOT_YET
            # A replay that reduces would clear DDP's record of the parameters used so far.
            if module.find_unused_parameters and not module.require_forward_param_sync:
                return MID_ACCUMULATION
    return ""
