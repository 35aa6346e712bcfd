"""A real finding, from a real Trainer and Engine, read back from the user's own logger."""

import importlib
import threading
import time

import pytest
import torch

from tests.reporting.readback import TensorBoardLog, WandbLog
from tests.reporting.test_command import run as report_command

HOSTS = ["lightning.pytorch", "pytorch_lightning", "ignite"]
STEPS = 6


class Refiller:
    """A loader whose thread keeps writing to the batch that it has handed over.

    The column that it writes has no effect on the loss, so guarded and plain runs can be compared.
    """

    def __init__(self, buggy):
        self.buggy = buggy

    def __len__(self):
        return STEPS

    def __iter__(self):
        generator = torch.Generator().manual_seed(0)
        for _ in range(STEPS):
            batch = torch.randn(8, 5, generator=generator)
            buffer, done = (batch if self.buggy else batch.clone()).numpy(), threading.Event()
            threading.Thread(target=refill, args=(buffer, done), daemon=True).start()
            try:
                yield batch
            finally:
                done.set()


def refill(buffer, done):
    while not done.wait(0.0005):
        buffer[:, -1] += 1


def loss_of(model, batch):
    time.sleep(0.01)  # gives the loader's thread its turn
    return model(batch[:, :-1]).square().mean()


def fit(host, backend, folder, guarded, buggy):
    import lightning_syncguard

    lightning = importlib.import_module(host)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            loss = loss_of(self.model, batch)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    loggers = lightning.loggers
    guard = lightning_syncguard.SyncGuard(every_n_steps=1, dirpath=folder / "syncguard")
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        log_every_n_steps=1,
        logger=(
            loggers.WandbLogger(save_dir=folder)
            if backend == "wandb"
            else loggers.TensorBoardLogger(folder, "", "")
        ),
        callbacks=[guard] if guarded else [],
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), Refiller(buggy))


def run_engine(backend, folder, guarded, buggy):
    from ignite.engine import Engine, Events
    from ignite.handlers import TensorboardLogger, WandBLogger

    import ignite_syncguard

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(engine, batch):
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        return {"loss": loss.item()}

    engine = Engine(step)
    logger = WandBLogger(dir=folder) if backend == "wandb" else TensorboardLogger(str(folder))
    with logger:
        logger.attach_output_handler(
            engine, Events.ITERATION_COMPLETED, tag="train", output_transform=lambda output: output
        )
        if guarded:
            guard = ignite_syncguard.SyncGuard(every_n_steps=1, dirpath=folder / "syncguard")
            guard.attach(engine, logger=logger)
        engine.run(Refiller(buggy))


def train(host, backend, folder, guarded, buggy=True):
    folder.mkdir()
    torch.manual_seed(0)
    if host == "ignite":
        run_engine(backend, folder, guarded, buggy)
    else:
        fit(host, backend, folder, guarded, buggy)
    if backend == "tensorboard":
        return TensorBoardLog(folder)
    importlib.import_module("wandb").finish()
    return WandbLog(folder)


@pytest.mark.parametrize("host", HOSTS)
def test_tensorboard(host, tmp_path):
    plain = train(host, "tensorboard", tmp_path / "plain", guarded=False)
    guarded = train(host, "tensorboard", tmp_path / "guarded", guarded=True)
    assert len(plain.scalars["train/loss" if host == "ignite" else "loss"]) == STEPS
    assert guarded.users_scalars() == plain.scalars
    ((_, text),) = guarded.texts["syncguard/batch-overwritten"]
    assert "while the step is using it" in text
    assert guarded.scalars["syncguard/findings"][-1][1] == 1
    assert guarded.scalars["syncguard/checks"][-1][1] == STEPS
    assert report_command(tmp_path / "guarded" / "syncguard") == 1


@pytest.mark.parametrize("host", HOSTS)
def test_wandb(host, offline_wandb, tmp_path):
    plain = train(host, "wandb", tmp_path / "plain", guarded=False)
    guarded = train(host, "wandb", tmp_path / "guarded", guarded=True)
    assert len(plain.users_rows()) == STEPS
    assert guarded.users_rows() == plain.users_rows()
    assert [row["kind"] for row in guarded.last_table()] == ["batch-overwritten"]
    (alert,) = guarded.alerts
    assert "batch-overwritten" in alert.title
    assert guarded.summary["syncguard/status"] == "findings"


@pytest.mark.parametrize("host", HOSTS)
def test_a_correct_run_on_the_cpu_logs_zeros_and_does_not_pass_as_checked(host, tmp_path):
    log = train(host, "tensorboard", tmp_path / "run", guarded=True, buggy=False)
    assert {value for _, value in log.scalars["syncguard/findings"]} == {0}
    assert "NO CUDA WORK WAS CHECKED" in log.texts["syncguard/summary"][-1][1]
    assert report_command(tmp_path / "run" / "syncguard") == 3
