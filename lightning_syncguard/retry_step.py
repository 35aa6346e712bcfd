"""This module runs one step of a LightningModule in a retry, under a trainer that never fits."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any

from lightning_syncguard import private
from syncguard.retry import reducers


@dataclass
class StandaloneStep:
    """A `StandaloneStep` is a callable that runs a Lightning step in a retry's process.

    Stored capsules hold the names of its fields.
    """

    package: str
    module: Any
    optimizers: list[Any]
    schedulers: list[Any]
    precision: str
    progress: dict[str, Any]
    loop: str
    hook: str
    rest: tuple[Any, ...]
    """The step gets these arguments after the batch."""
    fetches: bool
    """This is true if the step takes `dataloader_iter` in place of a batch."""

    @classmethod
    def of(
        cls, trainer: Any, loop: str, hook: str, number: int, rest: tuple[Any, ...], fetches: bool
    ) -> StandaloneStep:
        return cls(
            private.package_of(trainer).__name__,
            trainer.lightning_module,
            list(trainer.optimizers),
            list(trainer.lr_scheduler_configs),
            private.precision_of(trainer),
            private.progress_of(trainer, number),
            loop,
            hook,
            rest,
            fetches,
        )

    def __call__(self, batch: Any) -> Any:
        """Make a trainer for one device, and run the step under it on the loader's batch."""
        package = importlib.import_module(self.package)
        environments = importlib.import_module(f"{self.package}.plugins.environments")
        trainer = package.Trainer(
            accelerator=reducers.device.type,
            devices=1,
            precision=self.precision,
            plugins=[environments.LightningEnvironment()],  # joins no cluster
            logger=private.dummy_logger(package),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        private.run_alone(trainer, self.module, self.optimizers, self.loop, self.progress)
        trainer.strategy.lr_scheduler_configs = self.schedulers
        batch = iter([(batch, 0, 0)]) if self.fetches else trainer.strategy.batch_to_device(batch)
        private.announce_batch(trainer, batch)
        if self.loop != "train":
            return private.call_step(trainer, self.hook, batch, *self.rest)
        return private.run_training_step(trainer, batch, self.rest)
