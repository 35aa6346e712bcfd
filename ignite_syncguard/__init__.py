"""SyncGuard for PyTorch-Ignite: `SyncGuard().attach(engine)`."""

import importlib.util

if importlib.util.find_spec("ignite") is None:
    raise ModuleNotFoundError(
        "ignite_syncguard needs PyTorch-Ignite: pip install 'syncguard[ignite]'", name="ignite"
    )

from ignite_syncguard.handler import SyncGuard
from ignite_syncguard.runner import SyncGuardEvents

__all__ = ["SyncGuard", "SyncGuardEvents"]
