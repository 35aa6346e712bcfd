"""Runs each of torch's operators twice on the same inputs, and notes those whose results differ."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.base.process import own_work, replaying
from syncguard.cuda import dispatch
from syncguard.detectors.causes.operators import Arguments, Keywords, Place, Watching, is_plain
from syncguard.state import memory

_LEFT_ALONE = re.compile(
    r"_foreach|_fused|_amp|_assert|.*(rnn|lstm)|.*(_like|_copy)$|new_"
    r"|(copy_|fill_|zero_|clone|cat|stack|zeros|ones|full|arange|_local_scalar_dense)$"
)
"""These only move values, or change state that their schemas do not mention."""
_UNWRITTEN_FROM = 0.1
"""One of several outputs that differs by this much is one that the operator does not write."""


class Repeats(Watching):
    """Other libraries' operators may have side effects, so they run only once."""

    def __init__(self) -> None:
        super().__init__()
        self._gaps: list[tuple[str, Place, torch.Tensor, float]] = []

    def call(self, operator: Any, args: Arguments, kwargs: Keywords) -> Any:
        inputs = torch_private.tensors_in(args, kwargs)
        if not (_can_vary(operator) and all(map(memory.is_dense, inputs))):
            return operator(*args, **kwargs)
        trial = _on_copies(operator, args, kwargs)
        if torch_private.written_by(operator, args, kwargs):  # a copy may have other strides
            self._compare(operator, trial, _on_copies(operator, args, kwargs))
            return operator(*args, **kwargs)
        result = operator(*args, **kwargs)
        self._compare(operator, trial, result)
        return result

    @own_work
    def _compare(self, operator: Any, trial: Any, result: Any) -> None:
        """The later outputs of a forward operator are workspaces, and may have padding."""
        name = dispatch.name_of(operator)
        pairs = list(zip(*map(torch_private.tensors_in, (trial, result)), strict=True))
        limit = _UNWRITTEN_FROM if len(pairs) > 1 else math.inf
        for ours, theirs in pairs if "backward" in name else pairs[:1]:
            if is_plain(ours) and ours.is_floating_point() and ours.element_size() > 1:
                with replaying(False):  # these launches need not be intercepted
                    scale = torch.linalg.vector_norm(theirs, math.inf)
                    gap = torch.linalg.vector_norm(ours - theirs, math.inf).double() / scale
                self._gaps.append((name, self.place(), gap, limit))

    def varying(self) -> Iterator[tuple[str, Place, float]]:
        """Yield each output that differed, with the largest gap as a share of the largest value."""
        for name, place, gap, limit in self._gaps:
            if 0 < (share := gap.item()) < limit:
                yield name, place, share


def _can_vary(operator: Any) -> bool:
    name = dispatch.name_of(operator)
    if operator.namespace != "aten" or torch.Tag.pointwise in operator.tags:
        return False
    draws = torch.Tag.nondeterministic_seeded in operator.tags and "backward" not in name
    is_left_alone = _LEFT_ALONE.match(name) and name != "index_copy"
    return dispatch.does_work(operator) and not (draws or is_left_alone)


def _on_copies(operator: Any, args: Arguments, kwargs: Keywords) -> Any:
    copies = {id(each): each.clone() for each in torch_private.written_by(operator, args, kwargs)}
    args, kwargs = torch_private.with_tensors((args, kwargs), lambda t: copies.get(id(t), t))
    return operator(*args, **kwargs)
