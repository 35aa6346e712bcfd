"""This module decides whether DDP, FSDP and other wrappers of a model allow a replay, and when."""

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
"""These reasons for skipping a check go away within a few steps."""
_LONGEST_ACCUMULATION = 16  # later, a check takes the trouble to see whether the step reduces


def unsafe(name: str) -> str:
    """Return the reason why no step is replayed under the wrapper of this name."""
    return f"{name} keeps state that cannot be rolled back"


def _wrappers(modules: Iterable[torch.nn.Module]) -> list[DistributedDataParallel]:
    return [module for module in modules if isinstance(module, DistributedDataParallel)]


def interrupted(modules: Iterable[torch.nn.Module]) -> list[int]:
    """Return the indices of the DDP wrappers whose backward pass was cut short.

    Such a wrapper allows no more replays.
    """
    return [place for place, ddp in enumerate(_wrappers(modules)) if torch_private.is_reducing(ddp)]


def recover(modules: Iterable[torch.nn.Module], places: Collection[int]) -> None:
    """Make the DDP wrappers at these indices usable again, after the last rollback.

    Every rank must do so, since DDP's next forward pass is then a collective.
    """
    for place, module in enumerate(_wrappers(modules)):
        if place in places:
            torch_private.abandon_reduction(module)


def _may_reduce_soon(ddp: DistributedDataParallel, steps_run: int) -> bool:
    """Return whether a DDP wrapper that has not rebuilt its buckets is likely to do so soon."""
    if torch_private.has_run_forward(ddp):
        return ddp.static_graph or steps_run < _LONGEST_ACCUMULATION
    return not steps_run


@contextmanager
def first_reductions_refused(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Raise CannotReplay if the block would reduce through a DDP whose buckets are not final.

    A step that bypasses the wrapper can still be replayed. Only real steps may rebuild the buckets,
    since that changes the order of sums.
    """
    unready = [ddp for ddp in _wrappers(modules) if not torch_private.buckets_are_final(ddp)]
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
