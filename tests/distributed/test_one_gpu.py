import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from torch.distributed.fsdp import fully_shard

from tests.cases import loaders, races
from tests.cases.base import Case, Loader
from tests.harness import (
    GUARDS,
    QUIET,
    Module,
    assert_silent,
    bugs,
    digest,
    guarded,
    lines_of,
    marked_lines,
    seed,
)
from tests.ranks import in_ddp, on_ranks
from tests.variants import full

pytestmark = pytest.mark.gpu


class Sharded(Module):
    def configure_model(self):
        fully_shard(self.case.trunk, mesh=self.device_mesh["data_parallel"])
        fully_shard(self.case, mesh=self.device_mesh["data_parallel"])


def fit(case, strategy, guard, module=Module):
    devices = dist.get_world_size()
    callbacks = [guard] if guard else []
    trainer = pl.Trainer(
        strategy=strategy, devices=devices, max_epochs=1, callbacks=callbacks, **QUIET
    )
    trainer.fit(module(case), Loader(case, 16))
    return digest([getattr(each, "to_local", each.detach)() for each in case.parameters()])


def race_on_rank_one(framework):
    seed()
    case = races.MissingJoin(fixed=dist.get_rank() != 1).cuda()
    if framework == "ignite":
        return guarded("ignite", in_ddp(case), steps=16)
    shared = [torch.device("cuda", 0)] * 2
    strategy = DDPStrategy(parallel_devices=shared, process_group_backend="gloo")
    guard = GUARDS["lightning"](every_n_steps=4)
    trainer = pl.Trainer(strategy=strategy, max_epochs=1, callbacks=[guard], **QUIET)
    trainer.fit(Module(case), Loader(case, 16))
    return guard.report


@pytest.mark.parametrize("framework", [full("lightning"), "ignite"])
def test_race_on_rank_one_reaches_rank_zero(framework):
    for report in on_ranks(2, race_on_rank_one, framework):
        (finding,) = bugs(report)
        assert (finding.rank, finding.evidence["ranks"]) == (1, [1])
        assert marked_lines(races.MissingJoin) <= lines_of(finding)


def one_nccl_rank(name):
    weights, guard = [], GUARDS["lightning"](every_n_steps=2)
    for each in (guard, None):
        seed()
        if name == "ddp":
            weights.append(fit(Case(), DDPStrategy(), each))
        else:
            weights.append(fit(Case(), pl.strategies.ModelParallelStrategy(1, 1), each, Sharded))
    return weights[0] == weights[1], guard.report


def under_fsdp1():
    guard = GUARDS["lightning"](every_n_steps=4)
    fit(loaders.PrefetcherWithoutWait(), FSDPStrategy(), guard)
    return guard.report


def test_fsdp1_is_not_replayed_but_its_loader_is_watched():
    (report,) = on_ranks(1, under_fsdp1, backend="nccl")
    assert not report.checks and "FSDP1" in next(iter(report.skipped))
    assert [each.kind for each in bugs(report)] == ["batch-not-ready"]


@pytest.mark.parametrize("name", [full("ddp"), "fsdp2"])
def test_one_nccl_rank_is_silent_and_unchanged(name):
    ((identical, report),) = on_ranks(1, one_nccl_rank, name, backend="nccl")
    assert_silent(report)
    assert identical and report.cuda_checked and not report._coverage.stood_down
