"""Imports the compiled recorder, if the install could build it. Otherwise `native` is None."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING

_NAME = "syncguard.cuda._recorder"
IS_BUILT = importlib.util.find_spec(_NAME) is not None

if TYPE_CHECKING:
    from syncguard.cuda import _recorder as native
else:
    native = importlib.import_module(_NAME) if IS_BUILT else None

set_own_work: Callable[[bool], bool] = native.own_work if IS_BUILT else bool
"""This function sets whether this thread's CUDA calls count as the guard's own, and returns the
earlier setting."""
