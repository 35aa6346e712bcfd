"""A moving average of the weights differs from run to run, though the weights do not (Lightning).

A callback updates it on a stream of its own, which does not wait for the optimizer.
"""

import argparse

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_syncguard import SyncGuard


class WeightAverage(pl.Callback):
    def __init__(self, fixed):
        self.fixed = fixed

    def on_train_start(self, trainer, module):
        self.averages = [each.detach().clone() for each in module.parameters()]
        self.stream = torch.cuda.Stream()
        self.stream.wait_stream(torch.cuda.current_stream())

    def on_before_optimizer_step(self, trainer, module, optimizer):
        torch.cuda.current_stream().wait_stream(self.stream)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if self.fixed:
            self.stream.wait_stream(torch.cuda.current_stream())
        with torch.no_grad(), torch.cuda.stream(self.stream):
            for average, weight in zip(self.averages, module.parameters(), strict=True):
                average.lerp_(weight, 0.01)


class Autoencoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(512, 64), nn.GELU(), nn.Linear(64, 512))

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch), batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def main(fixed):
    callbacks = [WeightAverage(fixed), SyncGuard()]
    trainer = pl.Trainer(devices=1, max_epochs=1, enable_checkpointing=False, callbacks=callbacks)
    trainer.fit(Autoencoder(), DataLoader(torch.randn(16 * 256, 512), batch_size=256))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="run the corrected program")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "This example needs a CUDA GPU. `syncguard demo` runs without one.\n")
    main(arguments.fixed)
