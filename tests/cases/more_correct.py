"""Correct programs with side streams or async copies, whose values a delay does change."""

import time

import torch
from torch import nn

from tests.cases.base import CLASSES, WIDTH, Case
from tests.cases.races import SideCase


class Correct(SideCase):
    kind = None


class NoiseBesideASideStream(Correct):
    """Atomics and a top-1 choice, in a step that gives delays something to hold."""

    def build(self):
        super().build()
        self.router, self.experts = nn.Linear(WIDTH, 64), nn.Embedding(64, WIDTH)

    def forward(self, batch):
        inputs, labels = batch
        main = torch.cuda.current_stream()
        self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            target = (inputs @ self.teacher).bfloat16()
            pooled = target.new_zeros(CLASSES, WIDTH).index_add_(0, labels, target)
        features = self.trunk(inputs)
        main.wait_stream(self.side)
        choice = self.router(features + pooled[labels]).argmax(-1)
        return self.loss(features + self.experts(choice), labels)


class TimesItself(Correct):
    """Clocks as a float, a rounded number, a flag and a tensor, around a real wait."""

    def forward(self, batch):
        inputs, labels = batch
        features = self.trunk(inputs)
        on_host = features.detach().mean().to("cpu", non_blocking=True)
        started = time.perf_counter()
        torch.cuda.current_stream().synchronize()
        waited = time.perf_counter() - started
        self.mean, self.seconds, self.rounded = on_host.item(), waited, round(waited, 2)
        self.slow = waited > 0.008
        self.logged = torch.full((), waited, device=inputs.device)
        return self.loss(features, labels)


class PollsAnEvent(Correct):
    """Uses the copy if it has arrived, and goes without if not."""

    def forward(self, batch):
        inputs, labels = batch
        on_host = inputs.std().to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream().record_event()
        features = self.trunk(inputs)
        self.spread = on_host.item() if arrived.query() else 1.0
        return self.loss(features, labels)


class ScratchAfterRecordStream(Correct):
    """A delay changes which stale block the half-used scratch buffer gets."""

    def forward(self, batch):
        inputs, labels = batch
        main = torch.cuda.current_stream()
        scaled = inputs * 0.5
        self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            target = scaled @ self.teacher
        scaled.record_stream(self.side)
        del scaled
        self.scratch = torch.empty_like(inputs)
        self.scratch[0] = 1
        features = self.trunk(inputs)
        main.wait_stream(self.side)
        return self.loss(features + target, labels)


class RecurrentWithDropout(Case):
    """cuDNN keeps this dropout's state to itself."""

    def build(self):
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=0.3)

    def forward(self, batch):
        inputs, labels = batch
        features, _ = self.lstm(inputs.view(4, -1, WIDTH))
        return self.loss(self.trunk(features.reshape(-1, WIDTH)), labels)


class CudaGraphs(Case):
    """It reads the last step's graph output, which a replay overwrites."""

    def build(self):
        block = nn.Sequential(self.trunk, nn.Dropout(0.2))
        self.block = torch.compile(block, mode="reduce-overhead")
        self.last = None
        self.register_buffer("total", torch.zeros(()))

    def forward(self, batch):
        inputs, labels = batch
        if self.last is not None:
            self.total += self.last.mean()
        features = self.block(inputs)
        self.last = features.detach()
        return self.loss(features, labels)


CASES = [NoiseBesideASideStream, TimesItself, PollsAnEvent, ScratchAfterRecordStream]
