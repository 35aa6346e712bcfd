"""Notices a backward pass whose gradients are not finite, before an optimizer can apply them.

Most NaNs can be reproduced only with the weights of their own step, and the update destroys those.
Python can test a gradient on the CPU without waiting. On a GPU, a kernel tests the gradient, and
copies the weights if it is not finite.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from syncguard.base import torch_private
from syncguard.base.process import is_replaying
from syncguard.cuda import copy_on_nan, driver
from syncguard.cuda.native import set_own_work
from syncguard.state import host_memory, memory

_SMALL = 1 << 16
_MOST_PROBES, _WEIGHTS_A_PROBE = 4, 8
"""On the CPU, the gradient of one in every `_WEIGHTS_A_PROBE` small weights is read, up to
`_MOST_PROBES` for each optimizer. A deeper model can afford more reads, and needs them: a step may
skip some of its layers. On a GPU each read is a launch, so there an optimizer gets one.
"""


class GradientProbe:
    """A probe reads the gradients of a few small weights of each optimizer.

    The first is near the model's input, since the backward pass carries a NaN from wherever it
    began to all earlier layers.
    """

    def __init__(self, on_first_bad: Callable[[], object]) -> None:
        """Make a probe that calls `on_first_bad` as a gradient on the CPU goes bad."""
        self._on_first_bad = on_first_bad
        self._weights: list[torch.Tensor] = []
        self._is_listening = False
        self._bad: set[int] = set()
        self._serial, self._has_tried_gpu = 0, False
        self.gpu_copy: copy_on_nan.CopyOnNan | None = None
        """This is the host buffer that the GPU copies the weights to when a gradient stops being
        finite, or None if there is no such buffer.
        """
        self.seconds = 0.0
        """This is the time, in seconds, spent reading gradients since `start` was last called."""

    def choose(self, optimizers: list[list[torch.Tensor]], on_cpu: bool) -> None:
        """Choose the weights whose gradients are read, from each optimizer's list of weights."""
        self._weights = []
        if torch_private.compiles_autograd():  # it would compile again for replays, with no probe
            return
        plain = [list(filter(_is_plain, weights)) for weights in optimizers]
        if any(plain) and not (on_cpu or self._has_tried_gpu):
            self._has_tried_gpu, self.gpu_copy = True, _copy_of([*itertools.chain(*plain)])
        for weights in plain:
            small = [each for each in weights if each.is_cpu == on_cpu and each.numel() <= _SMALL]
            if on_cpu:
                stride = max(_WEIGHTS_A_PROBE, math.ceil(len(small) / _MOST_PROBES))
                self._weights += small[::stride]
            elif self.gpu_copy is not None and len(self._weights) < _MOST_PROBES:
                self._weights += small[:1]

    def start(self, serial: int) -> None:
        """Read gradients after each backward pass of one real step, and of no replay."""
        self._serial, self.seconds = serial, 0.0
        if self._weights and not self._is_listening:
            self._is_listening = True
            torch_private.after_backward.add(self._read)

    def stop(self) -> None:
        if self._is_listening:
            self._is_listening = False
            torch_private.after_backward.remove(self._read)

    @torch_private.never_compiled
    def _read(self) -> None:
        # A profile, a trace or a count of operators is to hold none of the guard's.
        if torch_private.is_profiling() or torch_private.is_under_a_dispatch_mode():
            return
        started, was_own = time.perf_counter(), set_own_work(True)
        try:
            has_gone_bad = not is_replaying() and self._look()
            self.seconds += time.perf_counter() - started
            if has_gone_bad:
                self._on_first_bad()
        except Exception:
            pass  # an error here would end the job's step
        finally:
            set_own_work(was_own)

    def _look(self) -> bool:
        """Test the chosen gradients, and return whether a CPU one has just become non-finite.

        The result is False if another was non-finite already. For a gradient on a GPU, this only
        launches the kernel that tests it.
        """
        has_gone_bad = False
        for probe, weight in enumerate(self._weights):
            if weight.is_cpu:
                has_gone_bad |= self._is_first_bad(weight)
            elif self.gpu_copy and (gradient := weight.grad) is not None and _has_no_gaps(gradient):
                self.gpu_copy.launch(gradient, probe, self._serial)
        return has_gone_bad

    def _is_first_bad(self, weight: torch.Tensor) -> bool:
        if weight.grad is None or math.isfinite(weight.grad.detach().sum()):
            self._bad.discard(id(weight))
            return False
        is_first = not self._bad
        self._bad.add(id(weight))
        return is_first

    def close(self, gpu_idle: bool) -> None:
        self.stop()
        copy, self.gpu_copy, self._has_tried_gpu, self._weights = self.gpu_copy, None, False, []
        if copy is not None:
            copy.close(gpu_idle)


def _is_plain(weight: torch.Tensor) -> bool:
    return type(weight) is torch.nn.Parameter and weight.is_floating_point()


def _has_no_gaps(tensor: torch.Tensor) -> bool:
    return memory.is_dense(tensor) and memory.has_memory(tensor) and memory.fills_extent(tensor)


def _copy_of(weights: list[torch.Tensor]) -> copy_on_nan.CopyOnNan | None:
    """Return a host buffer for the current GPU to copy its weights to on a NaN, or None."""
    device = torch.cuda.current_device()
    own = (each for each in weights if each.get_device() == device and _has_no_gaps(each))
    readable = list(filter(copy_on_nan.can_read, own))
    size = sum(each.nbytes for each in readable)
    if driver.available() and 0 < size <= copy_on_nan.MOST_BYTES and host_memory.has_room(size):
        with suppress(driver.DriverError, OSError):
            return copy_on_nan.CopyOnNan(readable)
    return None
