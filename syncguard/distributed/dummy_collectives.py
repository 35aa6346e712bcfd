"""Describes a c10d operation in plain values, and issues its counterpart on zeros."""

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


class Entry(TypedDict):
    operator: str
    group: str
    channel: str
    pair: list[int] | None
    """The sender, the receiver and the tag, by their ranks in the group."""
    coalesced: bool
    arguments: dict[str, Any]
    """By name. A tensor is a dict of its shape, dtype, device type and any sparse dimensions."""


def operators(backend: str) -> list[str]:
    """Those that have a kernel for a dispatch key, such as "CUDA" or "SparseCPU"."""
    names = (f"c10d::{name}" for name in _OPERATORS.split())
    return [name for name in names if torch_private.has_kernel(name, backend)]


def _group_in(args: Arguments) -> Any:
    boxed = next(each for each in args if isinstance(each, torch.ScriptObject))
    return torch_private.unboxed(boxed, "ProcessGroup")


def describe(operator: str, args: Arguments) -> Entry:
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
    return Entry(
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
        return [_plain(each) for each in value]
    if isinstance(value, torch.ScriptObject):  # the group, or the kind of reduction
        return value.op() if hasattr(value, "op") else None  # type: ignore[attr-defined]
    return value


def _backend(group: Any, args: Arguments) -> str:
    return torch_private.backend_of(group, torch_private.tensors_in(args)[0].device)


def gloo_work(result: Any, args: Arguments) -> Any:
    work = result[-1] if isinstance(result, tuple) else result
    if work is None or _backend(_group_in(args), args) != "gloo":
        return None
    return torch_private.unboxed(work, "Work")


def needs_all_sizes(entry: Entry) -> bool:
    """Whether each member of the group has a say in this rank's sizes."""
    return entry["operator"].startswith("c10d::alltoall")


def counterpart(entry: Entry, theirs: list[Entry | None], group: Any) -> Entry:
    """What this rank must issue to match another's `entry`.

    `theirs`: by rank in the group, the entry of each member that has issued this operation.
    """
    operator, arguments, own = entry["operator"], dict(entry["arguments"]), group.rank()
    name, pair = operator.removeprefix("c10d::"), entry["pair"]
    if pair is not None:
        operator = _SEND if own == pair[0] else _RECEIVE
        arguments |= {"src": pair[0], "dst": pair[1]}
    elif name in ("gather_", "scatter_"):
        many, one = ("output_tensors", "input_tensors")[:: 1 if name == "gather_" else -1]
        is_root = own == arguments["root_rank"]
        arguments[many] = [arguments[one] * group.size()] if is_root else []
    elif name == "allgather_":
        arguments["input_tensors"] = [each[own] for each in arguments["output_tensors"]]
    elif name == "reduce_scatter_":
        arguments["output_tensors"] = [each[own] for each in arguments["input_tensors"]]
    elif name == "alltoall_":
        like = arguments["input_tensors"][own]
        for ours, others in (("input", "output"), ("output", "input")):
            arguments[f"{ours}_tensors"] = [
                each["arguments"][f"{others}_tensors"][own] if each else like for each in theirs
            ]
    elif name == "alltoall_base_":
        _match_splits(arguments, theirs, own)
    return Entry(**{**entry, "operator": operator, "arguments": arguments})  # type: ignore[typeddict-item]


def _match_splits(arguments: dict[str, Any], theirs: list[Entry | None], own: int) -> None:
    """Two ranks that both issue a dummy exchange nothing."""
    if not any(
        each and (each["arguments"]["input_split_sizes"] or each["arguments"]["output_split_sizes"])
        for each in theirs
    ):
        return

    def share(entry: Entry | None, side: str) -> int:
        if entry is None:
            return 0
        splits = entry["arguments"][f"{side}_split_sizes"]
        return int(splits[own] if splits else entry["arguments"][side]["shape"][0] // len(theirs))

    for ours, others in (("input", "output"), ("output", "input")):
        splits = [share(each, others) for each in theirs]
        shape = [sum(splits), *arguments[ours]["shape"][1:]]
        arguments |= {f"{ours}_split_sizes": splits, ours: {**arguments[ours], "shape": shape}}


def issue(entry: Entry, group: Any) -> Any:
    """Start it and do not wait. Returns its work, if that is gloo's."""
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
    tensors = [given[each] for each in names[: names.index("process_group")]]
    root_rank = given.get("root_rank")
    return torch_private.start_reduction(group, name, tensors, given["reduce_op"], root_rank)


def _zeros(value: Any) -> Any:
    if isinstance(value, dict):
        shape, dtype, device = value["shape"], getattr(torch, value["dtype"]), value["device"]
        if (sparse_dim := value.get("sparse_dim")) is None:
            return torch.zeros(shape, dtype=dtype, device=device)
        empty = torch.zeros(shape, dtype=dtype, device=device, layout=torch.sparse_coo)
        return empty.sparse_resize_(shape, sparse_dim, len(shape) - sparse_dim)
    return [_zeros(each) for each in value] if isinstance(value, list) else value
