"""Two NCCL ranks under a real Trainer and a real Engine."""

import time

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from ignite.engine import create_supervised_trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import syncguard
from syncguard.distributed.timeouts import timeouts
from tests.cases import out_of_step, races
from tests.cases.base import Loader
from tests.cases.collectives import local
from tests.distributed.test_gloo import Classifier, batches, network
from tests.harness import (
    FRAMEWORKS,
    GUARDS,
    QUIET,
    Module,
    assert_silent,
    bugs,
    digest,
    generator_states,
    guarded,
    lines_of,
    marked_lines,
    seed,
)
from tests.ranks import in_ddp, on_ranks
from tests.variants import crossed, full

pytestmark = [pytest.mark.gpu, pytest.mark.nccl]
SETUPS = ("ddp", "fsdp2", "sync batch norm", "bf16 hook", "zero")


def optimizer_for(setup, parameters):
    if setup == "zero":
        return ZeroRedundancyOptimizer(list(parameters), torch.optim.AdamW, lr=0.01)
    return torch.optim.AdamW(parameters, lr=0.01)


class Parallel(Classifier):
    def __init__(self, setup):
        super().__init__()
        self.kind = setup

    def configure_model(self):
        if self.kind == "fsdp2":
            fully_shard(self.net[0], mesh=self.device_mesh["data_parallel"])
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return optimizer_for(self.kind, self.parameters())


def trainer_for(guard, **options):
    callbacks = [guard] if guard else []
    return pl.Trainer(devices=1, num_nodes=2, max_epochs=1, callbacks=callbacks, **QUIET, **options)


def under_lightning(setup, guard):
    strategy = DDPStrategy(ddp_comm_hook=bf16_compress_hook if setup == "bf16 hook" else None)
    trainer = trainer_for(
        guard,
        strategy=pl.strategies.ModelParallelStrategy(2, 1) if setup == "fsdp2" else strategy,
        sync_batchnorm=setup == "sync batch norm",
        use_distributed_sampler=False,
    )
    trainer.fit(module := Parallel(setup))
    return module, trainer.callback_metrics


def under_ignite(setup, guard):
    model = network().cuda()
    if setup == "fsdp2":
        fully_shard(model[0])
        fully_shard(model)
    else:
        convert = nn.SyncBatchNorm.convert_sync_batchnorm
        model = nn.parallel.DistributedDataParallel(convert(model) if "norm" in setup else model)
    if setup == "bf16 hook":
        model.register_comm_hook(None, bf16_compress_hook)
    optimizer = optimizer_for(setup, model.parameters())
    engine = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), "cuda")
    if guard:
        guard.attach(engine)
    return model, engine.run(batches()).output


def with_and_without(framework, setup):
    job = {"lightning": under_lightning, "ignite": under_ignite}[framework]
    guard, ends = GUARDS[framework](every_n_steps=2), []
    for each in (guard, None):
        seed()
        model, metrics = job(setup, each)
        state = [local(tensor) for tensor in (*model.parameters(), *model.buffers())]
        ends.append(digest((state, metrics, generator_states())))
    return ends[0] == ends[1], guard.report


@crossed(setup=[*SETUPS[:3], *map(full, SETUPS[3:])], framework=FRAMEWORKS)
def test_two_ranks_end_bit_identical_checked_and_silent(framework, setup):
    for identical, report in on_ranks(2, with_and_without, framework, setup, backend="nccl"):
        assert identical and report.cuda_checked and not report._coverage.stood_down
        assert all("rebuilt" in reason for reason in report.skipped), report
        assert_silent(report)


def captures_while_a_collective_waits():
    """Rank 0's capture, in CUDA's default mode, lasts until the guard has seen a stall."""
    shared, own, graph = torch.ones(8).cuda(), torch.ones(8).cuda(), torch.cuda.CUDAGraph()
    dist.all_reduce(shared)
    own.add_(1).sum().item()
    with syncguard.Guard() as guard:
        guard.wrap(torch.sum)(own)
        out_of_step.pause(dist.get_rank() == 1)
        work = dist.all_reduce(shared, async_op=True)
        if dist.get_rank() == 0:
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin()
                own.add_(1)
                time.sleep(timeouts.stall + timeouts.settling)
                graph.capture_end()
            graph.replay()
        work.wait()
    return own[0].item(), bugs(guard.report)


def test_graph_is_captured_while_the_guard_reads_the_flight_recorder():
    results = on_ranks(2, captures_while_a_collective_waits, backend="nccl", speed=4)
    assert results == [(3, []), (2, [])]


class UnwaitedOnTwoRanks(races.UnwaitedCollective):
    def forward(self, batch):
        inputs, labels = batch
        keys = inputs.tanh()
        gathered = keys.new_empty(2 * len(keys), keys.size(1))
        work = dist.all_gather_into_tensor(gathered, keys, async_op=True)  # culprit
        features = self.trunk(inputs)
        if self.fixed:
            work.wait()
        loss = self.loss(features + gathered[: len(keys)], labels)  # culprit
        work.wait()
        return loss


def with_a_bug_on_rank_one(framework, kind):
    reports = []
    for fixed in (dist.get_rank() != 1, True):
        seed()
        case, steps = kind(fixed=fixed).cuda(), 12 if reports else 8
        if framework == "ignite":
            reports.append(guarded("ignite", in_ddp(case), steps=steps))
        else:
            guard = GUARDS["lightning"](every_n_steps=4)
            trainer_for(guard, strategy="ddp").fit(Module(case), Loader(case, steps))
            reports.append(guard.report)
    return reports


@crossed(kind=[UnwaitedOnTwoRanks, full(races.MissingJoin)], framework=FRAMEWORKS)
def test_race_on_rank_one_is_located(framework, kind):
    for report, twin in on_ranks(2, with_a_bug_on_rank_one, framework, kind, backend="nccl"):
        assert len(bugs(report)) == 1, report
        (finding,) = bugs(report)
        assert (finding.kind, finding.evidence["ranks"]) == ("stream-race", [1])
        assert marked_lines(kind) <= lines_of(finding), report
        assert_silent(twin)
