"""Extensions that compute on tensors are replayed at every check, since races are found there."""

import ctypes

import pytest
import torch
from torch.utils import cpp_extension

import syncguard
from tests.harness import bugs, digest, seed
from tests.processes import in_new_process

STEPS, SIZE = 3, 64
SCALING = "void scale(torch::Tensor values) { values.mul_(0.5); }"
LAUNCHING = """
__global__ void halve(float *values) { values[threadIdx.x] *= 0.5f; }
void scale(torch::Tensor values) { halve<<<1, values.numel()>>>(values.data_ptr<float>()); }
"""


# Each returns a function that changes a tensor in place.
def cpp():
    built = cpp_extension.load_inline("halving", SCALING, functions="scale", build_directory=".")
    return lambda values: built.scale(values)


def cuda():
    header = "void scale(torch::Tensor values);"
    built = cpp_extension.load_inline("launching", header, LAUNCHING, "scale", build_directory=".")
    return lambda values: built.scale(values)


def triton_kernel():
    import triton

    global tl  # Triton looks a kernel's names up among its globals
    import triton.language as tl

    @triton.jit
    def halve(values, size: tl.constexpr):
        places = values + tl.arange(0, size)
        tl.store(places, tl.load(places) * 0.5)

    return lambda values: halve[(1,)](values, SIZE)


def cupy_kernel():
    import cupy

    source = 'extern "C" __global__ void halve(float *values) { values[threadIdx.x] *= 0.5f; }'
    halve = cupy.RawKernel(source, "halve")

    def scale(values):
        array = cupy.asarray(values)
        halve((1,), (SIZE,), (array,))
        array += cupy.ones(SIZE, cupy.float32)

    return scale


def cuda_bindings():
    from cuda.bindings import driver

    return lambda values: driver.cuMemsetD32Async(values.data_ptr(), 0, 1, driver.CUstream(0))


def driver_through_ctypes():
    driver = ctypes.CDLL("libcuda.so.1")

    def clear(values):
        address = ctypes.c_void_p(values.data_ptr())
        assert driver.cuMemsetD32Async(address, 0, ctypes.c_size_t(1), None) == 0

    return clear


def torchvision_operator():
    from torchvision.ops import roi_align

    def pool(values):
        boxes = [values.new_tensor([[0, 0, 4, 4]])]
        values += roi_align(values.view(1, 1, 8, 8), boxes, 2).mean()

    return pool


def with_and_without(make, device):
    operator, ends = make(), []

    def train(guard):
        seed()
        model, total = torch.nn.Linear(SIZE, 1).to(device), torch.ones(SIZE, device=device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(batch):
            operator(total.add_(batch))
            optimizer.zero_grad()
            model(total.clone()).sum().backward()
            optimizer.step()

        step = guard.wrap(step) if guard else step
        for _ in range(STEPS):
            step(torch.randn(SIZE, device=device))
        ends.append(digest((total, model.state_dict())))

    train(None)
    with syncguard.Guard(every_n_steps=1) as guard:
        train(guard)
    return ends, guard.report


def on_gpu(make, needs, *marks):
    return pytest.param(make, "cuda", needs, marks=[pytest.mark.gpu, *marks], id=make.__name__)


@pytest.mark.parametrize(
    ("make", "device", "needs"),
    [
        pytest.param(cpp, "cpu", "ninja", marks=pytest.mark.full),
        pytest.param(torchvision_operator, "cpu", "torchvision", marks=pytest.mark.full),
        on_gpu(cuda, "ninja", pytest.mark.full),
        on_gpu(triton_kernel, "triton"),
        on_gpu(cupy_kernel, "cupy"),
        on_gpu(cuda_bindings, "cuda.bindings"),
        on_gpu(driver_through_ctypes, "ctypes"),
        on_gpu(torchvision_operator, "torchvision"),
    ],
)
def test_step_is_replayed_at_every_check_and_unchanged(make, device, needs):
    pytest.importorskip(needs)
    if make is cuda and cpp_extension.CUDA_HOME is None:
        pytest.skip("needs nvcc")
    (plain, guarded), report = in_new_process(with_and_without, make, device)
    assert (report.checks, report.skipped) == (STEPS, {}), report
    assert plain == guarded and not bugs(report)
