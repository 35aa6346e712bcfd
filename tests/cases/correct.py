"""Correct programs that differ from run to run or keep state. No race may be reported."""

import random
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.cases.base import CLASSES, WIDTH, Case


class EveryRandomSource(Case):
    """Dropout, batch norm, and four more generators."""

    def build(self):
        self.extra = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.3))
        self.own = torch.Generator(self.device).manual_seed(1)
        self.numpy_rng = np.random.default_rng(1)

    def forward(self, batch):
        inputs, labels = batch
        noise = torch.randn(inputs.shape, device=inputs.device, generator=self.own)
        scale = random.random() + np.random.rand() + self.numpy_rng.random()
        return self.loss(self.extra(self.trunk(inputs + scale * noise)), labels)


class QueueAndCounters(Case):
    """A ring of past features, a Python counter, and a batch changed in place."""

    def build(self):
        self.register_buffer("ring", torch.zeros(8, WIDTH))
        self.calls, self.history, self.seconds = 0, [], 0.0

    def forward(self, batch):
        inputs, labels = batch
        start = time.perf_counter()
        features = self.trunk(inputs.mul_(0.5))
        loss = self.loss(features + self.ring.mean(0), labels)
        self.ring[self.calls % 8] = features.detach().mean(0)
        self.calls += 1
        self.history.append(loss.detach())
        self.seconds += time.perf_counter() - start
        return loss


class AtomicSumsInBfloat16(Case):
    """Message passing: the order of the atomic additions changes every run."""

    def forward(self, batch):
        inputs, labels = batch
        with torch.autocast(inputs.device.type, torch.bfloat16):
            features = self.trunk(inputs)
            pooled = features.new_zeros(CLASSES, WIDTH).index_add_(0, labels, features)
            return self.loss(features + pooled[labels] * CLASSES / len(labels), labels)


class RoutingAfterAtomics(Case):
    """Rounding noise flips a top-1 choice now and then, which is a large change."""

    def build(self):
        self.router = nn.Linear(WIDTH, 64)
        self.experts = nn.Embedding(64, WIDTH)

    def forward(self, batch):
        inputs, labels = batch
        with torch.autocast(inputs.device.type, torch.bfloat16):
            features = self.trunk(inputs)
            pooled = features.new_zeros(CLASSES, WIDTH).index_add_(0, labels, features)
            choice = self.router(features + pooled[labels]).argmax(-1)
            return self.loss(features + self.experts(choice), labels)


class CheckpointedAttention(Case):
    """Fused attention, whose backward pass is not deterministic, recomputed."""

    def attend(self, features):
        heads = features.view(1, -1, 16, 64).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1)
        return mixed.transpose(1, 2).reshape(-1, WIDTH)

    def forward(self, batch):
        inputs, labels = batch
        with torch.autocast(inputs.device.type, torch.bfloat16):
            features = checkpoint(self.attend, self.trunk(inputs), use_reentrant=False)
            return self.loss(features, labels)


class HalfFilledScratch(Case):
    """A kept buffer whose second half is never written and never read."""

    def forward(self, batch):
        inputs, labels = batch
        self.scratch = inputs.new_empty(2 * len(inputs), WIDTH)
        used = self.scratch[: len(inputs)].copy_(inputs)
        return self.loss(self.trunk(used), labels)


class MetricReadNextStep(Case):
    """A non-blocking copy that is in flight when the step returns, and is waited for later."""

    def build(self):
        self.pending, self.total = None, 0.0

    def forward(self, batch):
        if self.pending is not None:
            value, arrived = self.pending
            arrived.synchronize()
            self.total += value.item()
        loss = super().forward(batch)
        value = loss.detach().to("cpu", non_blocking=True)
        self.pending = value, torch.cuda.current_stream().record_event()
        return loss


class Compiled(Case):
    """Compiled code draws other dropout masks than eager code does."""

    def build(self):
        self.block = torch.compile(nn.Sequential(self.trunk, nn.Dropout(0.2)), fullgraph=True)

    def forward(self, batch):
        inputs, labels = batch
        return self.loss(self.block(inputs), labels)


CASES = [
    EveryRandomSource,
    QueueAndCounters,
    AtomicSumsInBfloat16,
    RoutingAfterAtomics,
    CheckpointedAttention,
    HalfFilledScratch,
    MetricReadNextStep,
    Compiled,
]
