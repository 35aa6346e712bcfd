"""What an assert's finding says of the sample, the layer, and the hook or handler."""

import sys
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator
from ignite.metrics import Loss

from syncguard.findings import BETWEEN_BATCHES
from tests.cases import bad_values
from tests.cases.bad_values import BAD, Classifier
from tests.expectations import each_framework, quick_under_lightning
from tests.harness import GUARDS, QUIET, bugs
from tests.processes import call, in_crashing_process
from tests.variants import crossed, full

pytestmark = [pytest.mark.gpu, pytest.mark.stalls]


def crashed(framework, job, **options):
    guard = GUARDS[framework](**options)
    with pytest.raises(RuntimeError):
        job(guard)
    (finding,) = bugs(guard.report)
    assert finding.kind == "device-assert"
    return finding


def on_bad_sample(framework, make, spoil, options):
    def job(guard):
        bad_values.train(framework, guard, "cuda", make, spoil, 2)

    return crashed(framework, job, **options)


@quick_under_lightning
def test_bad_label_names_its_sample(framework):
    options = {"retry_timeout_s": None}
    finding = in_crashing_process(
        on_bad_sample, framework, Classifier, bad_values.mislabelled, options
    )
    assert finding.evidence["dataset_indices"] == [BAD], finding


@pytest.mark.full
@each_framework
@pytest.mark.parametrize(
    ("first", "origin"), [(bad_values.Standardize, "forward"), (bad_values.Length, "backward")]
)
def test_nan_that_reaches_an_assert_is_traced(framework, first, origin):
    make = partial(Classifier, first, loss=bad_values.binary)
    finding = in_crashing_process(on_bad_sample, framework, make, bad_values.black, {})
    assert (finding.evidence.get("origin"), finding.evidence["dataset_indices"]) == (origin, [BAD])
    assert finding.sites[1].layer.endswith("first"), finding


def batches():
    ids = torch.randint(10, (12, 4))
    ids[7, 2] = 1234
    return torch.utils.data.DataLoader(ids)


def look_up(ids):
    torch.arange(10.0, device="cuda")[ids.cuda()]


class Looking(pl.LightningModule):
    def __init__(self, hook):
        super().__init__()
        self.layer, self.hook = torch.nn.Linear(4, 1), hook

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.hook == f"{self.trainer.state.stage.value} transfer":
            look_up(batch)
        return batch

    def on_train_batch_start(self, batch, batch_idx):
        if self.hook == "batch start":
            look_up(batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.hook == "batch end":
            look_up(batch)

    def on_train_epoch_end(self):
        if self.hook == "epoch end":
            look_up(torch.tensor([1234]))

    def training_step(self, batch, batch_idx):
        return self.layer(batch.float()).mean()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def in_a_hook(hook, breadcrumbs):
    def fit(guard):
        trainer = pl.Trainer(devices=1, max_epochs=1, callbacks=[guard], **QUIET)
        trainer.fit(Looking(hook), batches(), batches())

    return crashed("lightning", fit, retry_timeout_s=None, breadcrumbs=breadcrumbs)


def assert_blamed(finding, loop, batch_index):
    assert (finding.loop, finding.batch_index) == (loop, batch_index), finding
    if batch_index == BETWEEN_BATCHES:
        assert "batch_file" not in finding.evidence
    else:
        assert 1234 in torch.load(finding.evidence["batch_file"])["batch"]


@crossed(
    hook=[
        "train transfer",
        "batch end",
        "epoch end",
        full("validate transfer"),
        full("batch start"),
    ],
    breadcrumbs=[True, False],
)
def test_assert_in_a_hook_names_its_own_batch(hook, breadcrumbs):
    finding = in_crashing_process(in_a_hook, hook, breadcrumbs)
    loop = "validate" if "validate" in hook else "train"
    assert_blamed(finding, loop, BETWEEN_BATCHES if hook == "epoch end" else 7)


def in_a_handler(event):
    engine = Engine(lambda engine, batch: batch.cuda().sum())
    torch.cuda.init()
    is_per_batch = event != "EPOCH_COMPLETED"
    engine.on(Events[event])(lambda: look_up(engine.state.batch + 99 * (not is_per_batch)))
    run = lambda guard: guard.attach(engine) and engine.run(batches())  # noqa: E731
    return crashed("ignite", run, retry_timeout_s=None)


@pytest.mark.parametrize(
    ("event", "batch_index"),
    [
        ("ITERATION_STARTED", 7),
        full("ITERATION_COMPLETED", 7),
        ("EPOCH_COMPLETED", BETWEEN_BATCHES),
    ],
)
def test_assert_in_a_handler_names_its_own_batch(event, batch_index):
    assert_blamed(in_crashing_process(in_a_handler, event), "validate", batch_index)


def in_a_metric():
    model, loss = torch.nn.Linear(bad_values.WIDTH, 10).cuda(), Loss(torch.nn.CrossEntropyLoss())
    engine = create_supervised_evaluator(model, {"loss": loss}, "cuda")
    loader = torch.utils.data.DataLoader(bad_values.Images(bad_values.mislabelled), 32)
    run = lambda guard: guard.attach(engine) and engine.run(loader)  # noqa: E731
    return crashed("ignite", run, retry_timeout_s=None)


def test_assert_in_a_metric_names_the_metrics_line():
    finding = in_crashing_process(in_a_metric)
    assert finding.sites[0].library.file.endswith("ignite/metrics/loss.py"), finding
    assert finding.evidence["dataset_indices"] == [BAD]


@pytest.mark.full
def test_assert_is_explained_once_under_the_asynchronous_allocator():
    example = Path(__file__).parents[2] / "examples" / "bad_index.py"
    done = call(sys.executable, example, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert done.returncode and done.stderr.count("table(batch.cuda())") >= 1, done.stderr
    assert done.stderr.count("valid range") == 1, done.stderr
