"""A digest changes with any bit and any order, and with nothing else."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from syncguard.cuda import driver
from syncguard.cuda.readings import Readings
from syncguard.runtime import digests
from syncguard.state.digest import digest

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.complex64]
SIZES = [1, 2, 3, 1000, 16384, 16385, 40_000]


def noise(size, dtype):
    rng = torch.Generator().manual_seed(size)
    return torch.randint(256, (size * dtype.itemsize,), generator=rng, dtype=torch.uint8).view(
        dtype
    )


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from(SIZES), st.sampled_from(DTYPES), st.integers(0, 1 << 30))
def test_any_one_bit_changes_it(size, dtype, place):
    changed = (values := noise(size, dtype)).clone()
    changed.view(torch.uint8)[place // 8 % values.nbytes] ^= 1 << place % 8
    assert digest(values) == digest(values.clone()) != digest(changed)


@pytest.mark.parametrize("size", [2, 1024, 3 << 14, (1 << 23) + 5])
def test_order_and_sign_change_it(size):
    values = torch.rand(size) + 1
    others = [values.flip(0), values.roll(size // 2), -values]
    assert len({digest(each).item() for each in (values, *others)}) == 4 - (size == 2)


def test_layout_does_not_change_it():
    values = torch.randn(2, 3, 4, 5)
    assert digest(values) == digest(values.to(memory_format=torch.channels_last))
    assert digest(values[:, 1, 2, 3]) == digest(values[:, 1, 2, 3].clone())
    assert digest(values.bfloat16()[:1, 1, 2, 3]) == digest(values.bfloat16()[0, 1, 2, 3])


def test_values_that_cannot_be_read_have_none():
    (offloaded := torch.ones(4)).untyped_storage().resize_(0)
    unreadable = [torch.nn.LazyLinear(1).weight, torch.eye(2).to_sparse(), offloaded]
    assert [digest(each) for each in (*unreadable, torch.ones(1, device="meta"))] == [None] * 4


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.mT, lambda t: t[:, :, ::2]])
def test_sample_of_a_large_tensor_sees_a_change_of_one_row(view):
    changed = (values := torch.rand(16, 256, 256)).clone()
    changed[8] += 1
    assert digest(view(values), 1000) == digest(view(values.clone()), 1000)
    assert digest(view(values), 1000) != digest(view(changed), 1000)


@pytest.mark.gpu
def test_gpu_gives_the_cpus_digest_with_no_sync():
    on_cpu = {f"{n} {dtype}": noise(n, dtype) for n in SIZES for dtype in DTYPES}
    on_gpu, readings = {name: each.cuda() for name, each in on_cpu.items()}, Readings()
    digests.of_weights(on_gpu, readings)  # the first use of a kernel loads it, which may wait
    driver.delay(torch.cuda.current_stream().cuda_stream, 2)
    taken = digests.of_weights(dict([*on_gpu.items()][-8:]), readings)
    readings.deliver()
    assert set(taken.values()) == {None}
    taken = digests.of_weights(on_gpu, readings)
    torch.cuda.synchronize()
    readings.deliver()
    assert taken == digests.of_weights(on_cpu, readings) and None not in taken.values()
