"""Jobs on a shuffled dataset in which one sample is bad, or whose weights go bad by themselves."""

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
from ignite.engine import Engine
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.harness import QUIET, seed

BAD, SIZE, ROWS, WIDTH = 321, 768, 16, 32


class Images(Dataset):
    def __init__(self, spoil=None):
        self.spoil = spoil

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        image = torch.rand(WIDTH, generator=torch.Generator().manual_seed(index))
        return self.spoil(image, index % 10) if self.spoil and index == BAD else (image, index % 10)


def black(image, label):
    return image * 0, label


def damaged(image, label):
    return image.index_fill(0, torch.tensor([4]), torch.nan), label


def mislabelled(image, label):
    return image, 10


class Standardize(nn.Module):
    def forward(self, images):
        return images / images.std(1, keepdim=True)  # culprit


class Length(nn.Module):
    """Finite for a black image, but its slope there is not."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, images):
        return images + (images * self.gain).square().sum(1, keepdim=True).sqrt()  # culprit


class Attention(nn.Module):
    """A black image is masked everywhere."""

    def forward(self, images):
        scores = images.masked_fill(images < 0.2, float("-inf"))
        return images * scores.softmax(1)  # culprit


class Classifier(pl.LightningModule):
    def __init__(self, first=nn.Identity, lr=0.01, loss=F.cross_entropy):
        super().__init__()
        self.first, self.lr, self.loss = first(), lr, loss
        self.body = nn.Sequential(nn.Linear(WIDTH, 16), nn.Linear(16, 10))

    def forward(self, batch):
        return self.loss(self.body(self.first(batch[0])), batch[1])

    def training_step(self, batch, batch_idx):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def squared_error(scores, labels):
    return F.mse_loss(scores[:, 0], labels.float())


def binary(scores, labels):
    return F.binary_cross_entropy(scores[:, 0].sigmoid(), (labels > 4).float())


def train(framework, guard, device, make, spoil=None, workers=0, accumulate=1):
    """Returns the model."""
    seed()
    model, loader = make(), DataLoader(Images(spoil), ROWS, shuffle=True, num_workers=workers)
    if framework == "lightning":
        options = {"accumulate_grad_batches": accumulate, "callbacks": [guard] if guard else []}
        pl.Trainer(accelerator=device, devices=1, max_epochs=1, **options, **QUIET).fit(
            model, loader
        )
        return model
    optimizer = model.to(device).configure_optimizers()

    def step(batch):
        loss = model([each.to(device) for each in batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item() if framework == "ignite" else None

    if framework == "ignite":
        engine = Engine(lambda engine, batch: step(batch))
        if guard:
            guard.attach(engine)
        engine.run(loader)
        return model
    with guard or torch.enable_grad():
        guarded = guard.wrap(step) if guard else step
        for batch in loader:
            guarded(batch)
    return model


class Saturates(pl.LightningModule):
    """Its own cross-entropy is sound until the model has learnt enough for a sigmoid to reach 1."""

    def __init__(self, fixed=False):
        super().__init__()
        self.fixed = fixed
        self.body = nn.Sequential(nn.Linear(WIDTH, 64), nn.BatchNorm1d(64), nn.Linear(64, 1))

    def forward(self, batch):
        scores = self.body(batch[0])[:, 0]
        labels = (scores > 0).float()  # it trains on its own guesses
        if self.fixed:
            return F.binary_cross_entropy_with_logits(scores, labels)
        p = scores.sigmoid()
        return -(labels * p.log() + (1 - labels) * (1 - p).log()).mean()  # culprit

    def training_step(self, batch, batch_idx):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class NativeScale(nn.Module):
    """It fills its output with none of torch's operators, as a Triton kernel does."""

    def forward(self, images):
        scaled = torch.empty_like(images)  # culprit
        with np.errstate(invalid="ignore"):
            np.divide(images.numpy(), images.numpy().max(1, keepdims=True), out=scaled.numpy())
        return scaled


class Guarded(nn.Module):
    """`where` keeps a black image's NaN out of the loss, but not out of the gradients."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, images):
        excess = (images * self.gain).sum(1, keepdim=True) - 1
        return images + torch.where(excess > 0, excess.sqrt(), 0)  # culprit


def likelihood(scores, labels):
    """It raises a ValueError at a NaN, so the step never returns a bad loss."""
    # The first use of torch.compile turns validation off by default, for the whole process.
    classes = torch.distributions.Categorical(logits=scores, validate_args=True)
    return -classes.log_prob(labels).mean()
