"""Wraps torch's private API for process groups, collectives and DistributedDataParallel."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from syncguard.base.patching import patched

_C: Any = torch._C
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional")
"""The operators of these namespaces are collectives."""


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def process_groups() -> dict[str, Any]:
    """Return this rank's process groups, under names that their other members use too."""
    return {name_of_group(group): group for group in dist.distributed_c10d._world.pg_map}


def name_of_group(group: Any) -> str:
    """Return a name for a process group that is the same on all of its ranks."""
    return f"{group.group_name}@{dist.get_global_rank(group, 0)}"


def backend_of(group: Any, device: torch.device) -> str:
    """Return the name of the backend that a process group uses for a device."""
    return str(group._get_backend(device).name())


def uses_nccl() -> bool:
    """Return whether any process group of this rank has an NCCL backend."""
    backends = list(dist.distributed_c10d._world.pg_backend_config.values())
    return any("nccl" in backend for backend in backends)


def issued_in(group: Any) -> int:
    """Return how many collectives this rank has issued in a group, or -1 if that is not counted."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return -1


def is_coalescing(group: Any) -> bool:
    """Return whether a group gathers its operations into one launch, as in `batch_isend_irecv`."""
    return group in dist.distributed_c10d._world.pg_coalesce_state


def coalescing(group: Any, device: torch.device) -> Any:
    """Return a context that gathers a group's operations into one asynchronous launch."""
    return dist._coalescing_manager(group, device, async_ops=True)


def boxed(group: Any) -> Any:
    """Return a process group in the form that a c10d operator takes."""
    return group.boxed()


def unboxed(value: Any, kind: str) -> Any:
    """Convert an operator's boxed argument to the `ProcessGroup` or `Work` that `kind` selects."""
    return getattr(dist, kind).unbox(value)


def start_reduction(
    group: Any, operator: str, tensors: Sequence[Any], reduce_op: int, root_rank: int | None
) -> Any:
    """Start the reduction of a c10d operator, such as "allreduce_", and return its work.

    This calls the group's own method, since Python cannot make the operator's `reduce_op`. A
    premultiplied sum becomes a plain one.
    """
    kind = "ReduceScatter" if "scatter" in operator else operator.title().replace("_", "")
    options = getattr(dist.distributed_c10d, f"{kind}Options")()
    operation = dist.ReduceOp.RedOpType(reduce_op)  # type: ignore[call-arg]
    options.reduceOp = dist.ReduceOp.SUM if operation == dist.ReduceOp.PREMUL_SUM else operation
    if root_rank is not None:
        options.rootRank = root_rank
    return getattr(group, operator.removesuffix("_"))(*tensors, options)


def reduction_in_stack() -> int:
    """Return the running reduction's `ReduceOp` as an integer, read from the Python stack.

    This is for torch releases whose operators hide it. Each function of `torch.distributed` has it
    in its options. If none is on the stack, the result is a sum, as DDP's own reductions are.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is vars(dist.distributed_c10d):
            for value in frame.f_locals.values():
                if hasattr(type(value), "reduceOp"):
                    return int(value.reduceOp.op)
    return int(dist.ReduceOp.SUM.value)


def is_async_collective(operator: Any, args: tuple[Any, ...]) -> bool:
    """Return whether an operator is a collective that runs on a stream of its own."""
    names = (
        [argument.name for argument in operator._schema.arguments]
        if operator.namespace == "c10d"
        else []
    )
    if "async_op" not in names:
        return bool(names)  # a send or a receive, or any collective of an older torch
    position = names.index("async_op")
    return position >= len(args) or bool(args[position])  # its default is True


def buckets_are_final(ddp: Any) -> bool:
    """Return whether DDP is past the one rebuild of its buckets, which reorders its sums."""
    never_rebuilds = ddp.find_unused_parameters and not ddp.static_graph
    return bool(ddp._has_rebuilt_buckets or never_rebuilds)


def has_run_forward(ddp: Any) -> bool:
    """Return whether a forward pass has ever gone through a DDP wrapper."""
    return bool(ddp._lazy_init_ran or ddp._has_rebuilt_buckets)


@contextmanager
def reducers_paused(wrappers: Sequence[Any], refusal: BaseException) -> Iterator[None]:
    """Keep DDP wrappers from rebuilding their buckets or reducing gradients during a block.

    A wrapper that prepares to reduce raises `refusal`.
    """
    kind, paused = _C._distributed_c10d.Reducer, [ddp.reducer for ddp in wrappers]
    rebuild, prepare = kind._rebuild_buckets, kind.prepare_for_backward

    def rebuilding(reducer: Any) -> bool:
        return reducer not in paused and bool(rebuild(reducer))

    def preparing(reducer: Any, outputs: Any) -> None:
        if reducer in paused:
            raise refusal
        prepare(reducer, outputs)

    with (
        patched(kind, "_rebuild_buckets", rebuilding),
        patched(kind, "prepare_for_backward", preparing),
    ):
        yield


def managed_by(ddp: Any) -> list[torch.Tensor]:
    """Return the parameters whose gradients a DDP wrapper averages, less those that it ignores."""
    return list(ddp._module_parameters)


def comm_hooks(ddp: Any) -> list[Any]:
    """Return the communication hooks that are registered with a DDP wrapper."""
    return [hook for hook, _ in ddp._comm_hooks]


def is_reducing(ddp: Any) -> bool:
    """Return whether a DDP wrapper is in the middle of reducing gradients.

    After a backward pass that did not finish, DDP would refuse the next forward pass.
    """
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def abandon_reduction(ddp: Any) -> None:
    """Reset a DDP wrapper whose backward pass did not finish.

    This makes DDP rebuild its buckets again, which real steps must do and not replays.
    """
    ddp.reducer._reset_state()
    ddp._has_rebuilt_buckets = False
