"""Steps that kill the CUDA context on batch 7, well before anything syncs.

Run each in a process of its own. `fixed=True` leaves batch 7 valid.
"""

import torch
import torch.nn.functional as F
from torch import nn

from tests.cases.base import CLASSES, WIDTH, Case

BAD_STEP = 7


class Crash(Case):
    kind = "device-assert"
    bad_label = CLASSES

    def host_batch(self, step):
        inputs, labels = super().host_batch(step)
        if step == BAD_STEP and not self.fixed:
            labels[5] = self.bad_label
        return inputs, labels


class LabelOutOfRange(Crash):
    def forward(self, batch):
        inputs, labels = batch
        return F.cross_entropy(self.head(self.trunk(inputs)), labels)  # culprit


class TokenOutOfRange(Crash):
    bad_label = 50_257

    def build(self):
        self.tokens = nn.Embedding(50_257, WIDTH)

    def forward(self, batch):
        inputs, ids = batch
        embedded = self.tokens(ids)  # culprit
        return self.loss(self.trunk(inputs + embedded), ids % CLASSES)


class IndexBeforeInnocentMask(Crash):
    """A later masked_scatter and boolean index get the blame."""

    def forward(self, batch):
        inputs, labels = batch
        rows = self.head.weight[labels]  # culprit
        mask = inputs > 0
        kept = torch.zeros_like(inputs).masked_scatter(mask, torch.ones_like(inputs))
        return self.loss(self.trunk(rows * kept), labels % CLASSES) + inputs[mask].mean()


class NanIntoBinaryCrossEntropy(Crash):
    def host_batch(self, step):
        inputs, labels = Case.host_batch(self, step)
        if step == BAD_STEP and not self.fixed:
            inputs[5, 0] = float("nan")
        return inputs, labels

    def forward(self, batch):
        inputs, labels = batch
        scores = self.head(self.trunk(inputs)).sigmoid()
        targets = F.one_hot(labels, CLASSES).float()
        return F.binary_cross_entropy(scores, targets)  # culprit


class RandomIndexOutOfRange(Case):
    """The batch is valid: only the same random draws and step count bring it back."""

    kind = "device-assert"

    def build(self):
        self.calls = 0

    def forward(self, batch):
        inputs, labels = batch
        top = WIDTH + (self.calls == BAD_STEP and not self.fixed)
        self.calls += 1
        columns = torch.randint(top, inputs.shape, device=inputs.device)
        shuffled = inputs.gather(1, columns)  # culprit
        return self.loss(self.trunk(shuffled), labels)


class CompiledLookup(Crash):
    """The assert is in a generated kernel."""

    def build(self):
        self.table = nn.Parameter(torch.randn(CLASSES, WIDTH))
        self.lookup = torch.compile(self.add_rows)

    def add_rows(self, inputs, labels):
        return (inputs + self.table[labels]).relu()  # culprit

    def forward(self, batch):
        inputs, labels = batch
        mixed = self.lookup(inputs, labels)  # culprit
        return self.loss(self.trunk(mixed), labels % CLASSES)


CASES = [
    LabelOutOfRange,
    TokenOutOfRange,
    IndexBeforeInnocentMask,
    NanIntoBinaryCrossEntropy,
    RandomIndexOutOfRange,
    CompiledLookup,
]
