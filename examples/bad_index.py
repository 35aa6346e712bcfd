"""A device-side assert comes mid-run, and blames a different line each time (Ignite).

One id in batch 7 is one past the table. CUDA complains later, at an innocent mask.
"""

import argparse

import torch
from ignite.engine import Engine
from torch import nn

from ignite_syncguard import SyncGuard


def main(fixed):
    ids = torch.randint(1000, (16, 256))
    ids[7, 5] = 1000
    table = nn.Embedding(1001 if fixed else 1000, 512).cuda()
    head = nn.Linear(512, 512).cuda()
    optimizer = torch.optim.AdamW([*table.parameters(), *head.parameters()])

    def step(engine, batch):
        scores = head(table(batch.cuda()))
        loss = scores[scores > 0].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    engine = Engine(step)
    SyncGuard().attach(engine)
    engine.run(ids)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="run the corrected program")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "This example needs a CUDA GPU. `syncguard demo` runs without one.\n")
    main(arguments.fixed)
