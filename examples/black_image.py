"""The loss turns NaN in the middle of an epoch, and stays so (Lightning).

One image of 4,096 is black, so standardizing it divides by zero. This one needs no GPU.
"""

import argparse

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_syncguard import SyncGuard


class Standardize(nn.Module):
    def __init__(self, epsilon):
        super().__init__()
        self.epsilon = epsilon

    def forward(self, images):
        return images / (images.std(1, keepdim=True) + self.epsilon)


class Classifier(pl.LightningModule):
    def __init__(self, epsilon):
        super().__init__()
        self.standardize, self.head = Standardize(epsilon), nn.Linear(256, 10)

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return nn.functional.cross_entropy(self.head(self.standardize(images)), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def main(fixed):
    images, labels = torch.rand(4096, 256), torch.randint(10, (4096,))
    images[3214] = 0
    loader = DataLoader(TensorDataset(images, labels), batch_size=32, shuffle=True)
    trainer = pl.Trainer(devices=1, max_epochs=1, callbacks=[SyncGuard()])
    trainer.fit(Classifier(1e-6 if fixed else 0.0), loader)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="run the corrected program")
    main(parser.parse_args().fixed)
