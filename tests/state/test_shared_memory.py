"""A rollback keeps what another process wrote meanwhile, and that process sees no replay."""

import ctypes
import mmap
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import syncguard
from syncguard.base import torch_private
from tests.processes import in_new_process


def shared_tensor():
    return torch.zeros(2).share_memory_()


def tensor_over_a_mapping():
    return torch.frombuffer(mmap.mmap(-1, 8), dtype=torch.float32)


def shared_parameter():
    return torch.nn.Parameter(shared_tensor(), requires_grad=False)


def as_another_process(address):
    """Reads and writes the memory itself, by a way that the guard cannot follow."""
    return (ctypes.c_float * 2).from_address(address)


@pytest.mark.parametrize("make", [shared_tensor, tensor_over_a_mapping, shared_parameter])
def test_replays_work_on_a_private_copy(make):
    rows, seen = make(), []
    address = rows.data_ptr()

    def step():
        rows[0] += 1
        if syncguard.is_replaying():
            as_another_process(address)[1] += 1
            seen.append(as_another_process(address)[0])

    with syncguard.Guard(every_n_steps=1, exclude=[seen]) as guard:
        guard.wrap(step)()
    assert guard.report.checks == 1 and set(seen) == {0}
    assert rows.tolist() == [1, len(seen)] and rows.data_ptr() == address


def test_array_in_shared_memory_is_read_and_not_written_back():
    rows = shared_tensor().numpy()
    address = rows.ctypes.data

    def step():
        as_another_process(address)[1] = 1
        return np.sum(rows)

    assert syncguard.check(step).checks == 1 and rows.tolist() == [0, 1]


def test_storage_that_was_sent_is_known_while_it_lives():
    def known():
        return {storage.data_ptr() for storage in torch_private.exchanged_storages()}

    address = (rows := shared_tensor()).data_ptr()
    ForkingPickler.loads(ForkingPickler.dumps(rows))
    assert address in known()
    del rows
    assert address not in known()


def checks_before_and_after_sending():
    rows = torch.zeros(2, device="cuda")
    before = syncguard.check(lambda: rows + 1)
    ForkingPickler.dumps(rows)  # as a queue does
    return before, syncguard.check(lambda: rows + 1)


@pytest.mark.gpu
def test_step_that_reaches_gpu_memory_of_two_processes_is_not_replayed():
    before, after = in_new_process(checks_before_and_after_sending)
    assert (before.checks, after.checks) == (1, 0)
    assert "shared with another process" in next(iter(after.skipped))
