"""A DDP job hangs or aborts after its first validation (Lightning, two ranks on the CPU).

Only rank 0 logs a synced metric, so its reduction meets one of the checkpoint callback's.
"""

import argparse

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from lightning_syncguard import SyncGuard


class Autoencoder(pl.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.net, self.fixed = torch.nn.Linear(16, 16), fixed

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.mse_loss(self.net(batch), batch)

    validation_step = training_step

    def on_validation_epoch_end(self):
        if self.trainer.is_global_zero:
            size = self.net.weight.norm()
            self.log("weight_norm", size, sync_dist=not self.fixed, rank_zero_only=self.fixed)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def main(fixed):
    loader = DataLoader(torch.randn(256, 16), batch_size=8)
    trainer = pl.Trainer(
        accelerator="cpu", devices=2, max_epochs=2, num_sanity_val_steps=0, callbacks=[SyncGuard()]
    )
    trainer.fit(Autoencoder(fixed), loader, loader)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="run the corrected program")
    main(parser.parse_args().fixed)
