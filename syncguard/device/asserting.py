"""The operators that assert on the device, and what each demands of its arguments.

One table serves two purposes: replays bring the arguments into range, so that a provoked race
cannot kill the process, and breadcrumbs note their extremes, so that a crash can be explained.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Arguments = tuple[Any, ...]


class Limit(NamedTuple):
    """All of `values` must lie from `low` to `high`, or equal `exempt`."""

    values: Tensor
    low: float
    high: float
    noun: str
    exempt: int | None = None

    def checked(self) -> Tensor:
        """The values, with exempt ones replaced by a valid one."""
        if self.exempt is None:
            return self.values
        return self.values.masked_fill(self.values == self.exempt, self.low)

    def clamped(self) -> Tensor:
        values = self.values.nan_to_num() if self.values.is_floating_point() else self.values
        inside = values.clamp(self.low, self.high)
        return inside if self.exempt is None else inside.where(values != self.exempt, values)


@dataclass(frozen=True)
class Rule:
    name: str
    """What users call the operator."""
    limits: Callable[[Arguments], Iterator[Limit]]
    repair: Callable[[Arguments], Arguments] | None = None
    """Needed where clamping the limited arguments is not the way to make a call safe."""
    leaves_crumbs: bool = True

    def defused(self, args: Arguments) -> Arguments:
        if self.repair is not None:
            return self.repair(args)
        for limit in self.limits(args):
            if limit.low <= limit.high:
                args = _replacing(args, limit.values, limit.clamped())
        return args


def _replacing(args: Arguments, old: Tensor, new: Tensor) -> Arguments:
    """Replace one use, the last: the same tensor may also be the one that is written to."""
    items = list(args)
    for position in reversed(range(len(items))):
        item = items[position]
        if item is old:
            items[position] = new
            break
        if isinstance(item, list | tuple) and any(each is old for each in item):
            first = next(index for index, each in enumerate(item) if each is old)
            items[position] = [*item[:first], new, *item[first + 1 :]]
            break
    return tuple(items)


def _size(tensor: Tensor, dim: int) -> int:
    return tensor.size(dim) if tensor.dim() else 1


def _rows(indices: int, table: int) -> Callable[[Arguments], Iterator[Limit]]:
    def limits(args: Arguments) -> Iterator[Limit]:
        rows = args[table] if isinstance(args[table], int) else _size(args[table], 0)
        yield Limit(args[indices], 0, rows - 1, "index")

    return limits


def _labels(scores: int) -> Callable[[Arguments], Iterator[Limit]]:
    def limits(args: Arguments) -> Iterator[Limit]:
        classes = _size(args[scores], min(1, args[scores].dim() - 1))
        labels, ignored = args[scores + 1], args[scores + 4]
        yield Limit(labels, 0, classes - 1, "label", ignored if labels.dtype.is_signed else None)

    return limits


def _along_dim(args: Arguments) -> Iterator[Limit]:
    yield Limit(args[2], 0, _size(args[0], args[1]) - 1, "index")


def _along_dim_from_either_end(args: Arguments) -> Iterator[Limit]:
    size = _size(args[0], args[1])
    yield Limit(args[2], -size, size - 1, "index")


def _flat(args: Arguments) -> Iterator[Limit]:
    yield Limit(args[1], -args[0].numel(), args[0].numel() - 1, "index")


def _subscripts(args: Arguments) -> Iterator[Limit]:
    dim = 0
    for index in args[1]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask and dim < args[0].dim():
            yield Limit(index, -args[0].size(dim), args[0].size(dim) - 1, "index")
        dim += index.dim() if is_mask else 1


def _probabilities_and_targets(args: Arguments) -> Iterator[Limit]:
    yield Limit(args[0], 0, 1, "probability")
    yield Limit(args[1], 0, 1, "target")


def _weights(args: Arguments) -> Iterator[Limit]:
    largest = torch.finfo(args[0].dtype).max
    yield Limit(args[0], 0, largest, "probability")
    yield Limit((args[0] != 0).sum(-1), 1, args[0].size(-1), "count of non-zero probabilities")


def _positive_weights(args: Arguments) -> Arguments:
    limits = torch.finfo(args[0].dtype)
    return (args[0].nan_to_num().clamp(limits.tiny, limits.max**0.5), *args[1:])


def _selected(args: Arguments) -> Iterator[Limit]:
    count = args[1].expand(args[0].shape).sum()
    yield Limit(count, 0, args[2].numel(), "count of selected elements")


def _padded_source(args: Arguments) -> Arguments:
    padding = args[2].new_zeros(max(0, args[0].numel() - args[2].numel()))
    return (*args[:2], torch.cat([args[2].flatten(), padding]))


def _true(args: Arguments) -> Iterator[Limit]:
    yield Limit(args[0].bool().long(), 1, 1, "condition")


def _always_true(args: Arguments) -> Arguments:
    return (torch.ones_like(args[0]), *args[1:])


def _each(operators: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(operators.split(), rule)


def _backward(limits: Callable[[Arguments], Iterator[Limit]]) -> Rule:
    """The forward call has left the breadcrumb, but autograd saved the unclamped values."""
    return Rule("backward", limits, leaves_crumbs=False)


_SCATTERS = " ".join(
    f"scatter{suffix}.{overload}"
    for suffix in ("", "_")
    for overload in ("src", "value", "reduce", "value_reduce")
)

# cross_entropy arrives here as nll_loss, and one_hot as scatter.
RULES: dict[str, Rule] = {
    **_each("embedding embedding_renorm_", Rule("embedding", _rows(1, 0))),
    **_each("_embedding_bag _embedding_bag_forward_only", Rule("embedding_bag", _rows(1, 0))),
    **_each("nll_loss_forward nll_loss2d_forward", Rule("nll_loss", _labels(0))),
    **_each("index.Tensor", Rule("indexing", _subscripts)),
    **_each("_index_put_impl_", Rule("index_put", _subscripts)),
    **_each("index_select", Rule("index_select", _along_dim)),
    **_each("index_add index_add_", Rule("index_add", _along_dim)),
    **_each("index_copy index_copy_", Rule("index_copy", _along_dim)),
    **_each("index_reduce index_reduce_", Rule("index_reduce", _along_dim)),
    **_each("index_fill_.int_Scalar", Rule("index_fill", _along_dim_from_either_end)),
    **_each("take", Rule("take", _flat)),
    **_each("put_", Rule("put", _flat)),
    **_each("gather", Rule("gather", _along_dim)),
    **_each(_SCATTERS, Rule("scatter", _along_dim)),
    **_each("scatter_add scatter_add_", Rule("scatter_add", _along_dim)),
    **_each("scatter_reduce.two scatter_reduce_.two", Rule("scatter_reduce", _along_dim)),
    **_each("binary_cross_entropy", Rule("binary_cross_entropy", _probabilities_and_targets)),
    **_each("multinomial", Rule("multinomial", _weights, _positive_weights)),
    **_each("masked_scatter_", Rule("masked_scatter", _selected, _padded_source)),
    **_each("_assert_async _assert_async.msg", Rule("assert", _true, _always_true)),
    "embedding_dense_backward": _backward(_rows(1, 2)),
    "_embedding_bag_dense_backward": _backward(_rows(1, 5)),
    "_embedding_bag_per_sample_weights_backward": _backward(_rows(2, 1)),
    **_each("nll_loss_backward nll_loss2d_backward", _backward(_labels(1))),
}
