"""Which of a library's frames matters, and which release of the library it belongs to."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import sys

# Work under these belongs to whoever called them.
_THIN = (
    *("torch/_tensor", "torch/cuda/", "torch/accelerator/", "torch/functional.py", "torch/nn/"),
    *("torch/_jit_internal.py", "torch/autograd/", "torch/utils/_contextlib.py"),
    "torch/amp/autocast_mode.py",
    *("torch/overrides.py", "torch/utils/checkpoint.py", "torch/_dynamo/", "torch/_functorch/"),
    *("torch/_inductor/", "torchinductor", "<frozen", "<eval_with_key", "/contextlib.py"),
)


def is_thin(file: str) -> bool:
    return any(part in file.replace(os.sep, "/") for part in _THIN)


@functools.lru_cache(maxsize=256)
def version_of(package: str, file: str) -> str:
    """Of the copy that holds this file, which need not be the one that pip knows. Or ""."""
    home, found, _ = file.rpartition(f"{os.sep}{package}{os.sep}")
    if not found:
        return ""
    module = getattr(sys.modules.get(package), "__dict__", {})
    is_loaded = str(module.get("__file__")).startswith(home + found)
    if is_loaded and isinstance(version := module.get("__version__"), str):
        return str(version)
    beside = importlib.metadata.distributions(name=package, path=[home])
    return next((each.version for each in beside), "")
