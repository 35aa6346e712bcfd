"""Lightning's habits: checkpoints, the CLI, entry points and folders."""

import sys
import textwrap
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_syncguard import SyncGuard
from syncguard.reporting.files import read_folder
from tests.cases.base import Case, Loader
from tests.cases.loaders import ThreadReusesHostBuffer
from tests.harness import QUIET, Module, bugs
from tests.processes import python

ON_CPU = {**QUIET, "accelerator": "cpu", "max_epochs": 1}
STATE_1 = {"format": 1, "checks": 7, "findings": 1, "noise": {"train": {"output['loss']": 0.002}}}


def test_default_options_check_early_and_after_a_resume():
    first = SyncGuard()
    trainer = pl.Trainer(callbacks=first, limit_train_batches=12, limit_val_batches=0, **ON_CPU)
    trainer.fit(BoringModel())
    trainer.save_checkpoint("end.ckpt")
    assert first.report.checks == 3
    state = torch.load("end.ckpt", weights_only=True)["callbacks"]["SyncGuard"]
    assert state == {"format": 1, "checks": 3, "findings": 0, "noise": {"train": {}}}
    assert b"syncguard" not in Path("end.ckpt").read_bytes()
    second, options = SyncGuard(), {**ON_CPU, "max_epochs": 2, "limit_val_batches": 0}
    trainer = pl.Trainer(callbacks=second, limit_train_batches=12, **options)
    trainer.fit(BoringModel(), ckpt_path="end.ckpt")
    assert (second.report.checks, second.state_dict()["checks"]) == (3, 6)


def test_state_of_format_1_loads_whole_and_others_are_refused():
    guard = SyncGuard()
    guard.load_state_dict(STATE_1)
    assert guard.state_dict() == STATE_1
    with pytest.raises(ValueError, match="has format 2"):
        guard.load_state_dict({**STATE_1, "format": 2})
    with pytest.raises(ValueError, match="damaged"):
        guard.load_state_dict({"format": 1})


def test_files_go_beside_the_trainers_logs(tmp_path):
    logger = pl.loggers.CSVLogger(tmp_path / "runs")
    pl.Trainer(callbacks=SyncGuard(), max_steps=2, **{**ON_CPU, "logger": logger}).fit(
        BoringModel()
    )
    assert read_folder(Path(logger.log_dir, "syncguard")).checks == 1
    pl.Trainer(callbacks=SyncGuard(), max_steps=2, **ON_CPU).fit(BoringModel())
    assert read_folder("syncguard_logs").checks == 1


def test_trainer_is_left_without_wrappers():
    trainer = pl.Trainer(callbacks=SyncGuard(every_n_steps=1), max_steps=2, **ON_CPU)
    trainer.fit(BoringModel())
    assert "run" not in vars(trainer.fit_loop.epoch_loop.automatic_optimization)
    assert not {"validation_step", "batch_to_device"} & set(vars(trainer.strategy))
    assert "save_checkpoint" not in vars(trainer)


class TakesTheIterator(Module):
    def training_step(self, dataloader_iter):
        batch, _, _ = next(dataloader_iter)
        return self.case(batch)


def test_dataloader_iter_is_not_replayed_but_its_loader_is_watched(capsys):
    guard, case = SyncGuard(every_n_steps=4), ThreadReusesHostBuffer()
    trainer = pl.Trainer(callbacks=guard, **ON_CPU)
    trainer.fit(TakesTheIterator(case), Loader(case, 24))
    assert "No train step will be replayed" in capsys.readouterr().err
    assert (guard.report.checks, trainer.global_step) == (0, 24)
    assert [each.kind for each in bugs(guard.report)] == ["batch-overwritten"]


def test_callbacks_forward_hook_is_rolled_back():
    class Collector(pl.Callback):
        def on_fit_start(self, trainer, module):
            self.outputs = []
            module.case.head.register_forward_hook(lambda *args: self.outputs.append(args[2]))

    collector, guard, case = Collector(), SyncGuard(every_n_steps=1), Case(rows=4)
    pl.Trainer(callbacks=[collector, guard], **ON_CPU).fit(Module(case), Loader(case, 3))
    assert len(collector.outputs) == guard.report.checks == 3


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
def test_cli_takes_the_options_from_yaml(package, monkeypatch):
    Path("config.yaml").write_text(
        textwrap.dedent("""
        trainer:
          accelerator: cpu
          logger: false
          callbacks:
            - class_path: lightning_syncguard.SyncGuard
              init_args: {every_n_steps: 3, ignore: [host-sync], dirpath: out, hang_timeout_s: null}
        """)
    )
    monkeypatch.setattr(sys, "argv", ["train"])
    __import__(f"{package.__name__}.cli"), __import__(f"{package.__name__}.demos.boring_classes")
    cli = LightningCLI if package is pl else package.cli.LightningCLI
    model = package.demos.boring_classes.BoringModel
    trainer = cli(model, run=False, args=["--config", "config.yaml"]).trainer
    (guard,) = [each for each in trainer.callbacks if isinstance(each, SyncGuard)]
    options = guard._monitor.options
    assert (options.every_n_steps, options.ignore, options.hang_timeout_s) == (
        3,
        ("host-sync",),
        None,
    )


TRAIN = """
    import sys
    import lightning.pytorch, pytorch_lightning
    for package in (lightning.pytorch, pytorch_lightning):
        __import__(package.__name__ + ".demos.boring_classes")
        trainer = package.Trainer(accelerator="cpu", max_steps=4, logger=False, callbacks={own})
        trainer.fit(package.demos.boring_classes.BoringModel())
        guards = [each for each in trainer.callbacks if "SyncGuard" in type(each).__name__]
        print("RESULT", [guard.report.checks for guard in guards], "syncguard" in sys.modules)
"""


@pytest.mark.parametrize(
    ("switch", "own", "expected"),
    [
        ("", "None", "RESULT [] False"),
        ("on", "None", "RESULT [1] True"),
        (
            "on",
            "[__import__('lightning_syncguard').SyncGuard(every_n_steps=1)]",
            "RESULT [4, 0] True",
        ),
    ],
)
def test_environment_variable_adds_the_callback(switch, own, expected):
    is_cold = not switch  # it must not import the guard
    assert python(TRAIN.format(own=own), is_cold, SYNCGUARD=switch).stdout.count(expected) == 2
