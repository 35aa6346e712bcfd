"""Starts several ranks on this machine, and gives back what each returned."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.harness import in_new_process


def in_ddp(case):
    """A case under DDP, which the harness can still run."""
    wrapped = DistributedDataParallel(case)
    wrapped.device, wrapped.batches = case.device, case.batches
    return wrapped


def _as_rank(rank, size, port, backend, function, args):
    os.environ |= {"MASTER_PORT": str(port), "WORLD_SIZE": str(size), "RANK": str(rank)}
    os.environ |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(size)}
    store = dist.FileStore(f"store-{port}", size)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60)
    )
    result = function(*args)
    dist.barrier()
    dist.destroy_process_group()
    return result


def on_ranks(size, function, *args, backend="gloo"):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ThreadPoolExecutor(size) as pool:
        starts = [(_as_rank, rank, size, port, backend, function, args) for rank in range(size)]
        return [each.result() for each in [pool.submit(in_new_process, *s) for s in starts]]
