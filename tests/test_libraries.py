"""Jobs as people write them, with a loader's workers, a progress bar, TensorBoard and W&B.

Each is replayed at every due check, and ends as it would have without the guard.
"""

import os
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from ignite.engine import Engine, Events
from lightning.pytorch import loggers
from lightning.pytorch.demos.boring_classes import BoringModel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch._inductor import config as inductor_config
from torch.utils.data import DataLoader, TensorDataset

from tests.cases.words import word_tokenizer
from tests.expectations import quick_on_the_gpu, quick_under_ignite
from tests.harness import (
    DEVICES,
    FRAMEWORKS,
    GUARDS,
    QUIET,
    bugs,
    digest,
    generator_states,
    ignite_handlers,
    seed,
)
from tests.processes import in_new_process
from tests.variants import crossed

STEPS, EVERY = 8, 2


class Job(pl.LightningModule):
    """`loss_of` is all that Ignite's step needs."""

    needs = ()

    def data(self):
        return torch.randn(4 * STEPS, 16), torch.randint(3, (4 * STEPS,))

    def training_step(self, batch, batch_idx):
        loss = self.loss_of(*batch)
        self.log("loss", loss, prog_bar=True)
        self.loggers[0].experiment.add_scalar("direct", loss, self.global_step)
        self.loggers[1].experiment.log({"direct": loss})
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.01)

    def after_update(self):
        pass

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.after_update()

    def update(self, batch, optimizers):
        loss = self.loss_of(*batch)
        optimizers.zero_grad()
        loss.backward()
        optimizers.step()
        self.after_update()
        return loss.detach()


class Lora(Job):
    needs = ("transformers", "peft")

    def __init__(self):
        import peft
        import transformers

        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 50, "pad_token_id": 0}
        config = transformers.LlamaConfig(
            num_hidden_layers=2, num_attention_heads=2, num_labels=3, **sizes
        )
        config._attn_implementation = "eager"  # the fused backward pass is not deterministic
        model = transformers.LlamaForSequenceClassification(config)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        self.model = peft.get_peft_model(
            model, peft.LoraConfig("SEQ_CLS", lora_dropout=0.1)
        ).train()
        self.tokenizer = word_tokenizer(50)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def data(self):
        return torch.randint(1, 50, (4 * STEPS, 12)), torch.randint(3, (4 * STEPS,))

    def loss_of(self, tokens, labels):
        texts = self.tokenizer.batch_decode(tokens)
        options = {"padding": True, "truncation": True, "max_length": 10, "return_tensors": "pt"}
        tokens = self.tokenizer(texts, **options).to(tokens.device)["input_ids"]
        output = self.model(input_ids=tokens, labels=labels)
        return output.loss + 0 * self.accuracy(output.logits, labels)


class Averaged(Job):
    needs = ("timm",)

    def __init__(self):
        import timm.data
        import timm.loss
        import timm.utils

        super().__init__()
        self.model = timm.create_model("resnet10t", num_classes=3, drop_path_rate=0.1)
        self.ema = timm.utils.ModelEmaV3(self.model, decay=0.9)
        self.mixup = timm.data.Mixup(num_classes=3, cutmix_alpha=1.0)
        self.criterion = timm.loss.SoftTargetCrossEntropy()

    def data(self):
        return torch.randn(4 * STEPS, 3, 32, 32), torch.randint(3, (4 * STEPS,))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.parameters(), 0.01)

    def loss_of(self, images, labels):
        images, targets = self.mixup(images, labels)
        return self.criterion(self.model(images), targets)

    def after_update(self):
        self.ema.update(self.model)


class Gan(Job):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.Linear(32, 16))
        self.critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(16, 32)), nn.Linear(32, 1))

    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters()) for each in (self.critic, self.generator)]

    def update(self, batch, optimizers, backward=torch.Tensor.backward):
        fake = self.generator(torch.randn(4, 4, device=batch[0].device))
        losses = (
            lambda: (self.critic(fake.detach()) - self.critic(batch[0])).sigmoid().mean(),
            lambda: -self.critic(fake).sigmoid().mean(),
        )
        for optimizer, loss_of in zip(optimizers, losses, strict=True):
            optimizer.zero_grad()
            backward(loss := loss_of())
            optimizer.step()
        return loss.detach()

    def training_step(self, batch, batch_idx):
        self.log("loss", self.update(batch, self.optimizers(), self.manual_backward), prog_bar=True)


class Counting(nn.Sequential):
    def forward(self, inputs):
        self.sizes.append(1)
        self.sizes.pop(0)
        self.totals[0] += inputs.sum()
        return super().forward(inputs)


