"""This module describes a c10d operation in plain values, and issues its counterpart on zeros."""

from __future__ import annotations

import json
from contextlib import nullcontext
from typing import Any, TypedDict

import torch

from syncguard.base import torch_private
from syncguard.cuda.bounds import Arguments

FROM_ANYONE = "c10d::recv_any_source_"
_SEND, _RECEIVE = "c10d::send", "c10d::recv_"
_OPERATORS = (
    "allreduce_ allreduce_coalesced_ broadcast_ reduce_ barrier monitored_barrier_ gather_ scatter_"
    " allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_"
    " reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_"
    " alltoall_ alltoall_base_ send recv_ recv_any_source_"
)


class Operation(TypedDict):
    """An `Operation` describes a collective, send or receive for other ranks to match."""

    operator: str
    group: str
    channel: str
    pair: list[int] | None
    """For a send or a receive, this is [sender, receiver, tag], with ranks counted within the
    group. For a collective it is None."""
    coalesced: bool
    arguments: dict[str, Any]
    """This maps the operator's argument names to their values. A tensor is given as a dict of its
    shape, dtype, device type and any sparse dimensions."""


def operators(backend: str) -> list[str]:
    """Return the c10d operators that have a kernel for a key such as "CUDA" or "SparseCPU"."""
    names = (f"c10d::{name}" for name in _OPERATORS.split())
    return [name for name in names if torch_private.has_kernel(name, backend)]


def _group_in(args: Arguments) -> Any:
    boxed = next(argument for argument in args if isinstance(argument, torch.ScriptObject))
    return torch_private.unboxed(boxed, "ProcessGroup")


def describe(operator: str, args: Arguments) -> Operation:
    """Return the description of an operator's call that is posted to the other ranks."""
    group = _group_in(args)
    arguments = dict(zip(torch_private.argument_names(operator), map(_plain, args), strict=False))
    if arguments.get("reduce_op", 0) is None:
        arguments["reduce_op"] = torch_private.reduction_in_stack()
    name, pair = torch_private.name_of_group(group), None
    if operator == _SEND:
        pair = [group.rank(), arguments["dst"], arguments["tag"]]
    elif operator == _RECEIVE:
        pair = [arguments["src"], group.rank(), arguments["tag"]]
    # NCCL has no tags.
    ends = pair and (pair[:2] if _backend(group, args) == "nccl" else pair)
    channel = name if pair is None else f"{name}|{json.dumps(ends)}"
    return Operation(
        operator=operator,
        group=name,
        channel=channel,
        pair=pair,
        coalesced=torch_private.is_coalescing(group),
        arguments=arguments,
    )


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        dense = {"shape": list(value.shape), "dtype": dtype, "device": value.device.type}
        return {**dense, "sparse_dim": value.sparse_dim()} if value.is_sparse else dense
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, torch.ScriptObject):  # the group, or the kind of reduction
        return value.op() if hasattr(value, "op") else None  # type: ignore[attr-defined]
    return value


def _backend(group: Any, args: Arguments) -> str:
    return torch_private.backend_of(group, torch_private.tensors_in(args)[0].device)


def gloo_work(result: Any, args: Arguments) -> Any:
    """Return the work in an operator's result if gloo runs it, and otherwise None."""
    work = result[-1] if isinstance(result, tuple) else result
    if work is None or _backend(_group_in(args), args) != "gloo":
        return None
    return torch_private.unboxed(work, "Work")


def needs_all_sizes(entry: Operation) -> bool:
    """Return whether an operation is an all-to-all, whose sizes depend on every other rank."""
    return entry["operator"].startswith("c10d::alltoall")


