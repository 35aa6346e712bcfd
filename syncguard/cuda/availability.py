"""Explains why torch cannot use a GPU: there is none, torch lacks CUDA, or the driver is old."""

from __future__ import annotations

import torch

from syncguard.cuda import driver

NO_GPU = "there is no GPU"


def why_no_gpu() -> str:
    """Return why torch cannot use a GPU, or "" if it can."""
    return "" if torch.cuda.is_available() else reason(torch.version.cuda, driver.version())


def reason(built_for: str | None, supported: tuple[int, int] | None) -> str:
    """Return why torch cannot use a GPU, given its build and the driver.

    Args:
        built_for: Torch was built for this version of CUDA. It is None for a CPU build.
        supported: The driver supports CUDA up to this version. It is None if there is no driver.
    """
    if supported is None:
        return NO_GPU
    if built_for is None:
        return "this build of torch has no CUDA, though an NVIDIA driver is installed"
    if int(built_for.partition(".")[0]) <= supported[0]:
        return NO_GPU
    return (
        f"the NVIDIA driver is too old for this torch (it supports CUDA {supported[0]}."
        f"{supported[1]}, and torch was built for {built_for}: update the driver, or install a "
        "build for its CUDA)"
    )
