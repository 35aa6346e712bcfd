"""This module holds every use of the private API of Lightning.

`tests/base/test_private_api_of_frameworks.py` fails when one of these names moves.
"""

from __future__ import annotations

import importlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

from syncguard.base.patching import patched
from syncguard.distributed.labels import labelling

TEARDOWN = "_teardown"
"""This method of a trainer moves the model back to the CPU at the end of a run."""
FETCHING_FILE = "loops/fetchers.py"
"""A loop that waits for its next batch has this file on its stack."""


def package_of(trainer: Any) -> Any:
    """Return `lightning.pytorch` or `pytorch_lightning`, whichever the trainer comes from."""
    owner = next(kind for kind in reversed(type(trainer).__mro__) if kind.__name__ == "Trainer")
    return importlib.import_module(owner.__module__.removesuffix(".trainer.trainer"))


def optimization_loops(trainer: Any) -> tuple[Any, Any]:
    """Return the loops of automatic and of manual optimization.

    Their `run` methods cover precision, accumulation, clipping and the optimizer's step.
    """
    epoch_loop = trainer.fit_loop.epoch_loop
    return epoch_loop.automatic_optimization, epoch_loop.manual_optimization


def after_batches(trainer: Any) -> dict[str, tuple[Any, str]]:
    """Return, for each loop, the object and the method that call the hooks of an epoch's end."""
    validates = trainer.state.fn == "validate"
    validation = trainer.validate_loop if validates else trainer.fit_loop.epoch_loop.val_loop
    return {
        "train": (trainer.fit_loop, "on_advance_end"),
        "validate": (validation, "on_run_end"),
        "test": (trainer.test_loop, "on_run_end"),
        "predict": (trainer.predict_loop, "on_run_end"),
    }


def labelling_logged_keys(trainer: Any) -> AbstractContextManager[None]:
    """Return a context manager that labels `self.log(sync_dist=True)` reductions by key.

    One function reduces all keys. The key is read from its caller, a method of that key's result.
    """

    def key_in(frame: FrameType) -> str:
        is_result = frame.f_code.co_filename.endswith("result.py")
        meta = getattr(frame.f_locals.get("self"), "meta", None) if is_result else None
        return str(getattr(meta, "name", ""))

    is_unified = package_of(trainer).__name__ == "lightning.pytorch"
    fabric = "lightning.fabric" if is_unified else "lightning_fabric"
    return labelling(
        importlib.import_module(f"{fabric}.utilities.distributed"), "_sync_ddp", key_in
    )


def state_of(trainer: Any) -> dict[str, object]:
    """Return the parts of the trainer that a step changes, and a rollback must restore."""
    automatic, manual = optimization_loops(trainer)
    return {
        "optimizers": trainer.optimizers,
        "strategy": vars(trainer.strategy),
        "results": trainer._results,
        "progress": (vars(automatic), vars(manual), trainer.state),
        "logging": vars(trainer._logger_connector),
    }


def logged(trainer: Any) -> dict[str, object]:
    """Return the latest value of each key that the running loop has logged."""
    found = {}
    results: dict[str, Any] = trainer._results or {}
    for metric in results.values():
        latest = metric._forward_cache
        found[f"logged {metric.meta.name}"] = metric.value if latest is None else latest
    return found


@contextmanager
def batch_replaced(trainer: Any, batch: Any) -> Iterator[None]:
    """Put a replay's batch in the trainer's results, which read its size, until the block ends."""
    if trainer._results is None:
        yield
    else:
        with patched(trainer._results, "batch", batch):
            yield


def position(trainer: Any) -> tuple[int, int, int]:
    """Return the global step, the training batch's index and the loggers' step."""
    loop = trainer.fit_loop.epoch_loop
    return loop.global_step, loop.batch_idx, loop._batches_that_stepped


