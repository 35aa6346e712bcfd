"""A job stands still, and nothing says where (a plain loop).

The loader waits for a shard that is slow to arrive. This one needs no GPU.
"""

import argparse
import time

import torch

import syncguard


def batches(fixed):
    for shard in range(4):
        if shard == 3 and not fixed:
            time.sleep(2)  # a file server that does not answer
        yield torch.randn(8, 4)


def main(fixed):
    with syncguard.Guard(hang_timeout_s=1) as guard:
        step = guard.wrap(torch.nn.Linear(4, 1))
        for batch in batches(fixed):
            step(batch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="run the corrected program")
    main(parser.parse_args().fixed)
