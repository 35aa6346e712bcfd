"""Finds activation checkpointing whose recomputed forward pass differs from the first."""

from __future__ import annotations

import functools
import pickle
import random
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import set_checkpoint_early_stop

from syncguard.base import stacks, torch_private
from syncguard.base.process import own_work
from syncguard.detectors.causes.experiments import CauseAnalysis, experiment
from syncguard.detectors.causes.tape import Mark, OperatorCall, Root, Tape, TapeComparison, Why
from syncguard.findings import Finding
from syncguard.replay.recorder import TraceRecorder
from syncguard.runtime.detector import CheckContext
from syncguard.state import digest

_SAMPLE = 1024
_ROUNDING, _HALF_ROUNDING = 1e-3, 3e-2
"""A block's results may be this far apart, as a share of their size, from rounding alone.

The second limit is for 16-bit floats. Both are well above one rounding, which a block's later
layers can amplify: it is better to miss a small mismatch than to blame a healthy block.
"""
_PASS_IT_IN = "Compute that value outside the checkpointed function, and pass it as an argument."
_DRAW_OUTSIDE = (
    "Compute that value outside the checkpointed function and pass it as an argument, or if it is "
    "random, draw it with torch."
)
_REASONS = {
    Why.ARGUMENTS: ("Python hands it other values", _PASS_IT_IN),
    Why.PATH: (
        "Python computes one of its inputs in another way",
        "Leave what the function branches on, such as train() or eval(), as it was until the "
        "backward pass is over, or pass it as an argument.",
    ),
    Why.DRAWS: (
        "it draws other random numbers",
        "Leave preserve_rng_state on, and draw from torch's default generator: checkpointing "
        "does not restore a torch.Generator of your own.",
    ),
    Why.INPUT: (
        "one of its inputs has changed since the first pass, or a custom kernel has made it anew",
        "Change that tensor only after the backward pass, or pass a copy of it as an argument.",
    ),
}


@dataclass
class _KeptTensor:
    """A `_KeptTensor` holds a sample of a tensor that a checkpointed function saved or returned."""

    sample: Mark
    tensor: weakref.ref[torch.Tensor]
    is_used: bool = False


@dataclass(eq=False)
class _Pass:
    """A `_Pass` is one run of a checkpointed function."""

    kept: list[_KeptTensor] = field(default_factory=list)
    entries: list[OperatorCall] = field(default_factory=list)
    generators: list[str] = field(default_factory=list)
    """These name the random generators, Python's or NumPy's, that the pass drew from. Checkpointing
    does not restore them.
    """
    is_rough: bool = False
    """The pass ran under autocast, so its float32 results may have been rounded to 16 bits."""


