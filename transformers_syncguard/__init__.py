"""This package adds SyncGuard to Hugging Face's Trainer, with `SyncGuard().attach(trainer)`."""

import importlib.util

if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
    raise ModuleNotFoundError(
        "transformers_syncguard needs Transformers and Accelerate: "
        "pip install 'syncguard[transformers]'",
        name="transformers",
    )

from transformers_syncguard.attachment import SyncGuard

__all__ = ["SyncGuard"]
