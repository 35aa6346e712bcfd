"""A small BERT, as people train it under Hugging Face's Trainer, Accelerate and Fabric."""

import contextlib

import torch
import transformers
from torch.utils.data import DataLoader, Dataset

from tests.harness import seed

SIZE, ROWS, BAD, LABELS = 96, 4, 57, 3


class Sentences(Dataset):
    def __init__(self, bad_label=None, size=SIZE):
        self.bad_label, self.size = bad_label, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        ids = torch.randint(1, 99, (12,), generator=torch.Generator().manual_seed(index))
        is_bad = index == BAD and self.bad_label is not None
        return {"input_ids": ids, "labels": self.bad_label if is_bad else index % LABELS}


def bert():
    seed()
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 64, "num_labels": LABELS}
    config = transformers.BertConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    config._attn_implementation = "eager"  # the fused backward pass is not deterministic
    return transformers.BertForSequenceClassification(config)


def arguments(device, **changes):
    return {
        "output_dir": "out",
        "use_cpu": device == "cpu",
        "bf16": True,
        "per_device_train_batch_size": ROWS,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    } | changes


def trainer_for(device, data=None, kind=transformers.Trainer, **changes):
    settings = transformers.TrainingArguments(**arguments(device, **changes))
    data = Sentences() if data is None else data
    return kind(bert(), settings, train_dataset=data, eval_dataset=Sentences(size=32))


def under_the_trainer(guard, device, data):
    trainer = trainer_for(device, data)
    if guard:
        guard.attach(trainer)
    trainer.train()
    return trainer.model


def _loop(guard, step, loader, loggers):
    with guard or contextlib.nullcontext():
        step = guard.wrap(step, logger=loggers) if guard else step
        for batch in loader:
            step(batch)


def under_accelerate(guard, device, data, log_with=None):
    from accelerate import Accelerator

    accelerator = Accelerator(
        mixed_precision="bf16",
        gradient_accumulation_steps=2,
        cpu=device == "cpu",
        log_with=log_with,
        project_dir="out",
    )
    accelerator.init_trackers("run")
    optimizer = torch.optim.AdamW((model := bert()).parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
    model, optimizer, schedule, loader = accelerator.prepare(
        model, optimizer, schedule, DataLoader(data, ROWS, shuffle=True)
    )

    def step(batch):
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        accelerator.log({"loss": loss.item()}, step=schedule.scheduler._step_count)
        return loss

    _loop(guard, step, loader, accelerator.trackers)
    accelerator.end_training()
    return model


def under_fabric(guard, device, data, loggers=()):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator=device, devices=1, precision="bf16-mixed", loggers=list(loggers))
    fabric.launch()
    model, optimizer = fabric.setup(model := bert(), torch.optim.AdamW(model.parameters(), 1e-3))

    def step(batch):
        loss = model(**batch).loss
        optimizer.zero_grad()
        fabric.backward(loss)
        optimizer.step()
        fabric.log("loss", loss)
        return loss

    loader = fabric.setup_dataloaders(DataLoader(data, ROWS, shuffle=True))
    _loop(guard, step, loader, fabric.loggers)
    for logger in loggers:
        logger.finalize("success")
    return model
