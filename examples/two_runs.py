"""Two runs with one seed end with different weights (a plain loop, on the CPU).

The dataset's augmentation draws from a generator that no seed reaches. After this script,
`syncguard compare first second` names the step and the field.
"""

import argparse

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import syncguard


class Signals(Dataset):
    def __init__(self, fixed):
        self.values = torch.randn(128, 16)
        self.noise = np.random.default_rng(0 if fixed else None)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        is_augmented = index >= 40
        return self.values[index] + is_augmented * self.noise.normal(scale=0.1), index % 4


def train(folder, fixed):
    torch.manual_seed(0)
    np.random.seed(0)
    model = torch.nn.Linear(16, 4)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    def step(batch):
        loss = torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    with syncguard.Guard(dirpath=folder) as guard:
        guarded = guard.wrap(step)
        losses = [guarded(batch) for batch in DataLoader(Signals(fixed), batch_size=8)]
    print(f"{folder} run: last loss {losses[-1]:.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="run the corrected program")
    for name in ("first", "second"):
        train(name, parser.parse_args().fixed)
