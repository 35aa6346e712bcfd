"""This package adds SyncGuard to a PyTorch-Ignite engine, with `SyncGuard().attach(engine)`."""

import importlib.util

if importlib.util.find_spec("ignite") is None:
    raise ModuleNotFoundError(
        "ignite_syncguard needs PyTorch-Ignite: pip install 'syncguard[ignite]'", name="ignite"
    )

from ignite_syncguard.adapter import SyncGuardEvents
from ignite_syncguard.handler import SyncGuard

__all__ = ["SyncGuard", "SyncGuardEvents"]
