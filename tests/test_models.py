import gc

import pytest
import torch

import syncguard
from tests.cases import models, races
from tests.cases.base import Case
from tests.expectations import quick_under_lightning
from tests.harness import (
    FRAMEWORKS,
    assert_silent,
    bugs,
    digest,
    guarded,
    lines_of,
    marked_lines,
    runs_ahead_of_the_gpu,
    seed,
    step_for,
    thread_using_the_gpu,
)
from tests.processes import in_new_process
from tests.variants import crossed, full

pytestmark = pytest.mark.gpu


def resnet50():
    return models.ResNet50(rows=16)


def gpt2():
    return models.GPT2(rows=2, length=512)


@crossed(make=[resnet50, gpt2], framework=FRAMEWORKS)
@pytest.mark.parametrize("checks", [4, full(50)])
def test_many_checks_of_a_real_model_give_no_alarm(make, framework, checks):
    report = guarded(framework, make(), steps=checks + 2, every_n_steps=1)
    torch.cuda.empty_cache()
    assert_silent(report)
    assert report.checks >= checks and report.cuda_checked


def test_gpt2_with_a_side_stream_gives_no_alarm():
    """The side stream makes every check compare."""
    case = models.GPT2WithRace(fixed=True, rows=4, n_layer=7)
    report = guarded("ignite", case, steps=5, every_n_steps=1)
    assert_silent(report)
    assert report._coverage.noisy_values


@quick_under_lightning
def test_race_in_gpt2_is_located(framework):
    (finding,) = bugs(
        guarded(framework, models.GPT2WithRace(rows=2, length=512, n_layer=7), steps=8)
    )
    torch.cuda.empty_cache()
    assert marked_lines(models.GPT2WithRace) <= lines_of(finding)


def test_unchecked_step_adds_no_host_sync():
    assert runs_ahead_of_the_gpu(Case(), after=8)


def reserved_beside_a_thread():
    case, reserved = races.MissingJoin(fixed=True), []
    with thread_using_the_gpu(), syncguard.Guard(every_n_steps=1) as guard:
        step = guard.wrap(step_for(case))
        for batch in case.batches(50):
            step(batch)
            reserved.append(torch.cuda.memory_reserved())
    assert_silent(guard.report)
    return reserved


def test_thread_that_allocates_during_checks_does_not_make_the_cache_grow():
    reserved = in_new_process(reserved_beside_a_thread)
    assert max(reserved[10:]) <= max(reserved[:10]) + 48 * 2**20


def weights_with_little_memory(guard, fraction_mib):
    seed()
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="cuda") for _ in range(4)))
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(fraction_mib * 2**20 / total)
    step = guard.wrap(step) if guard else step
    for _ in range(6):
        step(torch.ones(8, 4096, device="cuda"))
    return digest([each.double().sum(-1) for each in model.parameters()])


def with_little_memory(mebibytes):
    expected = weights_with_little_memory(None, mebibytes)
    gc.collect()
    torch.cuda.empty_cache()
    with syncguard.Guard(every_n_steps=2) as guard:
        return weights_with_little_memory(guard, mebibytes) == expected, guard.report


@pytest.mark.parametrize(("mebibytes", "checks"), [(1900, 2), (1420, 0)])
def test_check_without_room_moves_to_the_host_or_is_skipped(mebibytes, checks):
    """Training needs 1,350 MiB, new gradients 256 more, and a snapshot 1,024."""
    identical, report = in_new_process(with_little_memory, mebibytes)
    assert identical and not report._coverage.stood_down
    assert report.checks == checks, report
    assert report.skipped == {"there is not enough free GPU memory": 3 - checks}
