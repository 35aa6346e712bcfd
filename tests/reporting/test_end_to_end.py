"""A real finding, from a real Trainer and Engine, read back from the user's own logger."""

import csv
import importlib
import json
import threading
import time
from pathlib import Path

import fsspec
import pytest
import torch

import syncguard
from syncguard.cli import main
from tests.harness import ignite_handlers
from tests.processes import python
from tests.reporting.readback import (
    MLflowLog,
    TensorBoardLog,
    WandbLog,
    csv_rows,
    finish_wandb,
    served_by_tensorboard,
)
from tests.reporting.test_command import run as report_command
from tests.variants import crossed

HOSTS = ["lightning.pytorch", "pytorch_lightning", "ignite"]
STEPS = 6
CLEARML = {
    "project_name": "tests",
    "task_name": "run",
    "auto_connect_frameworks": {"detect_repository": False},  # which also looks for updates
    "auto_connect_streams": False,
    "auto_resource_monitoring": False,
}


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
    make_logger = {
        "tensorboard": lambda: loggers.TensorBoardLogger(folder, "", ""),
        "wandb": lambda: loggers.WandbLogger(save_dir=folder),
        "mlflow": lambda: loggers.MLFlowLogger(save_dir=str(folder)),
        "csv": lambda: loggers.CSVLogger(folder),
    }[backend]
    dirpath = None if backend == "mlflow" else f"{folder}-findings"
    guard = lightning_syncguard.SyncGuard(every_n_steps=1, dirpath=dirpath)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        log_every_n_steps=1,
        logger=make_logger(),
        callbacks=[guard] if guarded else [],
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), Refiller(buggy))


def run_engine(backend, folder, guarded, buggy):
    from ignite.engine import Engine, Events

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
    make_logger = {
        "tensorboard": lambda: ignite_handlers.TensorboardLogger(str(folder)),
        "wandb": lambda: ignite_handlers.WandBLogger(dir=folder),
        "mlflow": lambda: ignite_handlers.MLflowLogger(folder.as_uri()),
        "clearml": lambda: ignite_handlers.ClearMLLogger(**CLEARML),
    }[backend]
    with make_logger() as logger:
        logger.attach_output_handler(
            engine, Events.ITERATION_COMPLETED, tag="train", output_transform=lambda output: output
        )
        if guarded:
            guard = ignite_syncguard.SyncGuard(every_n_steps=1, dirpath=f"{folder}-findings")
            guard.attach(engine, logger=logger)
        engine.run(Refiller(buggy))


def train(host, backend, folder, guarded, buggy=True):
    if backend != "mlflow":  # which sets its store up only in a new folder
        folder.mkdir()
    torch.manual_seed(0)
    if host == "ignite":
        run_engine(backend, folder, guarded, buggy)
    else:
        fit(host, backend, folder, guarded, buggy)
    if backend == "wandb":
        finish_wandb()
    readers = {"tensorboard": TensorBoardLog, "wandb": WandbLog, "mlflow": MLflowLog}
    return readers.get(backend, csv_rows)(folder)


@crossed(host=HOSTS, backend=["tensorboard", "mlflow"])
def test_scalars_and_text(host, backend, tmp_path, caplog):
    plain = train(host, backend, tmp_path / "plain", guarded=False)
    guarded = train(host, backend, tmp_path / "guarded", guarded=True)
    assert len(plain.scalars[next(tag for tag in plain.scalars if "loss" in tag)]) == STEPS
    assert guarded.users_scalars() == plain.scalars
    ((_, text),) = guarded.texts["syncguard/batch-overwritten"]
    assert "while the step is using it" in text
    assert guarded.scalars["syncguard/findings"][-1][1] == 1
    assert guarded.scalars["syncguard/checks"][-1][1] == STEPS
    if backend == "mlflow" and host != "ignite":
        assert not (tmp_path / "guarded" / "syncguard").exists() and "Malformed" not in caplog.text
        assert report_command("syncguard_logs") == 1
    else:
        assert report_command(tmp_path / "guarded-findings") == 1


