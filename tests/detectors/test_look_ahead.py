"""Lightning fetches one batch ahead from a loader that has no length."""

import numpy as np
import pytest
import torch

from tests.cases.base import Case
from tests.harness import GUARDS, bugs, run


class OnTheCpu(Case):
    device, hidden = "cpu", 16

    def forward(self, batch):
        return super().forward([torch.as_tensor(each) for each in batch])


class Pipeline:
    def __init__(self, case, hand_over):
        self.case, self.hand_over = case, hand_over

    def __iter__(self):
        outputs = self.case.host_batch(0)
        for batch in self.case.batches(12):
            for output, values in zip(outputs, batch, strict=True):
                output.copy_(values)
            yield [self.hand_over(each) for each in outputs]


class SizedPipeline(Pipeline):
    def __len__(self):
        return 12


def same(tensor):
    return tensor


@pytest.mark.parametrize(
    ("framework", "loader", "hand_over", "is_bug"),
    [
        ("lightning", Pipeline, same, True),
        ("lightning", Pipeline, torch.Tensor.detach, True),
        ("lightning", Pipeline, torch.clone, False),
        ("lightning", Pipeline, torch.Tensor.numpy, True),
        ("lightning", Pipeline, np.array, False),
        ("lightning", SizedPipeline, same, False),
        ("ignite", Pipeline, same, False),
    ],
)
def test_fetch_that_overwrites_the_waiting_batch(framework, loader, hand_over, is_bug):
    case = OnTheCpu(rows=4)
    report = run(framework, case, GUARDS[framework](), loader=loader(case, hand_over))
    assert [each.kind for each in bugs(report)] == ["batch-overwritten"] * is_bug
    assert all("fetches one batch ahead" in each.message for each in bugs(report))
    assert report.checks >= 3
