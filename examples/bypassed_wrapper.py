"""Two DDP ranks train different heads, and no error says so (Ignite, two ranks on the CPU).

The head is called through `.module`, so DDP never averages its gradients.
"""

import argparse
import tempfile

import ignite.distributed as idist
import torch
from ignite.engine import Engine
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ignite_syncguard import SyncGuard


def train(rank, fixed):
    torch.manual_seed(rank)
    backbone = DistributedDataParallel(nn.Linear(16, 16))
    head = DistributedDataParallel(nn.Linear(16, 4))
    optimizer = torch.optim.AdamW([*backbone.parameters(), *head.parameters()], lr=0.01)

    def step(engine, batch):
        features = backbone(batch[0]).relu()
        scores = head(features) if fixed else head.module(features)
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores, batch[1]).backward()
        optimizer.step()

    engine = Engine(step)
    SyncGuard().attach(engine)
    engine.run([(torch.randn(8, 16), torch.randint(4, (8,))) for _ in range(20)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="run the corrected program")
    with tempfile.TemporaryDirectory() as folder:
        meeting = {"init_method": f"file://{folder}/store", "start_method": "fork"}
        idist.spawn("gloo", train, (parser.parse_args().fixed,), nproc_per_node=2, **meeting)
