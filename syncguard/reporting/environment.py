"""This module describes where a run took place: its versions, host, GPU and SLURM job."""

from __future__ import annotations

import contextlib
import os
import platform
import sys

from syncguard.version import __version__

_PACKAGES = ("torch", "lightning", "pytorch_lightning", "ignite")


def describe() -> dict[str, object]:
    """Return the versions, the host and any SLURM job, with no import and no CUDA call."""
    versions = {"python": platform.python_version(), "syncguard": __version__}
    for name in _PACKAGES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    run: dict[str, object] = {"versions": versions, "host": platform.node()}
    if job := os.environ.get("SLURM_JOB_ID"):
        run["slurm_job"] = job
    return run


def gpu_name() -> str:
    """Return the name of the current GPU, or "" if CUDA has not started.

    This calls CUDA, so it must not be used during a crash or a hang.
    """
    torch = sys.modules.get("torch")
    with contextlib.suppress(Exception):
        if torch is not None and torch.cuda.is_initialized():
            return str(torch.cuda.get_device_name())
    return ""
