"""Statistics summed from forward hooks are wrong only when the loop runs fast (Ignite).

The loader marks a GPU buffer free when it hands it out, not when the step has read it.
"""

import argparse

import torch
from ignite.engine import Engine
from torch import nn

from ignite_syncguard import SyncGuard


def batches(count, fixed):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    data = torch.randn(count, 256, 512).pin_memory()
    ring = [torch.empty(256, 512, device="cuda") for _ in range(3)]
    free = [main.record_event() for _ in ring]
    for index in range(count):
        slot = index % len(ring)
        side.wait_event(free[slot])
        with torch.cuda.stream(side):
            ring[slot].copy_(data[index], non_blocking=True)
        main.wait_stream(side)
        free[slot] = main.record_event()
        yield ring[slot]
        if fixed:
            free[slot] = main.record_event()


def main(fixed):
    model = nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 512)).cuda()
    covariance = torch.zeros(512, 512, device="cuda")

    def collect(layer, inputs, output):
        covariance.addmm_(output.T, output)

    model[0].register_forward_hook(collect)
    model.requires_grad_(False)
    engine = Engine(lambda engine, batch: model(batch))
    SyncGuard(every_n_steps=4).attach(engine)
    engine.run(batches(32, fixed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="run the corrected program")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "This example needs a CUDA GPU. `syncguard demo` runs without one.\n")
    main(arguments.fixed)
