"""A checkpoint holds other weights than those of the step in its name (a plain loop).

A thread saves `state_dict()` while training goes on. This one needs no GPU.
"""

import argparse
import copy
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import syncguard


def save(state, path):
    time.sleep(0.2)  # a slow disk
    torch.save(state, path)


def main(fixed):
    model = nn.Linear(64, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    with syncguard.Guard() as guard, ThreadPoolExecutor(1) as saver:
        step = guard.wrap(step)
        for number, batch in enumerate(torch.randn(20, 8, 64)):
            step(batch)
            if number == 12:
                state = model.state_dict()
                saving = saver.submit(save, copy.deepcopy(state) if fixed else state, "step12.pt")
            if number == 15:
                saving.result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="run the corrected program")
    main(parser.parse_args().fixed)
