"""The loss is right for hours, and then NaN for no reason (a plain loop).

Rows are padded to a fixed size with `new_empty`, and a mask is to hide the padding. It does so only
until that memory happens to hold a NaN or an infinity. This one needs no GPU.
"""

import argparse

import torch
from torch import nn

import syncguard

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CAPACITY = 32


def pooled(rows, fixed):
    shape = CAPACITY, rows.size(1)
    padded = rows.new_zeros(shape) if fixed else rows.new_empty(shape)
    padded[: len(rows)] = rows
    is_real = torch.arange(CAPACITY, device=DEVICE)[:, None] < len(rows)
    return (padded * is_real).sum(0) / len(rows)


def main(fixed):
    encoder = nn.Linear(64, 64).to(DEVICE)
    optimizer = torch.optim.SGD(encoder.parameters(), lr=0.01)

    def step(rows):
        loss = pooled(encoder(rows), fixed).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    with syncguard.Guard() as guard:
        step = guard.wrap(step)
        for count in range(8, 24):
            step(torch.randn(count, 64, device=DEVICE))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="run the corrected program")
    main(parser.parse_args().fixed)
