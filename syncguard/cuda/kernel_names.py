"""Tells from a kernel's name who wrote it, which decides what may be assumed about it."""

from __future__ import annotations

import enum
import functools
import re


class Maker(enum.Enum):
    """A `Maker` is the author of a kernel. Its value matches the mangled names of its kernels.

    The first maker that matches counts.
    """

    TORCH = (
        r"^_ZN2at|N2at6native|^_ZN(14at_cuda_detail|3cub|6thrust)|softmax_warp_"
        r"|pytorch_flash|PyTorchMemEff|cudnn.*sdpa"
    )
    """These are torch's own kernels, and the attention kernels that it calls."""
    INDUCTOR = r"^triton_((poi|red|per|tem|for)_|$)"
    NCCL = r"nccl"
    MATH_LIBRARY = (
        r"cublas|cudnn|xmma|^nvjet|cutlass_\d\d_|^(maxwell|volta|turing|ampere|hopper)_"
        r"|^_Z\d+(\wgemm_largek|batch_gemm_kernel|RNN_)|implicit_convolve|^_ZN8internal24region_"
    )
    """The operands of cuBLAS and cuDNN are dense, and start where their pointers say."""
    CUSTOM = ""
    """Nothing is known of such a kernel. It may even wait for a flag that a later launch sets."""


@functools.lru_cache(maxsize=16384)
def maker_of(name: str) -> Maker:
    return next(maker for maker in Maker if re.search(maker.value, name))