def counterpart(entry: Operation, theirs: list[Operation | None], group: Any) -> Operation:
    """Return the operation that this rank must issue to match another rank's `entry`.

    `theirs` holds, by rank in the group, the entry of each member that has issued this operation.
    """
    operator, arguments, own = entry["operator"], dict(entry["arguments"]), group.rank()
    name, pair = operator.removeprefix("c10d::"), entry["pair"]
    if pair is not None:
        operator = _SEND if own == pair[0] else _RECEIVE
        arguments |= {"src": pair[0], "dst": pair[1]}
    elif name in ("gather_", "scatter_"):
        many = "output_tensors" if name == "gather_" else "input_tensors"
        one = "input_tensors" if name == "gather_" else "output_tensors"
        is_root = own == arguments["root_rank"]
        arguments[many] = [arguments[one] * group.size()] if is_root else []
    elif name == "allgather_":
        arguments["input_tensors"] = [by_rank[own] for by_rank in arguments["output_tensors"]]
    elif name == "reduce_scatter_":
        arguments["output_tensors"] = [by_rank[own] for by_rank in arguments["input_tensors"]]
    elif name == "alltoall_":
        like = arguments["input_tensors"][own]
        for ours, others in (("input", "output"), ("output", "input")):
            arguments[f"{ours}_tensors"] = [
                member["arguments"][f"{others}_tensors"][own] if member else like
                for member in theirs
            ]
    elif name == "alltoall_base_":
        _match_splits(arguments, theirs, own)
    return Operation(**{**entry, "operator": operator, "arguments": arguments})  # type: ignore[typeddict-item]


def _match_splits(arguments: dict[str, Any], theirs: list[Operation | None], own: int) -> None:
    """Set the splits of an uneven all-to-all to what the other ranks send and expect.

    Two ranks that both issue a dummy exchange nothing.
    """
    if not any(
        member
        and (member["arguments"]["input_split_sizes"] or member["arguments"]["output_split_sizes"])
        for member in theirs
    ):
        return

    def share(entry: Operation | None, side: str) -> int:
        if entry is None:
            return 0
        splits = entry["arguments"][f"{side}_split_sizes"]
        return int(splits[own] if splits else entry["arguments"][side]["shape"][0] // len(theirs))

    for ours, others in (("input", "output"), ("output", "input")):
        splits = [share(member, others) for member in theirs]
        shape = [sum(splits), *arguments[ours]["shape"][1:]]
        arguments |= {f"{ours}_split_sizes": splits, ours: {**arguments[ours], "shape": shape}}


def issue(entry: Operation, group: Any) -> Any:
    """Start an operation on zeros without waiting for it, and return its work if that is gloo's."""
    given = {name: _zeros(value) for name, value in entry["arguments"].items()}
    device = torch_private.tensors_in(given)[0].device
    name = entry["operator"].removeprefix("c10d::")
    if "reduce_op" in given:
        work = _reduce(name, given, group)
        return work if torch_private.backend_of(group, device) == "gloo" else None
    if given.get("device_ids"):
        given["device_ids"] = [torch.cuda.current_device()]
    special = {"process_group": torch_private.boxed(group), "async_op": True}
    names = torch_private.argument_names(entry["operator"])
    args = tuple((given | special)[name] for name in names if name in given)
    is_grouped = entry["coalesced"] and entry["pair"] is not None
    with torch_private.coalescing(group, device) if is_grouped else nullcontext():
        result = getattr(torch.ops.c10d, name)(*args)
    return gloo_work(result, args)


def _reduce(name: str, given: dict[str, Any], group: Any) -> Any:
    """Start a reduction. Its tensors are the arguments that come before the process group."""
    names = list(given)
    tensors = [given[key] for key in names[: names.index("process_group")]]
    root_rank = given.get("root_rank")
    return torch_private.start_reduction(group, name, tensors, given["reduce_op"], root_rank)


def _zeros(value: Any) -> Any:
    """Return an argument with a tensor of zeros in place of each description of a tensor."""
    if isinstance(value, dict):
        shape, dtype, device = value["shape"], getattr(torch, value["dtype"]), value["device"]
        if (sparse_dim := value.get("sparse_dim")) is None:
            return torch.zeros(shape, dtype=dtype, device=device)
        empty = torch.zeros(shape, dtype=dtype, device=device, layout=torch.sparse_coo)
        return empty.sparse_resize_(shape, sparse_dim, len(shape) - sparse_dim)
    return [_zeros(item) for item in value] if isinstance(value, list) else value
