"""Two runs with one seed end with other weights (Lightning).

Mixup draws from a generator that no seed reaches. This one needs no GPU.
"""

import argparse

import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_syncguard import SyncGuard


class Regressor(pl.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.head = nn.Linear(64, 1)
        self.generator = np.random.default_rng(0) if fixed else None

    def training_step(self, batch, batch_idx):
        share = np.random.default_rng(self.generator).beta(2, 2)
        inputs, targets = (share * each + (1 - share) * each.flip(0) for each in batch)
        return nn.functional.mse_loss(self.head(inputs), targets)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def main(fixed):
    pl.seed_everything(0)
    loader = DataLoader(TensorDataset(torch.randn(512, 64), torch.randn(512, 1)), batch_size=32)
    trainer = pl.Trainer(devices=1, max_epochs=1, deterministic=True, callbacks=[SyncGuard()])
    trainer.fit(Regressor(fixed), loader)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="run the corrected program")
    main(parser.parse_args().fixed)
