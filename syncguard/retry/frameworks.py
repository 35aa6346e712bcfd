"""Makes Accelerate's and Fabric's objects anew in a retry, for one process on one device.

This is the only module that knows their internals. `tests/adapters/test_retries.py` fails when
those change.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from syncguard.retry import reducers
from syncguard.state.stop_types import descends_from

_FABRICS = ("lightning.fabric", "lightning_fabric")
_TRAINERS_DATA = ("train_dataset", "eval_dataset", "_eval_dataloaders", "callback_handler")


def reduce(value: Any) -> tuple[Any, ...] | None:
    """Return a `__reduce__` tuple for a Trainer, Accelerate or Fabric object, or else None."""
    kind: type = type(value)
    if descends_from(kind, "transformers.trainer.Trainer"):
        left_out = dict.fromkeys(_TRAINERS_DATA, reducers.Absorber())
        return reducers.from_attributes(value, vars(value) | left_out)
    if descends_from(kind, "accelerate.utils.operations.ConvertOutputsToFp32"):
        return kind, (value.model_forward,)
    if descends_from(kind, "accelerate.accelerator.Accelerator"):
        return _accelerator, (value.mixed_precision, value.gradient_accumulation_steps)
    if descends_from(kind, "accelerate.state.AcceleratorState"):
        return _accelerators_state, (value.mixed_precision,)
    if descends_from(kind, "accelerate.state.PartialState"):
        return _process_state, ()
    if descends_from(kind, "accelerate.state.GradientState"):
        return kind, ()
    for package in _FABRICS:
        if descends_from(kind, f"{package}.fabric.Fabric"):
            return _fabric, (package, value.strategy.precision.precision)
        if descends_from(kind, f"{package}.strategies.strategy.Strategy"):
            return _strategy, (package, value.precision.precision)
    return None


def _on_cpu() -> bool:
    return reducers.device.type == "cpu"


def _accelerator(precision: str, accumulation: int) -> Any:
    from accelerate import Accelerator

    accelerator = Accelerator(
        mixed_precision=precision, gradient_accumulation_steps=accumulation, cpu=_on_cpu()
    )
    if accelerator.scaler is not None:  # as the optimizer's own is
        accelerator.scaler = torch.amp.GradScaler(enabled=False)
    return accelerator


def _accelerators_state(precision: str) -> Any:
    from accelerate.state import AcceleratorState

    return AcceleratorState(precision, _on_cpu(), _from_accelerator=True)


def _process_state() -> Any:
    from accelerate import PartialState

    return PartialState(_on_cpu())


@functools.cache
def _fabric(package: str, precision: str) -> Any:
    environments = importlib.import_module(f"{package}.plugins.environments")
    return importlib.import_module(package).Fabric(
        accelerator=reducers.device.type,
        devices=1,
        precision=precision,
        plugins=[environments.LightningEnvironment()],  # joins no cluster
    )


def _strategy(package: str, precision: str) -> Any:
    return _fabric(package, precision).strategy