class Compiled(Job):
    def __init__(self):
        super().__init__()
        self.net = Counting(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 3))
        self.net.sizes, self.net.totals = [0] * 300, [0.0] * 300
        self.noise = np.random.default_rng(0)
        self.model = torch.compile(self.net, backend=os.environ["BACKEND"])

    def loss_of(self, inputs, labels):
        inputs = inputs + self.noise.random()
        return nn.functional.cross_entropy(self.model(inputs), labels) + self.net.totals[0] * 1e-3


def under_lightning(job, loader, device, guard, folder):
    board, run = loggers.TensorBoardLogger(folder), loggers.WandbLogger(save_dir=folder)
    pl.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=1,
        log_every_n_steps=1,
        logger=[board, run],
        callbacks=[guard] if guard else [],
    ).fit(job, loader)
    return board.log_dir, run.experiment


def under_ignite(job, loader, device, guard, folder):
    board, run = ignite_handlers.TensorboardLogger(folder), ignite_handlers.WandBLogger(dir=folder)
    optimizers = job.to(device).configure_optimizers()

    def step(engine, batch):
        loss = job.update([each.to(device, non_blocking=True) for each in batch], optimizers)
        board.writer.add_scalar("direct", loss, engine.state.iteration)
        run.log({"direct": loss})
        return {"loss": loss.item()}

    engine = Engine(step)
    ignite_handlers.ProgressBar().attach(engine, output_transform=dict)
    board.attach_output_handler(engine, Events.ITERATION_COMPLETED, "train", output_transform=dict)
    if guard:
        guard.attach(engine, logger=[board, run])
    engine.run(loader)
    board.close()
    return folder, run.run


def with_and_without(kind, framework, device):
    torch.backends.cudnn.deterministic = True
    inductor_config.triton.autotune_pointwise = False  # it goes by timings
    os.environ["BACKEND"] = "inductor" if device == "cuda" else "aot_eager"
    guard, ends = GUARDS[framework](every_n_steps=EVERY), []
    for name, each in (("guarded", guard), ("plain", None)):
        seed()
        torch.compiler.reset()
        job, folder = kind(), Path(name)
        folder.mkdir()
        rows = TensorDataset(*job.data())
        loader = DataLoader(
            rows,
            4,
            True,
            num_workers=2,
            pin_memory=device == "cuda",
            multiprocessing_context="fork",
        )
        runs = under_lightning if framework == "lightning" else under_ignite
        log_dir, run = runs(job, loader, device, each, folder)
        board = EventAccumulator(str(log_dir)).Reload()
        tags = sorted(tag for tag in board.Tags()["scalars"] if not tag.startswith("syncguard"))
        points = [[(point.step, point.value) for point in board.Scalars(tag)] for tag in tags]
        ends.append((digest((job.state_dict(), generator_states())), points, run.step))
        run.finish()
    return ends, guard.report


@quick_on_the_gpu
@quick_under_ignite
def test_compiled_job_is_replayed_at_every_check_and_unchanged(framework, device):
    test_job_is_replayed_at_every_check_and_unchanged(Compiled, framework, device)


@pytest.mark.parametrize("device", DEVICES)
@crossed(kind=[Lora, Averaged, Gan], framework=FRAMEWORKS)
def test_job_is_replayed_at_every_check_and_unchanged(kind, framework, device):
    for name in kind.needs:
        pytest.importorskip(name)
    (guarded, plain), report = in_new_process(with_and_without, kind, framework, device)
    assert guarded == plain and all(len(points) == STEPS for points in plain[1]) and plain[1]
    assert (report.checks, report.skipped) == (STEPS // EVERY, {}), report
    assert not bugs(report) and report.cuda_checked == (device == "cuda")


def watched_by_wandb():
    guard, steps = GUARDS["lightning"](every_n_steps=1), []
    for callbacks in ([guard], []):
        logger, model = loggers.WandbLogger(), BoringModel()
        logger.watch(model, log="all", log_freq=2, log_graph=False)
        options = {**QUIET, "logger": logger, "max_steps": 5, "limit_val_batches": 0}
        pl.Trainer(accelerator="cpu", callbacks=callbacks, **options).fit(model)
        logger.experiment.log({})
        counts = [
            cell.cell_contents
            for hook in model._forward_hooks.values()
            for cell in hook.__closure__
        ]
        steps.append((logger.experiment.step, [each for each in counts if type(each) is list]))
        logger.experiment.finish()
    return steps, guard.report


def test_model_that_wandb_watches_is_checked():
    (guarded, plain), report = in_new_process(watched_by_wandb)
    assert guarded == plain and plain[1] and report.checks == 5, report
