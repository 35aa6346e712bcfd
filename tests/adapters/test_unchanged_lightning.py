"""A job that is checked on every step ends as it would have without the guard."""

import contextlib
import io
import logging
from collections import Counter

import lightning.pytorch as pl
import pytorch_lightning
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_syncguard import SyncGuard
from tests.harness import QUIET, bugs, digest, generator_states, seed
from tests.variants import each_device_of

STEPS = 5


def loader(shuffle=False):
    rng = torch.Generator().manual_seed(1)
    data = torch.randn(STEPS * 8, 8, generator=rng), torch.randint(3, (STEPS * 8,), generator=rng)
    return DataLoader(TensorDataset(*data), batch_size=8, shuffle=shuffle)


def module_class(package):
    class Classifier(package.LightningModule):
        make_optimizer = staticmethod(lambda parameters: torch.optim.AdamW(parameters, lr=0.01))

        def __init__(self):
            super().__init__()
            first = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 16))
            self.net = nn.Sequential(first, nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 3))
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
            self.losses = torchmetrics.CatMetric()
            self.seen, self.history = 0, []

        def loss(self, batch, name):
            scores = self.net(batch[0] + torch.rand_like(batch[0]))
            loss = nn.functional.cross_entropy(scores, batch[1])
            self.seen += 1
            self.history.append(loss.detach())
            self.losses.update(loss.detach())
            self.accuracy(scores, batch[1])
            self.log(f"{name}_loss", loss, on_step=True, on_epoch=True)
            self.log(f"{name}_accuracy", self.accuracy, on_epoch=True)
            self.logger.log_metrics({"direct": loss.item()}, self.global_step)
            print("loss", loss.item())
            logging.getLogger("user").warning("seen %d", self.seen)
            return loss

        def training_step(self, batch, batch_idx):
            return self.loss(batch, "train")

        def validation_step(self, batch, batch_idx):
            return self.loss(batch, "val")

        def test_step(self, batch, batch_idx):
            return self.loss(batch, "test")

        def predict_step(self, batch, batch_idx):
            self.seen += 1
            return self.net(batch[0]) + torch.rand((), device=self.device)

        def configure_optimizers(self):
            optimizer = self.make_optimizer(self.parameters())
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return Classifier


Classifier = module_class(pl)


class Quasi(Classifier):
    make_optimizer = staticmethod(lambda parameters: torch.optim.LBFGS(parameters, max_iter=2))


class Fused(Classifier):
    make_optimizer = staticmethod(lambda parameters: torch.optim.AdamW(parameters, fused=True))


class GraphBuiltBeforeTheStep(Classifier):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(8))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return (batch[0] * self.gain).tanh(), batch[1]

    def on_train_batch_start(self, batch, batch_idx):
        self.penalty = self.gain.square().sum().sqrt()

    def training_step(self, batch, batch_idx):
        return self.loss(batch, "train") + self.penalty


class TwoOptimizers(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.critic = nn.Linear(8, 1)

    def training_step(self, batch, batch_idx):
        losses = (lambda: self.loss(batch, "train"), lambda: self.critic(batch[0]).square().mean())
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward(loss())
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first = torch.optim.Adam(self.net.parameters())
        second = torch.optim.SGD(self.critic.parameters(), 0.1, momentum=0.9)
        return [first, second], [torch.optim.lr_scheduler.StepLR(first, 1, 0.9)]


def spies(package):
    class Rows(package.loggers.Logger):
        name, version = "rows", 0

        def __init__(self):
            self.rows = []

        def log_metrics(self, metrics, step=None):
            if "syncguard/checks" not in metrics:
                self.rows.append((step, dict(metrics)))

        def log_hyperparams(self, params):
            pass

    calls = Counter()
    hooks = [n for n in dir(package.Callback) if n.startswith("on_") and "checkpoint" not in n]
    counting = {n: lambda *_, name=n, **__: calls.update([name]) for n in hooks}
    return Rows(), type("Counting", (package.Callback,), counting)(), calls


def job(kind, device, guard, options, caplog, package=pl):
    seed()
    caplog.clear()
    module, (logger, counting, calls) = kind(), spies(package)
    if options.pop("scaler", False):
        scaler = torch.amp.GradScaler(device, growth_interval=2)
        options["plugins"] = [package.plugins.MixedPrecision("16-mixed", device, scaler)]
    trainer = package.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=2,
        log_every_n_steps=1,
        profiler="simple",
        callbacks=[counting, *filter(None, [guard])],
        **{**QUIET, "logger": logger, "num_sanity_val_steps": 1, **options},
    )
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        trainer.fit(module, loader(shuffle=True), loader())
        trainer.save_checkpoint("end.ckpt")
        profiled = {k: len(v) for k, v in trainer.profiler.recorded_durations.items()}
        tested = trainer.test(module, loader(), verbose=False)
        predicted = trainer.predict(module, loader())
    checkpoint = torch.load("end.ckpt", weights_only=False)
    del checkpoint["callbacks"]
    parts = {
        **checkpoint,
        "generators": generator_states(),
        "rows": logger.rows,
        "calls": sorted(calls.items()),
        "profiled": {k: n for k, n in profiled.items() if "SyncGuard" not in k},
        "attributes": (module.seen, module.history, module.losses.compute()),
        "printed": (printed.getvalue(), [r.message for r in caplog.records if r.name == "user"]),
        "results": (tested, predicted),
    }
    return {name: digest(part) for name, part in parts.items()}


SETUPS = {
    "plain": (Classifier, {}),
    "accumulation and clipping": (
        Classifier,
        {"accumulate_grad_batches": 4, "gradient_clip_val": 1},
    ),
    "bf16": (Classifier, {"precision": "bf16-mixed"}),
    "scaler and accumulation": (Classifier, {"scaler": True, "accumulate_grad_batches": 2}),
    "fused": (Fused, {}),
    "lbfgs": (Quasi, {}),
    "graph built before the step": (GraphBuiltBeforeTheStep, {}),
    "manual": (TwoOptimizers, {}),
    "manual with a scaler": (TwoOptimizers, {"scaler": True}),
}


@each_device_of(
    "setup",
    SETUPS,
    quick_on_the_gpu=["bf16", "scaler and accumulation", "fused"],
    full_on_the_cpu=["plain", "bf16", "fused", "manual"],
)
def test_job_is_unchanged(setup, device, caplog):
    kind, options = SETUPS[setup]
    guard = SyncGuard(every_n_steps=1)
    guarded = job(kind, device, guard, dict(options), caplog)
    assert guarded == job(kind, device, None, dict(options), caplog)
    assert not guard.report.skipped and not bugs(guard.report)
    assert guard.report.checks == 6 * STEPS


def test_job_is_unchanged_under_pytorch_lightning(caplog):
    kind, guard = module_class(pytorch_lightning), SyncGuard(every_n_steps=1)
    guarded = job(kind, "cpu", guard, {}, caplog, pytorch_lightning)
    assert guarded == job(kind, "cpu", None, {}, caplog, pytorch_lightning)
    assert guard.report.checks == 6 * STEPS
