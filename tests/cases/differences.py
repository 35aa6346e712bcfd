"""Results that vary or go wrong with no race. All but `Bilinear` run on any device."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.cases.base import WIDTH, Case


class Small(Case):
    hidden = 16

    def __init__(self, fixed=False, device="cpu"):
        super().__init__(fixed, rows=8)
        self.device = device


class Unseeded(Small):
    """Mixup draws from a generator that no seed reaches."""

    kind = "nondeterministic"

    def forward(self, batch):
        share = (np.random if self.fixed else np.random.default_rng()).beta(2, 2)  # culprit
        mixed = float(share) * batch[0] + float(1 - share) * batch[0].flip(0)
        return self.loss(self.trunk(mixed), batch[1])


class UnseededInPython(Small):
    kind = "nondeterministic"

    def forward(self, batch):
        order = (random if self.fixed else random.Random()).sample(range(8), 8)  # culprit
        return self.loss(self.trunk(batch[0] + batch[0][order] / 2), batch[1])


class Bilinear(Small):
    """On a GPU, the backward pass of bilinear upsampling adds in any order."""

    kind = "nondeterministic"

    def build(self):
        self.refine = nn.Linear(32, 32)

    def forward(self, batch):
        maps = self.refine(self.trunk(batch[0]).view(-1, 1, WIDTH // 32, 32))
        mode = "nearest" if self.fixed else "bilinear"
        large = F.interpolate(maps, size=(256, 256), mode=mode)  # culprit
        return large.sin().square().mean()


class Recomputed(Small):
    """Checkpointing restores torch's generators and not Python's."""

    kind, reentrant = "recompute-mismatch", False

    def block(self, features):
        scale = 1 + (torch.rand(()).item() if self.fixed else random.random())
        return torch.tanh(self.trunk(features) * scale)  # culprit

    def forward(self, batch):
        features = batch[0].detach().requires_grad_()
        return self.loss(checkpoint(self.block, features, use_reentrant=self.reentrant), batch[1])


class PaddedRows(Small):
    """The mask hides the rows that are never written only while they hold no NaN or infinity."""

    kind = "uninitialized-read"

    def forward(self, batch):
        hidden = self.trunk(batch[0])
        real = torch.arange(self.rows + 4, device=hidden.device)[:, None] < self.rows
        shape = (self.rows + 4, WIDTH)
        rows = (hidden.new_zeros if self.fixed else hidden.new_empty)(shape)  # culprit
        rows[: self.rows] = hidden
        return self.loss(hidden + (rows * real).mean(0), batch[1])
