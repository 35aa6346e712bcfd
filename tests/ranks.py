"""Starts several ranks on this machine, and gives back what each returned."""

import faulthandler
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from syncguard.base import torch_private
from syncguard.distributed.timeouts import timeouts
from tests.processes import in_new_process

# NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
_AS_SEPARATE_HOSTS = {
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "LOCAL_RANK": "0",
    "LOCAL_WORLD_SIZE": "1",
}
_LONGEST_S = float(os.environ.get("SYNCGUARD_TEST_RANK_TIMEOUT", "280"))
_never_freed = []


def in_ddp(case):
    """A case under DDP, which the harness can still run."""
    wrapped = DistributedDataParallel(case)
    wrapped.device, wrapped.batches = case.device, case.batches
    return wrapped


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _as_rank(rank, size, port, backend, speed, function, args):
    vars(timeouts).update({name: seconds / speed for name, seconds in vars(timeouts).items()})
    timeouts.latecomers = timeouts.rendezvous  # busy cores make ranks start their loops far apart
    timeouts.last_sample *= 3
    faulthandler.dump_traceback_later(_LONGEST_S, exit=True, file=sys.__stderr__)
    os.environ |= {"MASTER_PORT": str(port), "WORLD_SIZE": str(size), "RANK": str(rank)}
    os.environ |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(size)}
    if backend == "nccl":
        os.environ |= {"NCCL_HOSTID": f"host{rank}", "NODE_RANK": str(rank), **_AS_SEPARATE_HOSTS}
        torch.cuda.set_device(0)
    store = dist.FileStore(f"store-{port}", size)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120)
    )
    result = function(*args)
    dist.barrier()
    if torch.__version__ < "2.8":
        # It frees a group with the GIL held and joins gloo's threads, one of which may need the
        # GIL to free the last collective's tensor. That deadlocks with no guard too.
        _never_freed.append(torch_private.process_groups())
    dist.destroy_process_group()
    return result


def on_ranks(size, function, *args, backend="gloo", speed=1):
    """The guard's clocks for ranks run `speed` times as fast as usual."""
    port = free_port()
    with ThreadPoolExecutor(size) as pool:
        settings = size, port, backend, speed, function, args
        runs = [pool.submit(in_new_process, _as_rank, rank, *settings) for rank in range(size)]
    failures = [
        f"rank {rank}: {run.exception()!r}" for rank, run in enumerate(runs) if run.exception()
    ]
    assert not failures, "\n".join(failures).replace("\\n", "\n")
    return [run.result() for run in runs]
