"""This module holds the entry points that add a guard to a Trainer or Fabric under SYNCGUARD=on.

Lightning calls them for every Trainer and Fabric, and does not handle their errors. So they import
nothing until SYNCGUARD is on, and never raise.
"""

import os
import sys
from collections.abc import Callable
from typing import Any


def callbacks() -> list[object]:
    """Return the callbacks to add to a new Trainer."""
    return _if_asked_for(_for_a_trainer)


def fabric_callbacks() -> list[object]:
    """Return the callbacks to add to a new Fabric."""
    return _if_asked_for(FabricWatch)


def _if_asked_for(make: Callable[[], object]) -> list[object]:
    if os.environ.get("SYNCGUARD", "").strip().lower() in ("", "off", "0", "false"):
        return []
    try:
        return [make()]
    except Exception as error:
        print(f"[syncguard] not started: {error}", file=sys.stderr)
        return []


def _for_a_trainer() -> object:
    from lightning_syncguard.automatic import AutomaticSyncGuard
    from syncguard.options import from_flags

    return AutomaticSyncGuard(**from_flags())


class FabricWatch:
    """This callback starts a guard for Fabric's loop, in spawned ranks too, with its loggers."""

    def __init__(self) -> None:
        from syncguard import unwrapped

        unwrapped.start()

    def __reduce__(self) -> tuple[Any, ...]:
        return FabricWatch, ()

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        from syncguard import unwrapped

        unwrapped.start(fabric.loggers)
