"""Called for every Trainer and Fabric, with no error handling, so these import nothing early."""

import os
import sys
from collections.abc import Callable
from typing import Any


def callbacks() -> list[object]:
    return _if_asked_for(_for_a_trainer)


def fabric_callbacks() -> list[object]:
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
    """Starts the watch of Fabric's loop, in spawned ranks too, and hands it the loggers."""

    def __init__(self) -> None:
        from syncguard import unwrapped

        unwrapped.watch()

    def __reduce__(self) -> tuple[Any, ...]:
        return FabricWatch, ()

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        from syncguard import unwrapped

        unwrapped.watch(fabric.loggers)
