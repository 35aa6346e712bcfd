"""Which of the wrappers that a step reaches allow a replay, and when."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch
from torch.nn.parallel import DistributedDataParallel

from syncguard.base import torch_private
from syncguard.state import stop_types

_UNSAFE = {
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel": "FSDP1",
    "deepspeed.runtime.engine.DeepSpeedEngine": "DeepSpeed",
}
NOT_YET = "DDP has not yet rebuilt its gradient buckets"
MID_ACCUMULATION = "DDP with find_unused_parameters is in the middle of an accumulation"
PASSING = (NOT_YET, MID_ACCUMULATION)


def unsafe(name: str) -> str:
    return f"{name} keeps state that cannot be rolled back"


def _wrappers(modules: Iterable[torch.nn.Module]) -> list[DistributedDataParallel]:
    return [each for each in modules if isinstance(each, DistributedDataParallel)]


def interrupted(modules: Iterable[torch.nn.Module]) -> list[int]:
    """The places of those whose backward pass was cut short. They allow no more replays."""
    return [place for place, ddp in enumerate(_wrappers(modules)) if torch_private.is_reducing(ddp)]


def recover(modules: Iterable[torch.nn.Module], places: Collection[int]) -> None:
    """After the last rollback, on every rank: DDP's next forward pass is then a collective."""
    for place, module in enumerate(_wrappers(modules)):
        if place in places:
            torch_private.abandon_reduction(module)


def skip_reason(modules: Iterable[torch.nn.Module], trains: bool) -> str:
    for module in modules:
        for qualified, name in _UNSAFE.items():
            if stop_types.descends_from(type(module), qualified):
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
