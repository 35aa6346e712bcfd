"""Fails when a name that an adapter's `private.py` relies on moves."""

import inspect
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import transformers
from ignite.engine import Engine, Events
from ignite.metrics import Metric

from ignite_syncguard import private as ignite_private
from lightning_syncguard import private as lightning_private
from tests.cases import bert
from tests.harness import QUIET
from tests.processes import in_new_process
from transformers_syncguard import private as transformers_private


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
def test_lightning(package):
    __import__(f"{package.__name__}.demos.boring_classes")
    seen = {}

    class Model(package.demos.boring_classes.BoringModel):
        def training_step(self, batch, batch_idx):
            self.log("one", 1.0)
            for name in ("logged", "position", "loader_iterator"):
                seen[name] = getattr(lightning_private, name)(self.trainer)
            seen["batch"] = self.trainer._results.batch is batch
            return super().training_step(batch, batch_idx)

    trainer = package.Trainer(accelerator="cpu", max_steps=2, **QUIET)
    trainer.fit(Model())
    assert "DataLoaderIter" in type(seen.pop("loader_iterator")).__name__
    assert seen == {
        "logged": {"logged one": 1},
        "position": (1, 1, 1),
        "batch": True,
    }
    assert lightning_private.package_of(trainer) is package
    automatic, manual = (loop.run for loop in lightning_private.optimization_loops(trainer))
    assert list(inspect.signature(automatic).parameters) == ["optimizer", "batch_idx", "kwargs"]
    assert list(inspect.signature(manual).parameters) == ["kwargs"]
    assert callable(getattr(trainer, lightning_private.TEARDOWN))
    lightning_private.restore_signal_handlers(trainer)
    assert Path(package.__file__).parent.joinpath(lightning_private.FETCHING_FILE).exists()
    for loop, method in lightning_private.after_batches(trainer).values():
        assert callable(getattr(loop, method))
    assert lightning_private.precision_of(trainer) == "32-true"
    assert lightning_private.progress_of(trainer, 0)["epochs"]["total"]["started"] == 1
    assert lightning_private.dummy_logger(package).log_metrics({}) is None


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
def test_lightnings_minimums_and_launchers(package):
    trainer = package.Trainer(accelerator="cpu", min_epochs=2, min_steps=3, **QUIET)
    with lightning_private.minimums_lifted(trainer):
        assert trainer.min_epochs is trainer.min_steps is None
    assert not lightning_private.starts_processes(trainer)
    spawning = package.Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn", **QUIET)
    assert lightning_private.starts_processes(spawning)


def test_ignite():
    engine, calls = Engine(step := lambda engine, batch: None), []
    assert getattr(engine, ignite_private.STEP) is step
    with pytest.raises(KeyError):
        getattr(engine, ignite_private.ON_ERROR)(KeyError())
    engine.on(Events.STARTED)(lambda: calls.append(1))
    with ignite_private.handlers_muted(engine):
        engine.fire_event(Events.STARTED)
    assert not calls and ignite_private.knows_event(engine, Events.STARTED)
    assert ignite_private.loader_iterator(engine) is None
    engine.add_event_handler(Events.STARTED, calls.append, 2)
    ignite_private.put_first(engine, Events.STARTED)
    engine.fire_event(Events.STARTED)
    assert calls == [2, 1] and ignite_private.handler_count(engine, Events.STARTED) == 2
    assert ignite_private.handlers_arguments(engine) == [2]
    assert "name" in inspect.signature(Metric.completed).parameters


def trainers_names():
    trainer, seen = bert.trainer_for("cpu"), []

    class Stopping(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            seen.append(transformers_private.batches_per_epoch(trainer))
            assert transformers_private.stop_training(trainer)

    with transformers_private.as_first_callback(trainer, callback := Stopping()):
        assert transformers_private.callbacks_of(trainer)[0] is callback
        trainer.train()
        with transformers_private.callbacks_muted(trainer):
            trainer.callback_handler.on_step_end(trainer.args, trainer.state, trainer.control)
    assert seen == [bert.SIZE // bert.ROWS] and not transformers_private.stop_training(trainer)
    assert callback not in transformers_private.callbacks_of(trainer)


def test_transformers():
    in_new_process(trainers_names)  # Accelerate keeps global state
    assert hasattr(transformers.Trainer, transformers_private.FETCHING_FUNCTIONS[0])
    source = Path(inspect.getfile(transformers.Trainer)).read_text()
    clips_inline = "_grad_norm = self.accelerator.clip_grad_norm_(" in source
    assert clips_inline or "self._clip_grad_norm(model)" in source


def test_transformers_callbacks_that_upload_the_output_dir():
    integrations = transformers.integrations
    for name, variable in transformers_private.UPLOAD_SWITCHES.items():
        assert f'getenv("{variable}"' in inspect.getsource(getattr(integrations, name).setup)
    assert 'self._log_model == "all"' in inspect.getsource(integrations.DVCLiveCallback.on_save)
