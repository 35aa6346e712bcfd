"""This module defines the guard that SYNCGUARD=on and `syncguard run` add to every Trainer."""

from __future__ import annotations

from typing import Any

from lightning_syncguard.callback import SyncGuard


class AutomaticSyncGuard(SyncGuard):
    """An `AutomaticSyncGuard` adds nothing to checkpoints, and yields to a guard of the user's."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        guards = [callback for callback in trainer.callbacks if isinstance(callback, SyncGuard)]
        chosen = min(guards, key=lambda guard: isinstance(guard, AutomaticSyncGuard), default=self)
        if chosen is self:
            super().setup(trainer, pl_module, stage)