@pytest.mark.parametrize("host", HOSTS[:2])
def test_csv(host, tmp_path):
    plain = train(host, "csv", tmp_path / "plain", guarded=False)
    guarded = train(host, "csv", tmp_path / "guarded", guarded=True)
    assert guarded == plain and len(plain) == STEPS
    ours = csv_rows(tmp_path / "guarded", "syncguard.csv")
    assert (ours[-1]["syncguard/findings"], ours[-1]["syncguard/checks"]) == ("1", str(STEPS))


@pytest.mark.parametrize("root", ["logs", "memory://logs"])
def test_csv_rows_that_are_logged_with_no_step_keep_their_numbers(root):
    from lightning.pytorch.loggers import CSVLogger

    logger = CSVLogger(root)
    with syncguard.Guard(every_n_steps=1) as guard:
        step = guard.wrap(abs, logger=logger)
        for value in range(3):
            logger.log_metrics({"value": step(value)})
    logger.save()
    with fsspec.open(f"{logger.log_dir}/metrics.csv", "r") as file:
        assert file.read().split() == ["step,value", "0,0", "1,1", "2,2"]
    with fsspec.open(f"{logger.log_dir}/syncguard.csv", "r") as file:
        assert [row["syncguard/checks"] for row in csv.DictReader(file)] == ["1", "2", "3", "3"]


@pytest.mark.full
def test_clearml(tmp_path):
    code = """
        import pathlib, sys

        def stay_here(event, args):
            assert event not in ("socket.connect", "socket.getaddrinfo"), args

        sys.addaudithook(stay_here)
        from tests.reporting.test_end_to_end import run_engine
        run_engine("clearml", pathlib.Path("run"), guarded=True, buggy=True)
    """
    python(code, CLEARML_OFFLINE_MODE="1", CLEARML_CACHE_DIR=str(tmp_path))
    (run,) = (each.parent for each in tmp_path.glob("offline/*/task.json"))
    lines = (run / "metrics.jsonl").read_text().splitlines()
    points = [point for line in lines for point in json.loads(line)]
    ours = {p["variant"]: p["value"] for p in points if p["metric"] == "syncguard"}
    assert (ours["findings"], ours["checks"]) == (1, STEPS)
    assert [p["iter"] for p in points if p["metric"] == "train"] == list(range(1, STEPS + 1))
    assert "while the step is using it" in (run / "log.jsonl").read_text()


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
    assert report_command(tmp_path / "run-findings") == 3


@pytest.mark.parametrize("guards", [1, 2])
def test_tensorboard_serves_every_point_of_a_trainer_and_its_evaluator(guards, tmp_path):
    from ignite.engine import Engine, Events

    from ignite_syncguard import SyncGuard

    model, batches = torch.nn.Linear(4, 1), torch.ones(STEPS, 2, 4)
    trainer, evaluator = (Engine(lambda engine, batch: model(batch)) for _ in range(2))
    trainer.on(Events.EPOCH_COMPLETED)(lambda: evaluator.run(batches[:4]))
    made = [SyncGuard(every_n_steps=2) for _ in range(guards)]
    with ignite_handlers.TensorboardLogger(str(tmp_path)) as logger:
        made[0].attach(trainer, logger=logger)
        made[-1].attach(evaluator, logger=logger)
        trainer.run(batches, max_epochs=4)
    written = TensorBoardLog(tmp_path).scalars["syncguard/checks"]
    assert len(written) >= 12
    assert served_by_tensorboard(tmp_path, "syncguard/checks", len(written)) == written
    steps, checks = zip(*written, strict=True)
    assert list(checks) == sorted(checks) and checks[-1] == sum(g.report.checks for g in made)
    assert steps[-1] <= trainer.state.iteration + 2


def test_only_loops_with_one_name_are_numbered():
    with syncguard.Guard() as guard:
        for step in (torch.nn.Linear(2, 2), torch.nn.ReLU(), torch.nn.Linear(2, 2)):
            guard.wrap(step)(torch.ones(2))
    assert list(guard.report._coverage.iterations) == ["Linear", "ReLU", "Linear #2"]


def test_second_demo_has_a_folder_of_its_own(capsys):
    earlier = Path("demo", "broken")
    earlier.mkdir(parents=True)
    assert main(["demo", "--dirpath", "demo"]) == 0
    assert "syncguard report demo/run-2/broken" in capsys.readouterr().out
    assert not any(earlier.iterdir()) and main(["report", "demo/run-2/broken"]) == 1
