"""A kernel that waits for a later launch neither hangs a replay nor counts as a race."""

import pytest

import syncguard
from tests.harness import assert_silent


@pytest.mark.gpu
@pytest.mark.alone
def test_kernel_that_waits_for_a_later_launch_gets_its_signal():
    step, gave_up = pytest.importorskip("tests.cases.waiting_kernel").step_and_count()
    with syncguard.Guard(every_n_steps=2) as guard:
        step = guard.wrap(step)
        for number in range(6):
            step(number)
    assert gave_up.item() == 0
    assert_silent(guard.report)
    assert "seems to wait for a later launch" in str(guard.report)
