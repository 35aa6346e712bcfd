"""A host sync's cause comes from the operation that waited, whatever its line says."""

import pytest
import torch

from syncguard.detectors.host_syncs.causes import cause_of
from syncguard.replay.operator_trace import Naming
from syncguard.replay.plan import Wait, Work
from syncguard.replay.recorder import TraceRecorder


@pytest.mark.parametrize(
    ("read", "is_branch"),
    [
        (lambda x: max(x[0], x[1]), True),
        (lambda x: torch.equal(x, x), True),
        (lambda x: x[0].item() if len(x) else None, False),
    ],
)
def test_branch_is_known_by_the_value_that_is_read(read, is_branch):
    with Naming(recorder := TraceRecorder()):
        read(torch.ones(2))
    wait = Wait(0, 0.1, operation="_local_scalar_dense", is_truth_value=recorder.reads_a_bool)
    assert ("branch" in cause_of(wait).why) == is_branch


@pytest.mark.parametrize("is_unpinned", [True, False])
def test_unpinned_upload_says_so(is_unpinned):
    cause = cause_of(Wait(0, 0.1, Work.BLOCKING_UPLOAD, is_unpinned=is_unpinned))
    assert ("pin_memory=True" in cause.fix) == is_unpinned
