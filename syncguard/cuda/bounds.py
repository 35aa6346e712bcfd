"""Lists the operators that assert on the device, and the valid ranges of their arguments.

One table serves two purposes: replays clamp the arguments, so that a race exposed by a delay cannot
kill the process, and breadcrumbs record their extremes, so that a crash can be explained.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Arguments = tuple[Any, ...]


class Limit(NamedTuple):
    """A `Limit` demands that all of `values` lie from `low` to `high`, or equal `exempt`."""

    values: Tensor
    low: float
    high: float
    noun: str
    """This is the word that messages use for one of the values, such as "index"."""
    exempt: int | None = None

    def checked(self) -> Tensor:
        """Return the values, with exempt ones replaced by a valid one."""
        if self.exempt is None:
            return self.values
        return self.values.masked_fill(self.values == self.exempt, self.low)

    def clamped(self) -> Tensor:
        """Return the values moved into the valid range, with exempt ones left as they are."""
        values = self.values.nan_to_num() if self.values.is_floating_point() else self.values
        inside = values.clamp(self.low, self.high)
        return inside if self.exempt is None else inside.where(values != self.exempt, values)


@dataclass(frozen=True)
class BoundsRule:
    """A `BoundsRule` gives the valid ranges of an operator's arguments, and clamps them to fit."""

    name: str
    """This is the operator's name as users know it, for messages."""
    limits: Callable[[Arguments], Iterator[Limit]]
    repair: Callable[[Arguments], Arguments] | None = None
    """This function, if given, makes a call's arguments safe where clamping them would not."""
    leaves_crumbs: bool = True
    """This says whether real calls record their limited arguments' extremes as breadcrumbs."""
    keywords: tuple[tuple[str, Any], ...] = ()
    """These are the name and default of each keyword-only argument that the rule needs. Their
    values are appended to the positional arguments."""

    def clamp(self, args: Arguments) -> Arguments:
        """Return arguments that cannot trip the assert. Valid ones keep their values."""
        if self.repair is not None:
            return self.repair(args)
        for limit in self.limits(args):
            if limit.low <= limit.high:
                args = _replacing(args, limit.values, limit.clamped())
        return args


def _replacing(args: Arguments, old: Tensor, new: Tensor) -> Arguments:
    """Return the arguments with the last use of the tensor `old` replaced by `new`.

    An earlier use is left alone, since it may be the argument that is written to.
    """
    items = list(args)
    for position in reversed(range(len(items))):
        item = items[position]
        if item is old:
            items[position] = new
            break
        if isinstance(item, list | tuple) and any(member is old for member in item):
            first = next(index for index, member in enumerate(item) if member is old)
            items[position] = [*item[:first], new, *item[first + 1 :]]
            break
    return tuple(items)


def _size(tensor: Tensor, dim: int) -> int:
    return tensor.size(dim) if tensor.dim() else 1


def _rows(indices: int, table: int) -> Callable[[Arguments], Iterator[Limit]]:
    """Return a function that yields the valid range of the indices of an embedding lookup.

    `indices` and `table` are the positions of those arguments.

    In a backward operator, the table's argument is only its number of rows.
    """

    def limits(args: Arguments) -> Iterator[Limit]:
        rows = args[table] if isinstance(args[table], int) else _size(args[table], 0)
        yield Limit(args[indices], 0, rows - 1, "index")

    return limits


def _labels(scores: int) -> Callable[[Arguments], Iterator[Limit]]:
    """Return a function that yields the valid range of the labels of `nll_loss`.

    `scores` is the position of the scores among the arguments.
    """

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


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _subscripts(args: Arguments) -> Iterator[Limit]:
    """Yield the valid range of each integer index tensor in advanced indexing.

    A mask has no range, but takes up as many dimensions as it has.
    """
    dim = 0
    for index in args[1]:
        is_mask = _is_mask(index)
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
    """Return `multinomial`'s arguments with each invalid row of weights made valid."""
    weights = args[0].nan_to_num(posinf=1.0).clamp_min(0)
    return (weights.masked_fill((weights == 0).all(-1, keepdim=True), 1), *args[1:])


def _probabilities(args: Arguments) -> Iterator[Limit]:
    yield Limit(args[1], 0, 1, "probability")


