"""A rollback keeps what another process wrote meanwhile, and that process sees no replay."""

import ctypes
import mmap

import numpy as np
import pytest
import torch

import syncguard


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
