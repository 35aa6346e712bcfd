"""This package writes to the user's own loggers, without importing any of them up front."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any

from syncguard.reporting.loggers import sinks
from syncguard.reporting.loggers.base import Sink
from syncguard.reporting.loggers.weights_and_biases import WandbSink, current_run


def _itself(logger: object) -> object:
    return logger


def _ignites_run(logger: Any) -> tuple[Any, str]:
    return logger.MlflowClient(), logger.active_run.info.run_id


def _accelerates_run(tracker: Any) -> tuple[Any, str]:
    from mlflow import MlflowClient

    return MlflowClient(), tracker.tracker.info.run_id


_EXPERIMENT, _TRACKER = attrgetter("experiment"), attrgetter("tracker")
_SINKS: dict[tuple[str, str], Callable[[Any], Sink]] = {
    ("lightning", "TensorBoardLogger"): partial(sinks.TensorBoardSink, _EXPERIMENT),
    ("lightning", "WandbLogger"): partial(WandbSink, _EXPERIMENT),
    ("lightning", "MLFlowLogger"): sinks.LightningMLflowSink,
    ("lightning", "CometLogger"): sinks.CometSink,
    ("lightning", "CSVLogger"): sinks.CSVSink,
    ("lightning", "Logger"): sinks.LightningSink,
    ("fabric", "TensorBoardLogger"): partial(sinks.TensorBoardSink, _EXPERIMENT),
    ("fabric", "CSVLogger"): sinks.CSVSink,
    ("fabric", "Logger"): sinks.LightningSink,
    ("ignite", "TensorboardLogger"): partial(sinks.TensorBoardSink, attrgetter("writer")),
    ("ignite", "WandBLogger"): partial(WandbSink, attrgetter("run")),
    ("ignite", "MLflowLogger"): partial(sinks.MLflowSink, _ignites_run),
    ("ignite", "ClearMLLogger"): partial(sinks.ClearMLSink, attrgetter("clearml_logger")),
    ("transformers", "TensorBoardCallback"): partial(
        sinks.TensorBoardSink, attrgetter("tb_writer")
    ),
    ("transformers", "WandbCallback"): partial(WandbSink, current_run),
    ("accelerate", "TensorBoardTracker"): partial(sinks.TensorBoardSink, _TRACKER),
    ("accelerate", "WandBTracker"): partial(WandbSink, _TRACKER),
    ("accelerate", "MLflowTracker"): partial(sinks.MLflowSink, _accelerates_run),
    ("torch", "SummaryWriter"): partial(sinks.TensorBoardSink, _itself),
    ("tensorboardX", "SummaryWriter"): partial(sinks.TensorBoardSink, _itself),
    ("wandb", "Run"): partial(WandbSink, _itself),
}
"""This maps a logger's package and class name to the maker of its sink."""
_ALIASES = {
    "lightning.fabric.": "fabric",
    "lightning_fabric.": "fabric",
    "pytorch_lightning.": "lightning",
}


def _package_of(kind: type) -> str:
    aliases = (new for old, new in _ALIASES.items() if kind.__module__.startswith(old))
    return next(aliases, kind.__module__.partition(".")[0])


def _sink_for(logger: object) -> Sink | None:
    """Return the sink for the nearest of a logger's classes that is known, or None."""
    keys = ((_package_of(kind), kind.__name__) for kind in type(logger).__mro__)
    return next((_SINKS[key](logger) for key in keys if key in _SINKS), None)


def is_supported_logger(obj: object) -> bool:
    return _sink_for(obj) is not None


def as_loggers(logger: Any) -> list[object]:
    """Return the `logger=` argument as a list, or raise TypeError for an unknown logger."""
    if logger is None:
        return []
    given = logger if isinstance(logger, list | tuple) else [logger]
    for candidate in given:
        if not is_supported_logger(candidate):
            raise TypeError(
                "SyncGuard: logger must be a Lightning or Fabric logger; Ignite's logger for "
                "TensorBoard, W&B, MLflow or ClearML; Accelerate's tracker for one of the first "
                f"three; a SummaryWriter or a wandb run. Got {type(candidate).__name__}."
            )
    return list(given)


def sinks_for(loggers: Iterable[object]) -> list[Sink]:
    """Return one sink for each distinct logger. Objects that are no known logger are left out."""
    once_each = {id(logger): logger for logger in loggers}.values()
    return [sink for sink in map(_sink_for, once_each) if sink is not None]
