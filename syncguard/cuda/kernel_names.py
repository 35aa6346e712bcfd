"""Tells from a kernel's name which library it comes from, and whether it may cause a fault."""

from __future__ import annotations

import enum
import functools
import re

from syncguard.base import torch_private


class Maker(enum.Enum):
    """A `Maker` is the library that a kernel comes from.

    Each value is a regular expression for its kernels' mangled names. The first match counts.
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
    """These are cuBLAS's and cuDNN's kernels, whose dense operands start at their pointers."""
    CUSTOM = ""
    """These are all other kernels. Nothing is known of them, so one may even wait for a flag that a
    later launch sets."""


@functools.lru_cache(maxsize=16384)
def maker_of(name: str) -> Maker:
    return next(maker for maker in Maker if re.search(maker.value, name))


_FOLLOWS_INDICES = re.compile(
    r"(?i)(?<!with_)index(?!bounds)|gather|scatter|embedding|nll_?loss|cross_entropy|margin|multinomial|assert"
    r"|take_put|bernoulli_tensor|poisson|compute_cuda_kernel|repeat_interleave|segment|unpool"
    r"|compute_grad_weight|renorm_kernel|sparse"
)
_BRACKETED = re.compile(r"<[^<>]*>|\([^()]*\)")


def is_suspect(name: str) -> bool:
    """Return whether a kernel is of a kind that commonly causes GPU faults.

    Those are custom kernels, and those of torch and Inductor that follow indices or can assert.
    """
    if name.startswith("syncguard_"):  # a replay's delays launch such a kernel
        return False
    maker = maker_of(name)
    if maker is Maker.INDUCTOR and "_fused_" not in name:  # its name does not list its operators
        return True
    is_torchs = maker in (Maker.TORCH, Maker.INDUCTOR)
    return maker is Maker.CUSTOM or (is_torchs and bool(_FOLLOWS_INDICES.search(name)))


def short(name: str) -> str:
    """Return a kernel's name as its source has it, with no namespace, template or parameters."""
    plain, count = torch_private.demangled(name) if name.startswith("_Z") else name, 1
    while count:
        plain, count = _BRACKETED.subn("", plain)
    return plain.replace("::", " ").rpartition(" ")[2] or name
