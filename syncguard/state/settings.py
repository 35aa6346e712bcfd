"""Saves torch's global switches, which a step may flip and leave flipped."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from syncguard.state.containers import Opaque, StateHolder

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]


def _flag(owner: object, name: str) -> _Setting:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _determinism() -> tuple[bool, bool]:
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warns


_SETTINGS: tuple[_Setting, ...] = (
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_anomaly_enabled, torch.autograd.set_detect_anomaly),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (_determinism, lambda saved: torch.use_deterministic_algorithms(saved[0], warn_only=saved[1])),
    *(_flag(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    _flag(torch.backends.cudnn, "allow_tf32"),
)


def holders(on_gpu: bool) -> list[StateHolder]:
    """Return a holder for each switch, and with a GPU one for the current stream."""
    streams = [(torch.cuda.current_stream, torch.cuda.set_stream)] if on_gpu else []
    found = []
    for get, assign in (*_SETTINGS, *streams):
        with suppress(RuntimeError):  # torch refuses to read TF32 the old way once it was set anew
            found.append(_if_changed(get, assign))
    return found


def _if_changed(get: Callable[[], Any], assign: Callable[[Any], object]) -> StateHolder:
    def restore(saved: object) -> None:
        if get() != saved:
            assign(saved)

    return Opaque(get, restore)
