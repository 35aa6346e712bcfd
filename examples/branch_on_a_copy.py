"""`if low == high:` was slow, and a non-blocking copy made it fast and wrong (Lightning).

The branch reads the copy before it has arrived. The fix keeps the choice on the GPU.
"""

import argparse

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_syncguard import SyncGuard


class Autoencoder(pl.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.encoder, self.decoder = nn.Linear(512, 64), nn.Linear(64, 512)

    def training_step(self, batch, batch_idx):
        code = self.encoder(batch)
        spread = code.detach().max() - code.detach().min()
        if self.fixed:
            code = code / torch.where(spread > 0, spread, 1)
        else:
            varied = (spread > 0).to("cpu", non_blocking=True)
            if varied:
                code = code / spread
        return nn.functional.mse_loss(self.decoder(code), batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def main(fixed):
    trainer = pl.Trainer(
        devices=1, max_epochs=1, enable_checkpointing=False, callbacks=[SyncGuard()]
    )
    trainer.fit(Autoencoder(fixed), DataLoader(torch.randn(16 * 256, 512), batch_size=256))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="run the corrected program")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "This example needs a CUDA GPU. `syncguard demo` runs without one.\n")
    main(arguments.fixed)
