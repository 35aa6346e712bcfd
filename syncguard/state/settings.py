"""Saves torch's global settings, such as grad mode, which a step may change and leave changed."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from syncguard.state.containers import Opaque, StateHolder

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]


def _flag(owner: object, name: str) -> _Setting:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _attention_kernel(name: str) -> _Setting:
    switches = vars(torch.backends.cuda)
    return switches[f"{name}_sdp_enabled"], switches[f"enable_{name}_sdp"]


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
    _flag(torch.backends.mkldnn, "enabled"),
    _flag(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    _flag(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    *map(_attention_kernel, ("flash", "mem_efficient", "math", "cudnn")),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),  # torch has no getter
)


def holders(on_gpu: bool) -> list[StateHolder]:
    """Return a `StateHolder` per global torch setting, and with `on_gpu` for the current stream."""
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
