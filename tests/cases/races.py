"""Ordering bugs inside the step. Each has a `fixed=True` twin that is correct.

A line that a finding should name is marked with the role of its site.
"""

import torch
import torch.distributed as dist
from torch import nn

from tests.cases.base import WIDTH, Case


class SideCase(Case):
    kind = "stream-race"

    def build(self):
        self.side = torch.cuda.Stream()
        self.register_buffer("teacher", torch.randn(WIDTH, WIDTH) / 32)


class MissingJoin(SideCase):
    """The main stream reads what a side stream is still computing."""

    def forward(self, batch):
        inputs, labels = batch
        main = torch.cuda.current_stream()
        self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            target = inputs @ self.teacher  # late  # culprit
        features = self.trunk(inputs)
        if self.fixed:
            main.wait_stream(self.side)
        gap = features - target  # overtook  # culprit
        return self.loss(features, labels) + gap.square().mean()


class MissingFork(SideCase):
    """A side stream reads what the main stream is still computing."""

    def forward(self, batch):
        inputs, labels = batch
        main = torch.cuda.current_stream()
        features = self.trunk(inputs)
        frozen = features.detach() * 2  # late  # culprit
        if self.fixed:
            self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            target = frozen @ self.teacher  # overtook  # culprit
        main.wait_stream(self.side)
        return self.loss(features + target, labels)


class EventRecordedEarly(SideCase):
    """The event that is waited for was recorded before the last write."""

    def forward(self, batch):
        inputs, labels = batch
        main = torch.cuda.current_stream()
        self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            target = inputs @ self.teacher
            ready = self.side.record_event()
            target.tanh_()  # late  # culprit
            if self.fixed:
                ready = self.side.record_event()
        features = self.trunk(inputs)
        main.wait_event(ready)
        return self.loss(features + target, labels)  # overtook  # culprit


class MissingRecordStream(SideCase):
    """Memory is freed and handed out again while a side stream still reads it."""

    def forward(self, batch):
        inputs, labels = batch
        main = torch.cuda.current_stream()
        scaled = inputs * 0.5
        self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            target = scaled @ self.teacher  # late  # culprit
        if self.fixed:
            scaled.record_stream(self.side)
        del scaled
        features = self.trunk(inputs + 1)  # overtook  # culprit
        main.wait_stream(self.side)
        return self.loss(features + target, labels)


class GradientHookOnSideStream(SideCase):
    """The optimizer reads a gradient that a hook is still clipping. The loss is right."""

    def build(self):
        super().build()
        self.trunk[2].weight.register_post_accumulate_grad_hook(self.clip)

    def clip(self, weight):
        main = torch.cuda.current_stream()
        self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            weight.grad.clamp_(-1e-4, 1e-4)  # late  # culprit
        if self.fixed:
            main.wait_stream(self.side)


class RaceFeedsAnIndex(SideCase):
    """Read too early, the ids are out of range. Provoking this must not kill the run."""

    can_fault = True

    def build(self):
        super().build()
        self.table = nn.Embedding(WIDTH, WIDTH)

    def forward(self, batch):
        inputs, labels = batch
        main = torch.cuda.current_stream()
        ids = torch.full_like(labels, -100)
        self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            ids.copy_(labels * 3)  # late  # culprit
        features = self.trunk(inputs)
        if self.fixed:
            main.wait_stream(self.side)
        return self.loss(features + self.table(ids), labels)  # overtook  # culprit


@torch.library.custom_op("cases::solve", mutates_args=())
def solve(matrices: torch.Tensor, fixed: bool) -> torch.Tensor:
    """Stands for a library routine that works on a stream of its own."""
    main, own = torch.cuda.current_stream(), torch.cuda.Stream()
    result = torch.empty_like(matrices)
    if fixed:
        own.wait_stream(main)
    with torch.cuda.stream(own):
        torch.tanh(matrices, out=result)
    main.wait_stream(own)
    return result


class RaceInsideOperator(Case):
    """The race is inside one operator, and needs a backlog on the main stream."""

    kind = "stream-race"

    def forward(self, batch):
        inputs, labels = batch
        features = self.trunk(inputs)
        poses = inputs[:, :1].repeat(1, WIDTH)  # late  # culprit
        return self.loss(features + solve(poses, self.fixed), labels)  # overtook  # culprit


class UnwaitedCollective(Case):
    """The output of an asynchronous all-gather is used before `wait()`."""

    kind = "stream-race"

    def build(self):
        if not dist.is_initialized():
            dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)

    def forward(self, batch):
        inputs, labels = batch
        keys = inputs.tanh()
        gathered = torch.empty_like(keys)
        work = dist.all_gather_into_tensor(gathered, keys, async_op=True)  # late  # culprit
        features = self.trunk(inputs)
        if self.fixed:
            work.wait()
        loss = self.loss(features + gathered, labels)  # overtook  # culprit
        work.wait()
        return loss


class EarlyHostRead(Case):
    """Python branches on a non-blocking copy that has not arrived."""

    kind = "early-host-read"

    def forward(self, batch):
        inputs, labels = batch
        features = self.trunk(inputs)
        spread = features.detach().max() - features.detach().min()
        varied = (spread > 0).to("cpu", non_blocking=not self.fixed)  # copied  # culprit
        if varied:  # read  # culprit
            features = features / spread
        return self.loss(features, labels)


class HookBufferReadEarly(Case):
    """Hooks collect features on the host. Only the accumulator is wrong, not the loss."""

    kind = "early-host-read"

    def build(self):
        self.features = []
        self.similarity = torch.zeros(2, 2)
        for layer in (self.trunk[0], self.trunk[2]):
            layer.register_forward_hook(self.collect)

    def collect(self, layer, inputs, output):
        pooled = output.detach().mean(0)
        self.features.append(pooled.to("cpu", non_blocking=True))  # copied  # culprit

    def forward(self, batch):
        loss = super().forward(batch)
        if self.fixed:
            torch.cuda.current_stream().synchronize()
        stacked = torch.stack(self.features)  # read  # culprit
        self.similarity += stacked @ stacked.T
        self.features.clear()
        return loss


class StagingBufferOverwritten(Case):
    """A pinned buffer is refilled while its last upload is still queued."""

    kind = "early-host-write"

    def build(self):
        self.staging = torch.empty(WIDTH).pin_memory()
        self.shifts = torch.randn(3, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, batch):
        inputs, labels = batch
        features = self.trunk(inputs)
        for shift in self.shifts:
            self.staging.copy_(shift)  # written  # culprit
            on_device = self.staging.to("cuda", non_blocking=not self.fixed)  # uploaded  # culprit
            features = self.norm(features + on_device)
        return self.loss(features, labels)


CASES = [
    MissingJoin,
    MissingFork,
    EventRecordedEarly,
    MissingRecordStream,
    GradientHookOnSideStream,
    RaceFeedsAnIndex,
    RaceInsideOperator,
    UnwaitedCollective,
    EarlyHostRead,
    HookBufferReadEarly,
    StagingBufferOverwritten,
]
