"""CUDA has fewer work queues than streams, and a delay holds up the whole of a queue."""

import os

import pytest
import torch

import syncguard
from syncguard.cuda import zero_free_memory
from tests.cases import races
from tests.harness import bugs, guarded
from tests.processes import in_new_process

pytestmark = pytest.mark.gpu


def summing_on(side, fixed):
    def step(batch):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            doubled = batch * 2
        if fixed:
            torch.cuda.current_stream().wait_stream(side)
        return batch + doubled

    return step


def streams_with_free_memory(count):
    batch, sides = torch.ones(1024, device="cuda"), [torch.cuda.Stream() for _ in range(count)]
    for side in sides:
        summing_on(side, fixed=True)(batch)
    return batch, sides


def bugs_on_each_stream(count, fixed):
    batch, sides = streams_with_free_memory(count)
    reports = [syncguard.check(summing_on(side, fixed), batch) for side in sides]
    return [len(bugs(report)) for report in reports if report.cuda_checked]


@pytest.mark.parametrize("fixed", [False, True])
def test_race_on_any_of_more_streams_than_queues(fixed):
    assert in_new_process(bugs_on_each_stream, 10, fixed) == [0 if fixed else 1] * 10


def side_streams_in_each_scrub(count):
    """By number. The step uses the first."""
    batch, sides = streams_with_free_memory(count)
    choose, scrubs = zero_free_memory._streams_to_zero, []

    def choosing(*args):
        chosen = choose(*args)
        scrubs.append(tuple(i for i, side in enumerate(sides) if side.cuda_stream in chosen))
        return chosen

    zero_free_memory._streams_to_zero = choosing
    syncguard.check(summing_on(sides[0], fixed=True), batch)
    return scrubs


@pytest.mark.parametrize(("count", "between_replays"), [(3, (0, 1, 2)), (10, (0,))])
def test_scrubs_between_replays_leave_the_step_its_queues(count, between_replays):
    first, *between, last = in_new_process(side_streams_in_each_scrub, count)
    assert first == last == tuple(range(count))
    assert set(between) == {between_replays}


def with_work_queues(count):
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = str(count)
    return guarded("plain", races.MissingJoin(), steps=8)


def test_too_few_queues_are_not_mistaken_for_health():
    report = in_new_process(with_work_queues, 1)
    assert any("MAX_CONNECTIONS, which is 1" in each for each in report._coverage.limits)
    assert "CUDA_DEVICE_MAX_CONNECTIONS" in str(report)
    report = in_new_process(with_work_queues, 8)
    assert bugs(report) and "CUDA_DEVICE_MAX_CONNECTIONS" not in str(report)
