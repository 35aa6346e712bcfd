"""Holds every use of Triton's private API, most of which concerns its profiler, Proton."""

from __future__ import annotations

import importlib
import os
import tempfile
from contextlib import suppress
from typing import Any

import wrapt

KERNEL_CLASS = "triton.runtime.jit.JITFunction"
"""`triton.jit` makes objects of this class."""
PROTON = "triton.profiler"
"""Proton is imported under this name."""
PROTON_STARTS = ("start", "activate", "activate_all")
"""These functions of `proton_library` may subscribe to CUPTI."""
PROTON_ENDS = ("finalize", "finalize_all")
"""These functions of `proton_library` end a profile."""
_CUPTI_FOLDER = "TRITON_CUPTI_LIB_PATH"
_folders: list[tempfile.TemporaryDirectory[str]] = []
"""These folders each hold a link to the copy of CUPTI that Proton is to load. They are kept until
the process ends, since Proton may first start at any time."""


def function_of(kernel: Any) -> Any:
    """Return the Python function that `triton.jit` made a kernel from."""
    return kernel.fn


def is_protons_copy(cupti: str) -> bool:
    """Return whether a file is the copy of CUPTI that Triton ships."""
    return "/triton/backends/" in cupti


def have_proton_load(cupti: str) -> None:
    """If Proton is ever imported, make it load the library `cupti` in place of its own copy."""

    def link(_: object) -> None:
        with suppress(OSError):
            _folders.append(tempfile.TemporaryDirectory(prefix="syncguard-cupti-"))
            os.symlink(cupti, os.path.join(_folders[-1].name, "libcupti.so"))
            os.environ[_CUPTI_FOLDER] = _folders[-1].name

    wrapt.register_post_import_hook(link, PROTON)


def proton_library() -> Any:
    """Return the native module whose functions start and end Proton, or None if there is none."""
    try:
        return importlib.import_module("triton._C.libproton").proton
    except ImportError:
        return None