def loader_iterator(trainer: Any) -> object:
    """Return the iterator of the running loop's loader, or None if there are several."""
    fetcher = getattr(trainer._active_loop, "_data_fetcher", None)
    combined = getattr(getattr(fetcher, "iterator", None), "_iterator", None)
    iterators = getattr(combined, "iterators", [])
    return iterators[0] if len(iterators) == 1 else None


def prefetched_batch(trainer: Any) -> object:
    """Return the batch that Lightning has fetched ahead from a loader with no length, if any."""
    batches = getattr(getattr(trainer._active_loop, "_data_fetcher", None), "batches", ())
    return batches[0][0] if batches else None


@contextmanager
def minimums_lifted(trainer: Any) -> Iterator[None]:
    """Unset `min_epochs` and `min_steps` in the block, so that `should_stop` acts at once."""
    fit_loop = trainer.fit_loop
    with patched(fit_loop, "min_epochs", None), patched(fit_loop.epoch_loop, "min_steps", None):
        yield


def starts_processes(trainer: Any) -> bool:
    """Return whether the trainer's strategy has a launcher that starts the ranks itself."""
    return hasattr(trainer.strategy.launcher, "procs")


def restore_signal_handlers(trainer: Any) -> None:
    trainer._signal_connector.teardown()


def precision_of(trainer: Any) -> str:
    return str(trainer.precision_plugin.precision)


def run_alone(trainer: Any, module: Any, optimizers: list[Any], loop: str, progress: Any) -> None:
    """Set up a new trainer with a module, optimizers and counters, so it can run a single step."""
    states = importlib.import_module(f"{package_of(trainer).__name__}.trainer.states")
    trainer.strategy.connect(module)
    module.trainer = trainer
    trainer.strategy.optimizers = optimizers
    automatic, manual = optimization_loops(trainer)
    trainer.fit_loop.epoch_progress.load_state_dict(progress["epochs"])
    automatic.optim_progress.load_state_dict(progress["automatic"])
    manual.optim_step_progress.load_state_dict(progress["manual"])
    trainer.state.fn = states.TrainerFn("fit" if loop == "train" else loop)
    trainer.state.stage = states.RunningStage(loop)
    trainer._data_connector.attach_datamodule(module, None)


def dummy_logger(package: Any) -> Any:
    """Return a logger that accepts every call and writes nothing."""
    return package.loggers.logger.DummyLogger()


def run_training_step(trainer: Any, batch: Any, rest: tuple[Any, ...]) -> Any:
    """Run a training step with its update. `rest` holds its arguments after the batch."""
    automatic, manual = optimization_loops(trainer)
    arguments = OrderedDict(enumerate((batch, *rest)))
    if trainer.lightning_module.automatic_optimization:
        batch_index = rest[0] if rest else 0
        return automatic.run(trainer.optimizers[0], batch_index, arguments)
    return manual.run(arguments)


def call_step(trainer: Any, hook: str, *args: Any) -> Any:
    """Call an evaluation step through the strategy, as the trainer's loop does."""
    call = importlib.import_module(f"{package_of(trainer).__name__}.trainer.call")
    return call._call_strategy_hook(trainer, hook, *args)


def announce_batch(trainer: Any, batch: Any) -> None:
    """Tell the trainer that a batch starts, which `self.log` needs."""
    trainer._logger_connector.on_batch_start(batch)


def progress_of(trainer: Any, global_step: int) -> dict[str, Any]:
    """Return the training loops' progress counters, with completed steps set to `global_step`.

    The rest of the loops' state is left out, since it may be on the GPU.
    """
    automatic, manual = optimization_loops(trainer)
    progress = {
        "epochs": trainer.fit_loop.epoch_progress.state_dict(),
        "automatic": automatic.optim_progress.state_dict(),
        "manual": manual.optim_step_progress.state_dict(),
    }
    for steps in (progress["automatic"]["optimizer"]["step"], progress["manual"]):
        steps["total"]["completed"] = global_step
    return progress
