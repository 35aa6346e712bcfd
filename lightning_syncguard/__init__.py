"""This package adds SyncGuard to Lightning, with `Trainer(callbacks=[SyncGuard()])`."""

import importlib.util
from typing import TYPE_CHECKING, Any

__all__ = ["SyncGuard"]

if not any(map(importlib.util.find_spec, ("lightning", "pytorch_lightning"))):
    raise ModuleNotFoundError(
        "lightning_syncguard needs Lightning: pip install 'syncguard[lightning]'", name="lightning"
    )

if TYPE_CHECKING:
    from lightning_syncguard.callback import SyncGuard
else:

    def __getattr__(name: str) -> Any:
        # Every Trainer imports this package for its entry point, wanted or not.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from lightning_syncguard.callback import SyncGuard

        return SyncGuard
