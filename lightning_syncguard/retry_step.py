"""Runs one step of a module in another process, under a trainer that never fits."""

from __future__ import annotations

import importlib
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from lightning_syncguard import private
from syncguard.retry import reducers


@dataclass
class StandaloneStep:
    package: str
    module: Any
    optimizers: list[Any]
    schedulers: list[Any]
    precision: str
    progress: dict[str, Any]
    loop: str
    hook: str
    rest: tuple[Any, ...]
    """The step's arguments after the batch."""
    fetches: bool
    """The step takes `dataloader_iter`."""

    @classmethod
    def of(
        cls, trainer: Any, loop: str, hook: str, rest: tuple[Any, ...], fetches: bool
    ) -> StandaloneStep:
        return cls(
            private.package_of(trainer).__name__,
            trainer.lightning_module,
            list(trainer.optimizers),
            list(trainer.lr_scheduler_configs),
            private.precision_of(trainer),
            private.progress_of(trainer),
            loop,
            hook,
            rest,
            fetches,
        )

    def __call__(self, batch: Any) -> Any:
        package = importlib.import_module(self.package)
        environments = importlib.import_module(f"{self.package}.plugins.environments")
        trainer = package.Trainer(
            accelerator=reducers.device.type,
            devices=1,
            precision=self.precision,
            plugins=[environments.LightningEnvironment()],  # joins no cluster
            logger=package.loggers.logger.DummyLogger(),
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
        automatic, manual = private.optimization_loops(trainer)
        arguments = OrderedDict(enumerate((batch, *self.rest)))
        if self.module.automatic_optimization:
            return automatic.run(trainer.optimizers[0], (*self.rest, 0)[0], arguments)
        return manual.run(arguments)
