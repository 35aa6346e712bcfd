"""Two small training loops with planted bugs: one for a GPU, and one that needs none."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator

import torch
from torch import nn

from syncguard import Guard

STEPS, ROWS, WIDTH = 16, 256, 512


def _network() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))


class WeightAverage:
    """A callback that keeps a moving average of the weights, on a stream of its own."""

    def __init__(self, model: nn.Module, fixed: bool) -> None:
        self.weights, self.fixed = [each.detach() for each in model.parameters()], fixed
        self.averages = [each.clone() for each in self.weights]
        self.stream = torch.cuda.Stream()
        self.stream.wait_stream(torch.cuda.current_stream())

    def on_train_batch_end(self) -> None:
        if self.fixed:
            self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for average, weight in zip(self.averages, self.weights, strict=True):
                average.lerp_(weight, 0.1)
        torch.cuda.current_stream().wait_stream(self.stream)


def distill(guard: Guard, fixed: bool) -> None:
    torch.manual_seed(0)
    student, teacher = _network().cuda(), _network().cuda().requires_grad_(False)
    optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
    side = torch.cuda.Stream()

    def training_step(batch: torch.Tensor) -> torch.Tensor:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            target = teacher(batch)
        guess = student(batch)
        if fixed:
            torch.cuda.current_stream().wait_stream(side)
        loss = nn.functional.mse_loss(guess, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    step, callback = guard.wrap(training_step), WeightAverage(student, fixed)
    for _ in range(STEPS):
        step(torch.randn(ROWS, WIDTH, device="cuda"))
        callback.on_train_batch_end()


def _batches(buffers: int) -> Iterator[torch.Tensor]:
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


def read_ahead(guard: Guard, fixed: bool) -> None:
    torch.manual_seed(0)
    model = _network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def training_step(batch: torch.Tensor) -> torch.Tensor:
        loss = (model(batch.tanh()) - batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = guard.wrap(training_step)
    for batch in _batches(buffers=2 if fixed else 1):
        step(batch)
