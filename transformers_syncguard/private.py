"""This module holds every use of the Trainer's private or undocumented API.

`tests/base/test_private_api_of_frameworks.py` fails when one of these names moves.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from transformers.trainer_utils import has_length

from syncguard.base.patching import patched

FETCHING_FUNCTIONS = ("get_batch_samples", "__next__")
"""The training loop waits for its batches inside a function with one of these names."""
UPLOAD_SWITCHES = {
    "CometCallback": "COMET_LOG_ASSETS",
    "DagsHubCallback": "HF_DAGSHUB_LOG_ARTIFACTS",
}
"""Each of these callbacks uploads all of `output_dir` if its environment variable is true."""
_TRUE = ("1", "ON", "YES", "TRUE")


def callbacks_of(trainer: Any) -> list[Any]:
    """Return a copy of the list of the trainer's callbacks, which include its loggers."""
    return list(trainer.callback_handler.callbacks)


def callbacks_muted(trainer: Any) -> AbstractContextManager[object]:
    """Keep the trainer from calling any callback, until the block ends."""
    return patched(trainer.callback_handler, "callbacks", [])


@contextmanager
def as_first_callback(trainer: Any, callback: object) -> Iterator[None]:
    """Have the trainer call this callback before the others, until the block ends."""
    trainer.callback_handler.callbacks.insert(0, callback)
    try:
        yield
    finally:
        trainer.remove_callback(callback)


def batches_per_epoch(trainer: Any) -> int | None:
    """Return the length of the training loader, or None if it has none."""
    loader = trainer.callback_handler.train_dataloader
    return len(loader) if has_length(loader) else None


def stop_training(trainer: Any) -> bool:
    """Ask `train` to end after this step, and return whether it is running."""
    if trainer.is_in_train:
        trainer.control.should_training_stop = True
    return bool(trainer.is_in_train)


def clip_gradients(trainer: Any, model: Any) -> None:
    """Clip as the training loop does. Newer releases also handle gradients on several meshes."""
    if hasattr(trainer, "_clip_grad_norm"):
        trainer._clip_grad_norm(model)
    else:
        trainer.accelerator.clip_grad_norm_(model.parameters(), trainer.args.max_grad_norm)


def uploader_of_output_dir(trainer: Any) -> str:
    """Return the name of a callback that is set to upload all of `output_dir`, or ""."""
    for callback in callbacks_of(trainer):
        classes = {kind.__name__ for kind in type(callback).__mro__}
        if "DVCLiveCallback" in classes and getattr(callback, "_log_model", None) == "all":
            return "DVCLiveCallback"
        for name, variable in UPLOAD_SWITCHES.items():
            if name in classes and os.environ.get(variable, "").upper() in _TRUE:
                return name
    return ""
