"""This module holds the demo's training loop for a GPU, which has two races between streams.

The README shows a finding that names lines of this file.
"""

from __future__ import annotations

import torch
from torch import nn

from syncguard import Guard

STEPS, ROWS, WIDTH = 16, 256, 512


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))


class WeightAverage:
    """This callback keeps a moving average of the weights, on a stream of its own."""

    def __init__(self, model: nn.Module, fixed: bool) -> None:
        self.weights, self.fixed = [weight.detach() for weight in model.parameters()], fixed
        self.averages = [weight.clone() for weight in self.weights]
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
    """Train a student against a teacher on a side stream. Unless `fixed`, two waits are missing."""
    torch.manual_seed(0)
    student, teacher = network().cuda(), network().cuda().requires_grad_(False)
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
