"""Reads the process's global random generators, library versions and settings for the journal."""

from __future__ import annotations

import ctypes
import os
import random
import zlib

import numpy as np
import torch

from syncguard.reporting import environment

_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "NCCL_ALGO", "PYTHONHASHSEED")
_MERSENNE_STATE_BYTES = 625 * 4


def generator_states() -> dict[str, int]:
    """Return a digest of each global random generator's state, without reading from the GPU."""
    states = {
        "torch's CPU generator": zlib.crc32(torch.get_rng_state().numpy().data),
        "Python's random": hash(random.getstate()[1]) & 0xFFFFFFFF,
        "numpy.random": _numpy_state(),
    }
    if torch.cuda.is_initialized():
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        state = hash((generator.initial_seed(), generator.get_offset()))
        states["torch's CUDA generator"] = state & 0xFFFFFFFF
    return states


def _numpy_state() -> int:
    """Return a digest of NumPy's global generator. `get_state` would take 50 times as long."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is np.random.MT19937:
        return zlib.crc32(ctypes.string_at(bits.ctypes.state_address, _MERSENNE_STATE_BYTES))
    return zlib.crc32(repr(bits.state).encode())


def settings(ranks: int) -> dict[str, str]:
    """Return the versions, hardware and settings that can change the same code's results."""
    versions: dict[str, object] = environment.describe()["versions"]  # type: ignore[assignment]
    found = {
        **{name: version for name, version in versions.items() if name != "syncguard"},
        "numpy": np.__version__,
        "CUDA": torch.version.cuda,
        "GPU": environment.gpu_name(),
        "CPU instructions": torch.backends.cpu.get_cpu_capability(),
        "CPU threads": torch.get_num_threads(),
        "ranks": ranks,
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
        "cudnn.deterministic": torch.backends.cudnn.deterministic,
        "float32 matmul precision": _matmul_precision(),
        "default dtype": torch.get_default_dtype(),
        "hash('x'), which orders sets": hash("x"),
        **{name: os.environ.get(name) for name in _VARIABLES},
    }
    return {
        name: ascii(str(value))[1:-1] for name, value in found.items() if value not in (None, "")
    }


def _matmul_precision() -> str:
    """Return torch's precision setting for float32 matrix products.

    `torch.get_float32_matmul_precision` is only the fallback, since it raises once torch 2.9's
    `fp32_precision` has been set.
    """
    newer = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return str(newer or torch.get_float32_matmul_precision())
