"""Which of the wrappers that a step reaches allow a replay, and when."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch.nn.parallel import DistributedDataParallel

from syncguard.base import torch_private
from syncguard.base.errors import CannotReplay
from syncguard.state import stop_types

_UNSAFE = {
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel": "FSDP1",
    "deepspeed.runtime.engine.DeepSpeedEngine": "DeepSpeed",
}
NOT_YET = "DDP has not yet rebuilt its gradient buckets"
MID_ACCUMULATION = "DDP with find_unused_parameters is in the middle of an accumulation"
PASSING = (NOT_YET, MID_ACCUMULATION)
_LONGEST_ACCUMULATION = 16  # later, a check takes the trouble to see whether the step reduces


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


def _may_reduce_soon(ddp: DistributedDataParallel, steps_run: int) -> bool:
    if torch_private.has_run_forward(ddp):
        return ddp.static_graph or steps_run < _LONGEST_ACCUMULATION
    return not steps_run


@contextmanager
def first_reductions_refused(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Let a step be replayed that goes round a wrapper whose buckets are not final.

    Only real steps may take such a wrapper further, since its rebuild changes the order of sums.
    """
    unready = [each for each in _wrappers(modules) if not torch_private.buckets_are_final(each)]
    with (
        torch_private.reducers_paused(unready, CannotReplay(NOT_YET)) if unready else nullcontext()
    ):
        yield


def skip_reason(modules: Iterable[torch.nn.Module], trains: bool, steps_run: int) -> str:
    """Return why the step cannot be replayed now, or "". This loop has run `steps_run` steps."""
    for module in modules:
        for qualified, name in _UNSAFE.items():
            if stop_types.descends_from(type(module), qualified):
                return unsafe(name)
        if isinstance(module, torch.nn.DataParallel) and len(module.device_ids) > 1:
            return "the step spans several GPUs in one process"
        if isinstance(module, DistributedDataParallel) and trains:
            if not torch_private.buckets_are_final(module) and _may_reduce_soon(module, steps_run):
                return NOT_YET
            # A replay that reduces would clear DDP's record of the parameters used so far.
            if module.find_unused_parameters and not module.require_forward_param_sync:
                return MID_ACCUMULATION
    return ""
