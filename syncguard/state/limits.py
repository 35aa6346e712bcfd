"""Where the walk stops. Classes are known by name, so that none has to be imported."""

from __future__ import annotations

import functools
import io

from syncguard import torch_private

_LOGGERS = (
    "lightning.fabric.loggers.logger.Logger",
    "lightning_fabric.loggers.logger.Logger",
    "lightning.fabric.loggers.csv_logs._ExperimentWriter",
    "lightning_fabric.loggers.csv_logs._ExperimentWriter",
    "ignite.handlers.base_logger.BaseLogger",
    "torch.utils.tensorboard.writer.SummaryWriter",
    "tensorboardX.writer.SummaryWriter",
    "wandb.sdk.wandb_run.Run",
    "tqdm.std.tqdm",
)
_QUEUES = ("queue.Queue", "multiprocessing.queues.Queue", "multiprocessing.queues.SimpleQueue")
_SIGNALS = (
    "threading.Event",
    "threading.Thread",
    "threading.Condition",
    "threading.Semaphore",
    "concurrent.futures._base.Future",
    "multiprocessing.synchronize.Event",
    "multiprocessing.synchronize.SemLock",
    "torch.Event",
    "torch.distributed.distributed_c10d.Work",
)
_OUTSIDE_CLASSES = (
    "torch.utils.data.dataloader.DataLoader",
    "lightning.pytorch.utilities.combined_loader.CombinedLoader",
    "pytorch_lightning.utilities.combined_loader.CombinedLoader",
    "rich.progress.Progress",
    "torch.fx.graph.Graph",
    "torch.cuda.graphs.CUDAGraph",
    "torch.distributed.device_mesh.DeviceMesh",
    "torch.distributed.tensor._dtensor_spec.DTensorSpec",
)
_OUTSIDE_PACKAGES = (
    *("asyncio", "concurrent", "multiprocessing", "threading", "subprocess", "socket", "ssl"),
    *("logging", "tempfile", "pathlib", "enum", "typing", "inspect", "re", "sqlite3", "http"),
    *("IPython", "ipykernel", "zmq", "matplotlib", "rich", "urllib3", "requests", "fsspec"),
    *("wandb", "tensorboard", "mlflow", "comet_ml", "neptune", "clearml", "triton", "_pytest"),
    *("torch.profiler", "torch.autograd.profiler", "torch.distributed.distributed_c10d"),
    *("syncguard", "lightning_syncguard", "ignite_syncguard"),
    *torch_private.COMPILER_PACKAGES,
)
_FRAMEWORK_ROOTS = (
    "lightning.pytorch.trainer.trainer.Trainer",
    "pytorch_lightning.trainer.trainer.Trainer",
    "lightning.fabric.fabric.Fabric",
    "lightning_fabric.fabric.Fabric",
    "ignite.engine.engine.Engine",
)
_FRAMEWORK_PARTS = tuple(
    f"{package}.{part}"
    for package in ("lightning.pytorch", "pytorch_lightning")
    for part in ("loops.loop._Loop", "strategies.strategy.Strategy", "profilers.profiler.Profiler")
)


@functools.lru_cache(maxsize=4096)
def _lineage(kind: type) -> frozenset[str]:
    return frozenset(f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__)


def descends_from(kind: type, *names: str) -> bool:
    return not _lineage(kind).isdisjoint(names)


def in_packages(module: object, packages: tuple[str, ...]) -> bool:
    name = f"{module}."
    is_inside = name.startswith(tuple(f"{package}." for package in packages))
    return is_inside and not name.startswith("syncguard.demo.")


def is_logger(kind: type) -> bool:
    return descends_from(kind, *_LOGGERS)


def is_queue(kind: type) -> bool:
    return descends_from(kind, *_QUEUES)


def is_signal(kind: type) -> bool:
    """Something that code can wait on."""
    return descends_from(kind, *_SIGNALS)


def is_framework(kind: type) -> bool:
    return descends_from(kind, *_FRAMEWORK_ROOTS)


def is_outside(kind: type) -> bool:
    """Files, loaders, other threads' machinery and the like: never saved, never looked into."""
    return (
        issubclass(kind, io.IOBase)
        or descends_from(kind, *_OUTSIDE_CLASSES, *_FRAMEWORK_PARTS)
        or in_packages(kind.__module__, _OUTSIDE_PACKAGES)
    )
