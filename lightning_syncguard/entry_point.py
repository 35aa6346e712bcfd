"""Lightning calls this for every Trainer, with no error handling, so it imports nothing early."""

import os
import sys


def callbacks() -> list[object]:
    if os.environ.get("SYNCGUARD", "").strip().lower() in ("", "off", "0", "false"):
        return []
    try:
        from lightning_syncguard.automatic import AutomaticSyncGuard

        return [AutomaticSyncGuard()]
    except Exception as error:
        print(f"[syncguard] not started: {error}", file=sys.stderr)
        return []
