"""Another process refills a shared GPU buffer while the step still reads it (Ignite).

The reader acknowledges a batch when its step has been queued, not when the GPU has run it.
"""

import argparse

import torch
from torch import nn


def send(full, free):
    buffer = torch.empty(512, 256, device="cuda").T
    while True:
        buffer.copy_(torch.randn(256, 512))
        torch.cuda.synchronize()
        full.put(buffer)
        free.get()


def batches(count, fixed):
    spawn = torch.multiprocessing.get_context("spawn")
    full, free = spawn.Queue(), spawn.Queue()
    sender = spawn.Process(target=send, args=(full, free), daemon=True)
    sender.start()
    for _ in range(count):
        batch = full.get(timeout=120)
        yield batch
        if fixed:
            torch.cuda.current_stream().synchronize()
        free.put(None)
    sender.terminate()


def main(fixed):
    from ignite.engine import Engine  # here, because the sender imports this file too

    from ignite_syncguard import SyncGuard

    model = nn.Linear(512, 512).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(engine, batch):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()

    engine = Engine(step)
    SyncGuard(every_n_steps=4).attach(engine)
    engine.run(batches(24, fixed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="run the corrected program")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "This example needs a CUDA GPU. `syncguard demo` runs without one.\n")
    main(arguments.fixed)