def _rates(args: Arguments) -> Iterator[Limit]:
    yield Limit(args[0], 0, torch.finfo(args[0].dtype).max, "rate")


def _adding_up_to(counts: Tensor, total: int) -> Tensor:
    """Return `counts`, adjusted only as needed to be non-negative and to add up to `total`."""
    ends = counts.clamp(0, total).cumsum(-1).clamp_max(total)
    ends[..., -1:] = total
    return ends.diff(prepend=ends.new_zeros(*ends.shape[:-1], 1)).to(counts.dtype)


def _repeats(args: Arguments) -> Iterator[Limit]:
    if args[1] is None:
        yield Limit(args[0], 0, torch.iinfo(args[0].dtype).max, "repeat")
    else:
        yield Limit(args[0], 0, args[1], "repeat")
        yield Limit(args[0].sum(), args[1], args[1], "sum of repeats")


def _valid_repeats(args: Arguments) -> Arguments:
    return (args[0].clamp_min(0) if args[1] is None else _adding_up_to(*args), args[1])


def _bags(args: Arguments) -> Iterator[Limit]:
    yield from _rows(1, 0)(args)
    yield Limit(args[2], 0, args[1].numel(), "offset")
    yield Limit(args[2][:1], 0, 0, "first offset")
    yield Limit(args[2].diff(), 0, args[1].numel(), "bag size")


def _valid_bags(args: Arguments) -> Arguments:
    indices, offsets = (limit.clamped() for limit in itertools.islice(_bags(args), 2))
    offsets[:1] = 0
    return (args[0], indices, offsets.cummax(0).values, *args[3:])


def _margin_labels(scores: int) -> Callable[[Arguments], Iterator[Limit]]:
    def limits(args: Arguments) -> Iterator[Limit]:
        yield Limit(args[scores + 1], 0, _size(args[scores], -1) - 1, "label")

    return limits


def _unpooled(args: Arguments) -> Iterator[Limit]:
    yield Limit(args[1], 0, math.prod(args[2]) - 1, "index")


def _segments(args: Arguments) -> Iterator[Limit]:
    data, _, lengths, offsets, axis = args
    if lengths is not None:
        yield Limit(lengths, 0, data.size(axis), "length")
        yield Limit(lengths.sum(-1), 0, data.size(axis), "sum of lengths")
    if offsets is not None:
        yield Limit(offsets, 0, data.size(axis), "offset")


def _valid_segments(args: Arguments) -> Arguments:
    data, reduce, lengths, offsets, axis = args
    if lengths is not None:  # with unsafe=True they may add up to less
        ends = lengths.clamp_min(0).cumsum(-1).clamp_max(data.size(axis))
        lengths = ends.diff(prepend=ends.new_zeros(*ends.shape[:-1], 1)).to(lengths.dtype)
    if offsets is not None:
        offsets = offsets.clamp(0, data.size(axis)).cummax(-1).values
    return data, reduce, lengths, offsets, axis


def _valid_segments_backward(args: Arguments) -> Arguments:
    return (*args[:2], *_valid_segments(args[2:]))


def _selected(args: Arguments) -> Iterator[Limit]:
    count = args[1].expand(args[0].shape).sum()
    yield Limit(count, 0, args[2].numel(), "count of selected elements")


def _padded_source(args: Arguments) -> Arguments:
    """Pad the source of `masked_scatter_`, so that it has enough values for any mask."""
    padding = args[2].new_zeros(max(0, args[0].numel() - args[2].numel()))
    return (*args[:2], torch.cat([args[2].flatten(), padding]))


def _true(args: Arguments) -> Iterator[Limit]:
    yield Limit(args[0].bool().long(), 1, 1, "condition")


def _always_true(args: Arguments) -> Arguments:
    return (torch.ones_like(args[0]), *args[1:])


def _each(operators: str, rule: BoundsRule) -> dict[str, BoundsRule]:
    return dict.fromkeys(operators.split(), rule)


def _backward(limits: Callable[[Arguments], Iterator[Limit]]) -> BoundsRule:
    """Return the rule for a backward operator, which is clamped but leaves no breadcrumb.

    The forward call has left the breadcrumb, but autograd saved the unclamped values.
    """
    return BoundsRule("backward", limits, leaves_crumbs=False)