class _Region:
    """A `_Region` is one call of `checkpoint`, with its first pass and its recomputation."""

    def __init__(self) -> None:
        self.stack = stacks.capture()
        self.passes: list[_Pass] = []

    def differ(self, one: Mark, other: Mark) -> bool:
        """Return whether two samples are further apart than rounding explains."""
        if one is None or other is None or (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        is_rough = self.passes[0].is_rough or one.element_size() < 4
        rounding = (_HALF_ROUNDING if is_rough else _ROUNDING) if one.is_floating_point() else 0
        return _distance(one, other) > rounding

    def has_mismatch(self) -> bool:
        """Return whether the two passes kept different values for the backward pass.

        A buffer that both passes update, such as BatchNorm's, is kept as the same tensor.
        """
        pairs = zip(self.passes[0].kept, self.passes[1].kept, strict=False)
        return any(
            self.differ(first.sample, second.sample)
            for first, second in pairs
            if (first.is_used or second.is_used)
            and (first.tensor() is None or first.tensor() is not second.tensor())
        )


class _Regions:
    """`_Regions` samples the tensors that each checkpointed function saves or returns, per pass."""

    def __init__(self) -> None:
        self._all: list[_Region] = []
        self._running: list[_Pass] = []
        self._tapes: list[list[OperatorCall]] = []

    def recomputed(self) -> dict[int, _Region]:
        """Return the `checkpoint` calls that were recomputed, keyed by their order in the step."""
        return {index: each for index, each in enumerate(self._all) if len(each.passes) > 1}

    @contextmanager
    def sampling(self, _: TraceRecorder) -> Iterator[None]:
        """Sample the tensors of checkpointed functions during one replay, as its observer."""
        with torch_private.checkpoints_hooked(self._new_region, self._keep):
            yield

    @contextmanager
    def taping(self, recorder: TraceRecorder) -> Iterator[None]:
        """Sample the tensors of checkpointed functions during one replay, and tape operators.

        Early stopping is off, or a recomputation could end just before the operator that differs.
        """
        with ExitStack() as stack:
            stack.enter_context(self.sampling(recorder))
            stack.enter_context(set_checkpoint_early_stop(False))
            stack.enter_context(Tape(_sample, self._tapes).observing(recorder))
            yield

    def _new_region(self) -> Callable[[], Any]:
        self._all.append(region := _Region())
        return functools.partial(self._passing, region)

    @contextmanager
    def _passing(self, region: _Region) -> Iterator[None]:
        is_rough = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
        region.passes.append(one := _Pass(is_rough=is_rough))
        self._running.append(one)
        self._tapes.append(one.entries)
        before = _generators()
        try:
            yield
        finally:
            one.generators = [name for name, now in _generators().items() if now != before[name]]
            self._running.remove(one)
            self._tapes[:] = [each.entries for each in self._running]

    @torch_private.never_compiled
    @own_work
    def _keep(self, tensor: torch.Tensor) -> Callable[[], object]:
        """Sample a tensor for the running pass, and return a function that marks it as used."""
        if not self._running:
            return bool
        with torch_private.no_modes():  # selective checkpointing counts the operators it sees
            self._running[-1].kept.append(kept := _KeptTensor(_sample(tensor), weakref.ref(tensor)))
        return functools.partial(setattr, kept, "is_used", True)


@own_work
def _generators() -> dict[str, object]:
    numpys = pickle.dumps(np.random.get_state(legacy=False))
    return {"Python's": random.getstate(), "NumPy's": numpys}


def _sample(tensor: torch.Tensor) -> Mark:
    """Return a copy of evenly spaced elements of a tensor, the same ones for any memory layout."""
    if (values := digest.readable(tensor)) is None or values.is_complex():
        return None
    return values.reshape(-1)[:: values.numel() // _SAMPLE | 1].clone()


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    ours, theirs = (each.cpu().double().nan_to_num(0, 0, 0) for each in (one, other))
    return float((ours - theirs).norm() / max(ours.norm(), theirs.norm(), 1e-30))


class RecomputationAnalysis(CauseAnalysis):
    """This analysis compares each checkpointed function's forward pass with its recomputation.

    One replay compares the tensors that the two passes save or return. Only if those differ does a
    second replay tape their operators.
    """

    name, part = "recomputation checks", "recomputation"
    subject = "recomputed forward passes"

    def has_reason(self, check: CheckContext) -> bool:
        return any(map(check.replayer.fence.has_run, torch_private.RECOMPUTING_CODE))

    def find(self, check: CheckContext) -> list[Finding]:
        sampled, taped = _Regions(), _Regions()
        experiment(check, sampled.sampling)
        suspects = {index for index, each in sampled.recomputed().items() if each.has_mismatch()}
        if not suspects:
            return []
        experiment(check, taped.taping)
        regions = (each for index, each in taped.recomputed().items() if index in suspects)
        return [found for each in regions if (found := _finding(check, each))]


def _finding(check: CheckContext, region: _Region) -> Finding | None:
    """Return the finding for the first recomputed operator that differs and affects a gradient.

    Return None if there is none. A difference that began as rounding does not count.
    """
    first, second = region.passes[:2]
    comparison = TapeComparison(first.entries, second.entries, region.differ)
    for entry in comparison.differing():
        if entry.needs_grad and (root := comparison.root_of(entry)).why is not Why.ITSELF:
            return _described(check, region, root)
    return None


def _described(check: CheckContext, region: _Region, root: Root) -> Finding:
    entry, twin = root.entry, root.twin
    reason, fix = _REASONS[root.why]
    message = (
        "Activation checkpointing recomputes other values than the forward pass made, so the "
        f"gradients are wrong.\nThe first operator to differ is {entry.name}: {reason}."
    )
    if (drawn := region.passes[0].generators) and root.why in (Why.ARGUMENTS, Why.PATH):
        message += (
            f"\nThe function draws from {' and '.join(drawn)} random numbers, and checkpointing "
            "restores only torch's."
        )
        fix = _DRAW_OUTSIDE
    evidence = {}
    if root.why is Why.ARGUMENTS and entry.numbers != twin.numbers:
        evidence["given"] = f"{twin.numbers}, and then {entry.numbers}"
    paths = check.replayer.snapshot.graph.layers
    sites = (
        twin.origin.site("differs", entry.name, paths),
        stacks.site_of("checkpointed", region.stack),
    )
    return Finding(
        kind="recompute-mismatch", message=message, fix=fix, sites=sites, evidence=evidence
    )
