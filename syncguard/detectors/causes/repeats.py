"""Runs each of torch's operators twice on the same inputs, and notes those whose results differ."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from syncguard.base import torch_private
from syncguard.base.process import own_work, replaying
from syncguard.cuda import dispatch
from syncguard.detectors.causes.operators import (
    Arguments,
    ExperimentMode,
    Keywords,
    OperatorOrigin,
    is_plain,
    tensors_of,
)
from syncguard.state import memory

_LEFT_ALONE = re.compile(
    r"_foreach|_fused|_amp|_assert|.*(rnn|lstm)|.*(_like|_copy)$|new_"
    r"|(copy_|fill_|zero_|clone|cat|stack|zeros|ones|full|arange|_local_scalar_dense)$"
)
"""This matches the operators that are not run twice. They only move values, or change state that
their schemas do not mention.
"""
_PURE_NAMESPACES = ("aten", "torchvision")
"""The operators of these libraries change nothing that their schemas do not mention."""
_UNWRITTEN_FROM = 0.1
"""This is the difference, as a share of the largest value, from which an output of an operator with
several outputs is ignored as never written. The order of a sum changes far less, and a higher limit
would blame operators for leftover bytes.
"""


class _Gap(NamedTuple):
    """A `_Gap` says how far two results of one operator are apart. It is read after the replay."""

    operator: str
    origin: OperatorOrigin
    largest_difference: torch.Tensor
    largest_value: torch.Tensor
    limit: float


class Repeats(ExperimentMode):
    """This mode runs operators twice, and measures how far the results are apart.

    Those of libraries other than torch and torchvision may have side effects, so they run once.
    """

    def __init__(self) -> None:
        super().__init__()
        self._gaps: list[_Gap] = []

    def call(self, operator: Any, args: Arguments, kwargs: Keywords) -> Any:
        if not (_can_vary(operator) and _are_dense(args, kwargs)):
            return operator(*args, **kwargs)
        if written := torch_private.written_by(operator, args, kwargs):
            # Both trials get copies, since a copy may have other strides.
            trials = [_on_copies(written, operator, args, kwargs) for _ in range(2)]
            self._compare(operator, *trials)
            return operator(*args, **kwargs)
        trial, result = operator(*args, **kwargs), operator(*args, **kwargs)
        self._compare(operator, trial, result)
        return result

    @own_work
    def _compare(self, operator: Any, trial: Any, result: Any) -> None:
        """Measure the gap between two results of an operator, with no sync.

        The later outputs of a forward operator are workspaces, and may have padding.
        """
        name = dispatch.name_of(operator)
        pairs = list(zip(tensors_of(trial), tensors_of(result), strict=True))
        limit = _UNWRITTEN_FROM if len(pairs) > 1 else math.inf
        for ours, theirs in pairs if "backward" in name else pairs[:1]:
            if is_plain(ours) and ours.is_floating_point() and ours.element_size() > 1:
                with replaying(False):  # these launches need not be intercepted
                    scale = torch.linalg.vector_norm(theirs, math.inf)
                    gap = torch.linalg.vector_norm(ours - theirs, math.inf)
                self._gaps.append(_Gap(name, self.origin(), gap, scale, limit))

    def varying(self) -> Iterator[tuple[str, OperatorOrigin, float]]:
        """Yield each output that differed, with the largest gap as a share of the largest value."""
        for gap in self._gaps:
            difference = gap.largest_difference.item()
            scale = gap.largest_value.item() if difference else 0
            if scale and 0 < difference / scale < gap.limit:
                yield gap.operator, gap.origin, difference / scale


def _are_dense(args: Arguments, kwargs: Keywords) -> bool:
    return all(map(memory.is_dense, tensors_of(*args, *kwargs.values())))


@functools.cache
def _can_vary(operator: Any) -> bool:
    """Return whether an operator is safe to run twice, and could then give another result."""
    name = dispatch.name_of(operator)
    if operator.namespace not in _PURE_NAMESPACES or torch.Tag.pointwise in operator.tags:
        return False
    draws = torch.Tag.nondeterministic_seeded in operator.tags and "backward" not in name
    is_left_alone = _LEFT_ALONE.match(name) and name != "index_copy"
    return dispatch.does_work(operator) and not (draws or is_left_alone)


def _on_copies(
    written: list[torch.Tensor], operator: Any, args: Arguments, kwargs: Keywords
) -> Any:
    """Run an operator with copies in place of the arguments that it writes to."""
    copies = {id(tensor): tensor.clone() for tensor in written}
    args, kwargs = torch_private.with_tensors((args, kwargs), lambda t: copies.get(id(t), t))
    return operator(*args, **kwargs)
