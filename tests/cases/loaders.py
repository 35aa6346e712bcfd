"""Ordering bugs between the data loader and the step. The step itself is correct."""

import threading
import time

import torch

from tests.cases.base import WIDTH, Case


class PrefetcherWithoutWait(Case):
    """The batch is handed over while its upload is still running."""

    kind = "batch-not-ready"

    def batches(self, steps):
        side, main = torch.cuda.Stream(), torch.cuda.current_stream()
        for step in range(steps):
            inputs, labels = self.host_batch(step)
            inputs, labels = inputs.pin_memory(), labels.cuda()
            with torch.cuda.stream(side):
                inputs = inputs.to("cuda", non_blocking=True).tanh()
            if self.fixed:
                main.wait_stream(side)
            inputs.record_stream(main)
            yield inputs, labels


class LoaderReusesDeviceBuffer(Case):
    """The loader refills a device buffer that the last step may still be reading."""

    kind = "batch-overwritten"

    def batches(self, steps):
        side, main = torch.cuda.Stream(), torch.cuda.current_stream()
        slot = torch.empty(self.rows, WIDTH, device="cuda")
        pool = [self.host_batch(step) for step in range(5)]
        pool = [(inputs.pin_memory(), labels.cuda()) for inputs, labels in pool]
        side.wait_stream(main)
        for step in range(steps):
            inputs, labels = pool[step % 5]
            if self.fixed:
                side.wait_stream(main)
            with torch.cuda.stream(side):
                slot.copy_(inputs, non_blocking=True)
            main.wait_stream(side)
            yield slot, labels


class RingReleasedTooEarly(Case):
    """A ring of three device buffers, each marked free when handed out, not after use.

    It needs Python to run several steps ahead of the GPU: any sync in the loop hides it.
    """

    kind = "batch-overwritten"

    def batches(self, steps):
        side, main = torch.cuda.Stream(), torch.cuda.current_stream()
        ring = [torch.empty(self.rows, WIDTH, device="cuda") for _ in range(3)]
        pool = [self.host_batch(step) for step in range(5)]
        pool = [(inputs.pin_memory(), labels.cuda()) for inputs, labels in pool]
        released = [main.record_event() for _ in ring]
        for step in range(steps):
            slot, (inputs, labels) = step % 3, pool[step % 5]
            side.wait_event(released[slot])
            with torch.cuda.stream(side):
                ring[slot].copy_(inputs, non_blocking=True)
            main.wait_stream(side)
            released[slot] = main.record_event()
            yield ring[slot], labels
            if self.fixed:
                released[slot] = main.record_event()


def send_through_one_buffer(full, free, rows, steps):
    slot = torch.empty(WIDTH, rows, device="cuda").T  # not contiguous
    for step in range(steps):
        rng = torch.Generator().manual_seed(step)
        slot.copy_(torch.randn(rows, WIDTH, generator=rng))
        torch.cuda.synchronize()
        full.put(slot)
        free.get(timeout=120)


class ProcessReusesSharedBuffer(Case):
    """Another process refills a shared device buffer as soon as it is acknowledged."""

    kind = "batch-overwritten"

    def batches(self, steps):
        spawn = torch.multiprocessing.get_context("spawn")
        full, free = spawn.Queue(), spawn.Queue()
        args = (full, free, self.rows, steps + 1)
        sender = spawn.Process(target=send_through_one_buffer, args=args, daemon=True)
        sender.start()
        labels = self.host_batch(0)[1].cuda()
        try:
            for _ in range(steps):
                inputs = full.get(timeout=120)
                yield inputs, labels
                if self.fixed:
                    torch.cuda.synchronize()
                free.put(None)
        finally:
            sender.terminate()


class ThreadReusesHostBuffer(Case):
    """A read-ahead thread refills the buffer that the step is using. Needs no GPU."""

    kind = "batch-overwritten"
    device, hidden = "cpu", 16

    def batches(self, steps):
        slots = [torch.empty(self.rows, WIDTH) for _ in range(2 if self.fixed else 1)]

        def read(step):
            time.sleep(0.004)  # the disk
            slots[step % len(slots)].numpy()[:] = self.host_batch(step)[0].numpy()

        read(0)
        for step in range(steps):
            labels = self.host_batch(step)[1]
            reader = threading.Thread(target=read, args=(step + 1,))
            reader.start()
            yield slots[step % len(slots)], labels
            reader.join()


CASES = [
    PrefetcherWithoutWait,
    LoaderReusesDeviceBuffer,
    RingReleasedTooEarly,
    ProcessReusesSharedBuffer,
    ThreadReusesHostBuffer,
]
