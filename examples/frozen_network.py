"""A pass through a frozen network gives zeros unless a `print` comes first (Lightning).

A library operator works on a stream of its own and does not wait for its input.
"""

import argparse

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_syncguard import SyncGuard


@torch.library.custom_op("example::normalize", mutates_args=())
def normalize(poses: torch.Tensor, waits: bool) -> torch.Tensor:
    main, own = torch.cuda.current_stream(), torch.cuda.Stream()
    result = torch.empty_like(poses)
    if waits:
        own.wait_stream(main)
    with torch.cuda.stream(own):
        torch.tanh(poses, out=result)
    main.wait_stream(own)
    return result


class Student(pl.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.frozen = nn.Linear(512, 512).requires_grad_(False)
        self.head = nn.Linear(512, 512)

    def training_step(self, batch, batch_idx):
        poses = self.frozen(batch)
        target = normalize(poses, self.fixed)
        return nn.functional.mse_loss(self.head(batch), target)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.head.parameters())


def main(fixed):
    trainer = pl.Trainer(
        devices=1, max_epochs=1, enable_checkpointing=False, callbacks=[SyncGuard()]
    )
    trainer.fit(Student(fixed), DataLoader(torch.randn(16 * 256, 512), batch_size=256))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="run the corrected program")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "This example needs a CUDA GPU. `syncguard demo` runs without one.\n")
    main(arguments.fixed)
