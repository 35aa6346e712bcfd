"""Loaders that run ahead, rings, pools and staging buffers."""

import queue
import threading
from collections import UserDict, deque
from dataclasses import dataclass

import torch

from tests.cases.base import WIDTH, Case


class Pooled(Case):
    def pool(self):
        batches = [self.host_batch(step) for step in range(5)]
        return [(inputs.pin_memory(), labels.cuda()) for inputs, labels in batches]


@dataclass
class Sample:
    fields: UserDict
    labels: torch.Tensor


class PrefetchesTwoAhead(Pooled):
    """The batch is a dataclass around a UserDict."""

    kind = "batch-not-ready"

    def batches(self, steps):
        side, main, pool, ahead = (
            torch.cuda.Stream(),
            torch.cuda.current_stream(),
            self.pool(),
            deque(),
        )
        for step in range(steps + 2):
            inputs, labels = pool[step % 5]
            with torch.cuda.stream(side):
                ahead.append((inputs.cuda(non_blocking=True), labels, side.record_event()))
            if len(ahead) > 2:
                inputs, labels, ready = ahead.popleft()
                if self.fixed:
                    main.wait_event(ready)
                inputs.record_stream(main)
                yield Sample(UserDict(inputs=inputs), labels)

    def forward(self, batch):
        return super().forward((batch.fields["inputs"], batch.labels))


class ThreadUploadsWithoutWait(Pooled):
    kind = "batch-not-ready"

    def batches(self, steps):
        side, main, pool = torch.cuda.Stream(), torch.cuda.current_stream(), self.pool()
        wanted, done = queue.Queue(), queue.Queue()

        def upload():
            torch.cuda.set_stream(side)
            while (step := wanted.get()) is not None:
                done.put((pool[step % 5][0].cuda(non_blocking=True), side.record_event()))

        threading.Thread(target=upload, daemon=True).start()
        for step in range(steps):
            wanted.put(step)
            inputs, ready = done.get()
            if self.fixed:
                main.wait_event(ready)
            inputs.record_stream(main)
            yield inputs, pool[step % 5][1]
        wanted.put(None)


class MemoryReturnsToLoadersPool(Pooled):
    kind = "batch-overwritten"

    def batches(self, steps):
        side, main, pool = torch.cuda.Stream(), torch.cuda.current_stream(), self.pool()
        for step in range(steps):
            inputs, labels = pool[step % 5]
            with torch.cuda.stream(side):
                inputs = inputs.cuda(non_blocking=True)
            main.wait_stream(side)
            if self.fixed:
                inputs.record_stream(main)
            yield inputs, labels


class LoaderRefillsPinnedBuffer(Case):
    kind = "early-host-write"

    def batches(self, steps):
        staging, uploaded = torch.empty(self.rows, WIDTH).pin_memory(), torch.cuda.Event()
        labels = self.host_batch(0)[1].cuda()
        for step in range(steps):
            if self.fixed:
                uploaded.synchronize()
            staging.copy_(self.host_batch(step)[0])  # culprit
            inputs = staging.cuda(non_blocking=True)  # culprit
            uploaded.record()
            yield inputs, labels


class ModuleEditsPinnedBufferNextStep(Pooled):
    kind = "early-host-write"

    def build(self):
        self.staging, self.uploaded = torch.zeros(WIDTH).pin_memory(), torch.cuda.Event()
        self.calls = 0

    def batches(self, steps):
        inputs, labels = self.pool()[0]
        return [(inputs.cuda(), labels)] * steps

    def forward(self, batch):
        inputs, labels = batch
        self.calls += 1
        if self.fixed:
            self.uploaded.synchronize()
        self.staging.fill_(self.calls / 100)  # culprit
        shift = self.staging.to("cuda", non_blocking=True)  # culprit
        self.uploaded.record()
        return self.loss(self.trunk(inputs + shift), labels)


class StepWaitsForTheLoader(Pooled):
    """Correct: the batch arrives unfinished, and the step waits before it reads."""

    def build(self):
        self.side = torch.cuda.Stream()

    def batches(self, steps):
        pool = self.pool()
        for step in range(steps):
            with torch.cuda.stream(self.side):
                inputs = pool[step % 5][0].cuda(non_blocking=True)
            inputs.record_stream(torch.cuda.current_stream())
            yield inputs, pool[step % 5][1]

    def forward(self, batch):
        torch.cuda.current_stream().wait_stream(self.side)
        return super().forward(batch)


class StepEditsItsBatch(Pooled):
    """Correct."""

    def batches(self, steps):
        pool = self.pool()
        return ((pool[step % 5][0].cuda(non_blocking=True), pool[0][1]) for step in range(steps))

    def forward(self, batch):
        return super().forward((batch[0].mul_(0.5), batch[1]))


CASES = [
    PrefetchesTwoAhead,
    ThreadUploadsWithoutWait,
    MemoryReturnsToLoadersPool,
    LoaderRefillsPinnedBuffer,
    ModuleEditsPinnedBufferNextStep,
]
CORRECT = [StepWaitsForTheLoader, StepEditsItsBatch]