_SCATTERS = " ".join(
    f"scatter.{overload} scatter_.{overload} scatter.{overload}_out"
    for overload in ("src", "value", "reduce", "value_reduce")
)
_REPEATS = BoundsRule(
    "repeat_interleave",
    _repeats,
    _valid_repeats,
    keywords=(("output_size", None),),
)
_SEGMENTS = BoundsRule(
    "segment_reduce",
    _segments,
    _valid_segments,
    keywords=(("lengths", None), ("offsets", None), ("axis", 0)),
)

# cross_entropy arrives here as nll_loss, and one_hot as scatter.
RULES: dict[str, BoundsRule] = {
    **_each("embedding embedding_renorm_", BoundsRule("embedding", _rows(1, 0))),
    **_each(
        "_embedding_bag _embedding_bag_forward_only",
        BoundsRule("embedding_bag", _bags, _valid_bags),
    ),
    **_each("nll_loss_forward nll_loss2d_forward", BoundsRule("nll_loss", _labels(0))),
    **_each("index.Tensor index.Tensor_out", BoundsRule("indexing", _subscripts)),
    "_index_put_impl_": BoundsRule("index_put", _subscripts),
    **_each("index_select index_select.out", BoundsRule("index_select", _along_dim)),
    **_each("index_add index_add_ index_add.out", BoundsRule("index_add", _along_dim)),
    **_each("index_copy index_copy_ index_copy.out", BoundsRule("index_copy", _along_dim)),
    **_each("index_reduce index_reduce_ index_reduce.out", BoundsRule("index_reduce", _along_dim)),
    **_each("index_fill_.int_Scalar", BoundsRule("index_fill", _along_dim_from_either_end)),
    **_each("take take.out", BoundsRule("take", _flat)),
    **_each("put_", BoundsRule("put", _flat)),
    **_each("gather gather.out", BoundsRule("gather", _along_dim)),
    **_each(_SCATTERS, BoundsRule("scatter", _along_dim)),
    **_each("scatter_add scatter_add_ scatter_add.out", BoundsRule("scatter_add", _along_dim)),
    **_each(
        "scatter_reduce.two scatter_reduce_.two scatter_reduce.two_out",
        BoundsRule("scatter_reduce", _along_dim),
    ),
    **_each("binary_cross_entropy", BoundsRule("binary_cross_entropy", _probabilities_and_targets)),
    **_each("multinomial multinomial.out", BoundsRule("multinomial", _weights, _positive_weights)),
    **_each("masked_scatter_", BoundsRule("masked_scatter", _selected, _padded_source)),
    **_each("_assert_async _assert_async.msg", BoundsRule("assert", _true, _always_true)),
    "bernoulli_.Tensor": BoundsRule("bernoulli", _probabilities),
    "poisson": BoundsRule("poisson", _rates),
    "repeat_interleave.Tensor": _REPEATS,
    "segment_reduce": _SEGMENTS,
    "multi_margin_loss": BoundsRule("multi_margin_loss", _margin_labels(0)),
    **_each("max_unpool2d max_unpool3d", BoundsRule("max_unpool", _unpooled)),
    "multi_margin_loss_backward": _backward(_margin_labels(1)),
    "_segment_reduce_backward": BoundsRule(
        "backward",
        lambda args: _segments(args[2:]),
        _valid_segments_backward,
        False,
        _SEGMENTS.keywords,
    ),
    "embedding_dense_backward": _backward(_rows(1, 2)),
    "_embedding_bag_dense_backward": _backward(_rows(1, 5)),
    "_embedding_bag_per_sample_weights_backward": _backward(_rows(2, 1)),
    **_each("nll_loss_backward nll_loss2d_backward", _backward(_labels(1))),
}
"""This maps each operator that asserts to its rule."""
CALLERS = {
    **dict.fromkeys(("index_put", "index_put_", "_unsafe_index_put"), "_index_put_impl_"),
    "index_fill.int_Scalar": "index_fill_.int_Scalar",
    "masked_scatter": "masked_scatter_",
    "put": "put_",
}
"""This maps each operator that calls one in `RULES`, unseen by dispatch modes, to its callee."""
