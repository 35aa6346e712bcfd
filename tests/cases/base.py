"""The shape that every case has: a small classifier with one thing added."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

WIDTH, CLASSES = 1024, 16


class Case(nn.Module):
    """`forward(batch)` returns the loss. `fixed=True` builds the corrected twin.

    256 rows leave the GPU waiting for Python, so most races stay hidden.
    16384 rows leave Python waiting for the GPU, so many show by themselves.
    A line that a finding should name ends in `# culprit`.
    """

    kind: str | None = None  # the finding to expect, None for correct code
    device = "cuda"
    hidden = WIDTH  # a case for the CPU has few

    def __init__(self, fixed=False, rows=256):
        super().__init__()
        self.fixed, self.rows = fixed, rows
        self.trunk = nn.Sequential(
            nn.Linear(WIDTH, self.hidden), nn.GELU(), nn.Linear(self.hidden, WIDTH)
        )
        self.head = nn.Linear(WIDTH, CLASSES)
        self.build()

    def build(self):
        """Add what this case needs."""

    def host_batch(self, step):
        rng = torch.Generator().manual_seed(step)
        drawn = torch.randn(min(self.rows, 256), WIDTH, generator=rng) * (1 + step % 5)
        inputs = drawn.repeat(
            self.rows // len(drawn), 1
        )  # drawing them all takes longer than a step
        return inputs, torch.randint(CLASSES, (self.rows,), generator=rng)

    def batches(self, steps):
        return (self.host_batch(step) for step in range(steps))

    def loss(self, features, labels):
        return F.cross_entropy(self.head(features), labels)

    def forward(self, batch):
        inputs, labels = batch
        return self.loss(self.trunk(inputs), labels)


class RaisesWhenWatched(Case):
    """Mix it in for a step that raises under a dispatch mode, as some of torch's operators do."""

    def loss(self, features, labels):
        if is_in_torch_dispatch_mode():
            raise RuntimeError("not under a dispatch mode")
        return super().loss(features, labels)


class Loader:
    """A sized, re-iterable view of a case's batches, as trainers expect."""

    def __init__(self, case, steps):
        self.case, self.steps = case, steps

    def __len__(self):
        return self.steps

    def __iter__(self):
        return iter(self.case.batches(self.steps))
