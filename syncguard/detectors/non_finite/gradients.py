"""Notices a backward pass whose gradients are not finite, before an optimizer can apply them.

Most NaNs come back only with the weights of their own step, and the update destroys those. Python
can look at a gradient on the CPU without waiting, so this is for weights that are there.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import torch
from torch.utils.hooks import RemovableHandle

from syncguard.base import torch_private

_SMALL = 1 << 16
_MOST_PROBES, _WEIGHTS_A_PROBE = 4, 8
"""A deeper model can afford more reads, and needs them: a step may skip some of its layers."""


class GradientProbe:
    """A probe reads the gradients of a few small weights of each optimizer.

    The first is near the model's input, since the backward pass carries a NaN from wherever it
    began to all earlier layers.
    """

    def __init__(self, on_first_bad: Callable[[], object]) -> None:
        """Make a probe that calls `on_first_bad` in the backward pass when a gradient goes bad."""
        self._on_first_bad = on_first_bad
        self._weights: list[torch.Tensor] = []
        self._handles: list[RemovableHandle] = []
        self._bad: set[int] = set()
        self.seconds = 0.0
        """Reading gradients has taken this long since `start`."""

    def choose(self, optimizers: Iterable[list[torch.Tensor]]) -> None:
        """Choose the weights to read, given those that each optimizer trains."""
        self._weights = []
        if torch_private.compiles_autograd():  # it would compile again for replays, with no hook
            return
        for weights in optimizers:
            plain = (each for each in weights if type(each) is torch.nn.Parameter)
            small = (each for each in plain if each.is_cpu and each.numel() <= _SMALL)
            floats = [each for each in small if each.is_floating_point()]
            self._weights += floats[:: max(_WEIGHTS_A_PROBE, math.ceil(len(floats) / _MOST_PROBES))]

    def start(self) -> None:
        """Hook the weights for one real step, so that no replay meets the hook."""
        self.stop()
        self.seconds = 0.0
        for weight in self._weights:
            if weight.requires_grad and weight.is_cpu:
                self._handles.append(weight.register_post_accumulate_grad_hook(self._read))

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _read(self, weight: torch.Tensor) -> None:
        if not torch.compiler.is_compiling():  # compiled autograd traces hooks
            self._read_eagerly(weight)

    @torch_private.never_compiled
    def _read_eagerly(self, weight: torch.Tensor) -> None:
        if torch_private.is_profiling() or torch_private.is_under_a_dispatch_mode():
            return  # a profile, a trace or a count of operators is to hold none of the guard's
        with suppress(Exception):  # an error here would end the job's step
            started = time.perf_counter()
            is_finite = weight.grad is None or math.isfinite(weight.grad.detach().sum())
            self.seconds += time.perf_counter() - started
            if is_finite:
                self._bad.discard(id(weight))
                return
            is_first = not self._bad
            self._bad.add(id(weight))
            if is_first:
                self._on_first_bad()
