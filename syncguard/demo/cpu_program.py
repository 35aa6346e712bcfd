"""This module holds the demo's training loop for a machine with no GPU, which has two bugs."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Iterator

import torch
from torch.utils.checkpoint import checkpoint

from syncguard import Guard
from syncguard.demo.programs import ROWS, STEPS, WIDTH, network


def _batches(buffers: int) -> Iterator[torch.Tensor]:
    """Yield each batch while a thread reads the next. That takes two buffers."""
    slots = [torch.zeros(ROWS, WIDTH) for _ in range(buffers)]

    def read(index: int) -> None:
        time.sleep(0.005)  # the disk
        slots[index % buffers].normal_(generator=torch.Generator().manual_seed(index))

    read(0)
    for index in range(STEPS):
        reader = threading.Thread(target=read, args=(index + 1,))
        reader.start()
        yield slots[index % buffers]
        reader.join()


def denoise(guard: Guard, fixed: bool) -> None:
    """Train a network to restore its input after a random change of scale.

    Unless `fixed`, the loader has one buffer, and the checkpointed block draws the scale itself.
    """
    torch.manual_seed(0)
    random.seed(0)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def block(inputs: torch.Tensor, scale: float | None) -> torch.Tensor:
        return model(inputs * (scale or random.uniform(0.5, 1.5)))

    def training_step(batch: torch.Tensor) -> torch.Tensor:
        scale = random.uniform(0.5, 1.5) if fixed else None
        guess = checkpoint(block, batch.tanh(), scale, use_reentrant=False)
        loss = (guess - batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = guard.wrap(training_step)
    for batch in _batches(buffers=2 if fixed else 1):
        step(batch)
