"""Steps that raise only in one of the guard's own experiments."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.cases import loaders, races
from tests.cases.base import CLASSES, Case, RaisesWhenWatched
from tests.distributed.test_gloo import with_an_error_in_one_check
from tests.expectations import LARGE, assert_found, each_framework
from tests.harness import GUARDS, assert_silent, digest, guarded, run, seed
from tests.ranks import in_ddp, on_ranks
from tests.variants import crossed

pytestmark = pytest.mark.gpu


class Ctc(Case):
    """With its lengths on the CPU, `ctc_loss` raises under any dispatch mode."""

    def loss(self, features, labels):
        scores = self.head(features).view(4, -1, CLASSES).log_softmax(2)
        count = scores.size(1)
        lengths = torch.full((count,), 4), torch.ones(count, dtype=torch.long)
        return F.ctc_loss(scores, labels[:count, None].clamp_min(1), *lengths)


class CtcWithARace(Ctc, races.MissingJoin):
    pass


class RaisesBeforeItsWait(RaisesWhenWatched, loaders.LoaderReusesDeviceBuffer):
    """Correct if the step ends with a wait for the GPU, which a watched replay never reaches."""


@each_framework
def test_step_that_cannot_be_watched_is_still_checked(framework):
    assert_found(races.MissingJoin, guarded(framework, CtcWithARace(), steps=8), located=True)
    twin = guarded(framework, CtcWithARace(fixed=True))
    assert_silent(twin)
    assert not twin.skipped and any("host syncs" in each for each in twin._coverage.limits)


@each_framework
def test_survey_that_was_cut_short_gives_no_loader_alarm(framework):
    assert_silent(guarded(framework, RaisesBeforeItsWait(), ends_with_item=True))


@each_framework
def test_loader_bug_is_found_without_a_survey(framework):
    assert_found(RaisesBeforeItsWait, guarded(framework, RaisesBeforeItsWait()), located=False)


def under_ddp(racing_rank, guard):
    seed()
    case = CtcWithARace(fixed=dist.get_rank() != racing_rank).cuda()
    return run("ignite", in_ddp(case), guard, steps=16), digest(case.state_dict())


def on_two_ranks():
    twin, weights = under_ddp(None, GUARDS["ignite"](every_n_steps=4))
    unchanged = weights == under_ddp(None, None)[1]
    return twin, unchanged, under_ddp(1, GUARDS["ignite"](every_n_steps=4))[0]


def test_ranks_survive_a_step_that_cannot_be_watched():
    results = on_ranks(2, on_two_ranks)
    for twin, unchanged, _ in results:
        assert_silent(twin)
        assert unchanged
    assert_found(races.MissingJoin, results[0][2], located=True)


def with_an_error_in_backward(error):
    setup = error, "bucket views", "register_full_backward_hook"
    with GUARDS["plain"](every_n_steps=1) as guard:
        ends = [with_an_error_in_one_check(*setup, each, "cuda") for each in (guard, None)]
    return ends[0] == ends[1], guard.report


@crossed(error=[ValueError, torch.OutOfMemoryError], ranks=[1, 2])
def test_backward_pass_that_is_cut_short_leaves_ddp_unchanged(error, ranks):
    backend = "nccl" if ranks == 1 else "gloo"
    for identical, report in on_ranks(ranks, with_an_error_in_backward, error, backend=backend):
        assert_silent(report)
        assert identical and sum("DDP" not in reason for reason in report.skipped) == 1


class TimedWithEvents(Case):
    """`elapsed_time` raises without the wait before it, which a download gets tested."""

    def forward(self, batch):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        loss = super().forward(batch)
        for _ in range(16):
            self.trunk(batch[0])  # keeps the GPU well behind
        loss.detach().to("cpu", non_blocking=True)
        end.record()
        end.synchronize()
        self.milliseconds = start.elapsed_time(end)
        return loss


@each_framework
def test_wait_that_the_step_needs_is_listed_and_costs_no_check(framework):
    report = guarded(framework, TimedWithEvents(rows=LARGE), steps=12)
    assert_silent(report)
    (wait,) = (each for each in report.findings if each.sites[0].source == "end.synchronize()")
    assert wait.evidence["verdict"] == "not tested" and not report.skipped
    assert all(name.endswith("milliseconds") for name in report._coverage.not_compared)
    assert not report._coverage.noise
