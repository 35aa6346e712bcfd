"""The kernel that saves the weights. A mistake in it would fault the GPU, so it runs alone."""

import pytest
import torch

from syncguard.cuda.copy_on_nan import CopyOnNan
from tests.processes import in_crashing_process

pytestmark = [pytest.mark.gpu, pytest.mark.stalls]


def copies_are_made_when_due(dtype):
    images = torch.randn(3, 5, 7, 9, device="cuda").to(memory_format=torch.channels_last)
    weights = [images, torch.randn(3, device="cuda", dtype=dtype), torch.randn(99_999).cuda()]
    copy, good = CopyOnNan(weights), torch.full([5000], torch.finfo(dtype).max, dtype=dtype).cuda()
    nan, infinite = good.clone(), good.clone()
    nan[-1], infinite[0] = torch.nan, -torch.inf
    history = {}

    def serial_after(gradient, probe):
        serial = len(history) + 1
        history[serial] = [each.add_(1).cpu() for each in weights]
        copy.launch(gradient, probe, serial)
        torch.cuda.synchronize()
        return copy.serial

    steps = [(good, 0), (nan, 0), (nan, 0), (nan, 1), (good, 0), (nan, 0), (good, 0), (good, 1)]
    assert [serial_after(*step) for step in steps] == [0, 2, 2, 2, 2, 2, 2, 2]
    assert serial_after(infinite, 1) == serial_after(good, 1) == 9
    assert all(map(torch.equal, [values for _, values in copy.values()], history[9]))
    assert len(list(copy.values())) == len(weights)

    weights[2].data = weights[2].clone()
    assert serial_after(nan, 0) == 9 and not list(copy.values())
    copy.close(gpu_idle=True)


def with_each_type():
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        copies_are_made_when_due(dtype)
    return torch.ones(1, device="cuda").item()


def test_weights_are_copied_at_the_first_bad_gradient_unless_one_has_moved():
    assert in_crashing_process(with_each_type) == 1
