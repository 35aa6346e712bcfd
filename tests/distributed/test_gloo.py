"""Three ranks, because two would hide a change in the order of sums."""

import functools
import itertools
import time

import ignite.distributed as idist
import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, create_supervised_trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

import syncguard
from syncguard.distributed.timeouts import timeouts
from syncguard.replay import replayer
from syncguard.reporting.files import read_folder
from syncguard.state import host_memory
from tests.cases.base import RaisesWhenWatched
from tests.cases.loaders import ThreadReusesHostBuffer
from tests.harness import GUARDS, QUIET, bugs, digest, generator_states, guarded, seed
from tests.processes import in_new_process
from tests.ranks import in_ddp, on_ranks
from tests.variants import full

STEPS = 8


def network():
    return nn.Sequential(nn.Linear(8, 300), nn.BatchNorm1d(300), nn.Dropout(), nn.Linear(300, 3))


def batches():
    rng = torch.Generator().manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    return [(torch.randn(8, 8, generator=rng), torch.arange(8) % 3) for _ in range(STEPS)]


class Classifier(pl.LightningModule):
    def __init__(self, sometimes_unused=False):
        super().__init__()
        self.net = network()
        self.extra = nn.Linear(3, 3) if sometimes_unused else None

    def training_step(self, batch, batch_idx):
        scores = self.net(batch[0])
        if self.extra and batch_idx % 2 == 0:
            scores = self.extra(scores)
        loss = nn.functional.cross_entropy(scores, batch[1])
        self.log("loss", loss, sync_dist=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("score", self.net(batch[0]).mean(), sync_dist=True)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(batches(), batch_size=None)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def fit(guard, accumulate=1, **ddp):
    seed()
    module = Classifier(ddp.get("find_unused_parameters", False))
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=3,
        strategy=DDPStrategy(**ddp),
        max_epochs=2,
        accumulate_grad_batches=accumulate,
        use_distributed_sampler=False,
        callbacks=[guard] if guard else [],
        **QUIET,
    )
    trainer.fit(module)
    states = module.state_dict(), trainer.optimizers[0].state_dict(), trainer.callback_metrics
    return digest((states, generator_states()))


def ignite_job(guard, sharded=False):
    seed()
    model = fully_shard(network()) if sharded else idist.auto_model(network())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loss = nn.CrossEntropyLoss()
    engine = create_supervised_trainer(model, optimizer, loss, gradient_accumulation_steps=2)
    if guard:
        guard.attach(engine)
    engine.run(batches(), max_epochs=2)
    weights = [each.full_tensor() if sharded else each for each in model.parameters()]
    return digest((weights, generator_states()))


SETUPS = {
    "plain": ("lightning", fit, {}),
    "accumulation": ("lightning", fit, {"accumulate": 3}),
    "static graph": ("lightning", fit, {"static_graph": True}),
    "bucket views": ("lightning", fit, {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.002}),
    "unused parameters": ("lightning", fit, {"find_unused_parameters": True, "accumulate": 2}),
    "ignite": ("ignite", ignite_job, {}),
    "fsdp2": ("ignite", ignite_job, {"sharded": True}),
}
needs_fsdp2 = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch's FSDP2 needs a GPU"
)


def each_of(setups, quick=None):
    marks = {name: [needs_fsdp2] * (name == "fsdp2") for name in setups}
    for name in set(setups) - set(quick or setups):
        marks[name].append(pytest.mark.full)
    return pytest.mark.parametrize("name", [pytest.param(n, marks=m) for n, m in marks.items()])


def with_and_without(name):
    framework, job, options = SETUPS[name]
    guard = GUARDS[framework](every_n_steps=1)
    return job(guard, **options) == job(None, **options), guard.report


@each_of(SETUPS, quick=["unused parameters", "fsdp2"])
def test_three_ranks_end_bit_identical(name):
    for identical, report in on_ranks(3, with_and_without, name):
        assert identical and report.checks >= STEPS + 4 and not bugs(report), report


def with_an_error_on_rank_one():
    expected, calls, sketch = fit(None), [], replayer.sketch

    def failing(*args):
        calls.append(1)
        return 1 / 0 if len(calls) == 4 and dist.get_rank() == 1 else sketch(*args)

    replayer.sketch = failing
    guard = GUARDS["lightning"](every_n_steps=1)
    return fit(guard) == expected, guard.report._coverage.stood_down


def test_error_in_the_guard_on_one_rank_makes_all_stand_down():
    for identical, reason in on_ranks(3, with_an_error_on_rank_one):
        assert identical and "ZeroDivisionError" in reason


def ddp(**options):
    return functools.partial(nn.parallel.DistributedDataParallel, bucket_cap_mb=0.002, **options)


WRAPPERS = {
    "ddp": ddp(),
    "bucket views": ddp(gradient_as_bucket_view=True),
    "static graph": ddp(static_graph=True),
    "unused parameters": ddp(find_unused_parameters=True),
    "fsdp2": fully_shard,
}


def with_an_error_in_one_check(error, wrapper, hook, guard, device="cpu"):
    def fail(*_):
        if error and syncguard.is_replaying() and len(losses) == 3:
            raise error

    seed()
    net, losses = network().to(device), []
    getattr(net[1], hook)(fail)
    model = WRAPPERS[wrapper](net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def step(batch):
        loss = nn.functional.cross_entropy(model(batch[0].to(device)), batch[1].to(device))
        loss.backward()
        if len(losses) % 2:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    run = guard.wrap(step) if guard else step
    for batch in batches():
        losses.append(run(batch))
    weights = [each.full_tensor() if wrapper == "fsdp2" else each for each in model.parameters()]
    return digest((losses, weights))


def with_errors_on_all_ranks(error, name):
    results, hooks = {}, ("register_forward_hook", "register_full_backward_hook")
    for setup in itertools.product([name], hooks):
        with syncguard.Guard(every_n_steps=1) as guard:
            ends = [with_an_error_in_one_check(error, *setup, each) for each in (guard, None)]
        results[setup] = ends[0] == ends[1], guard.report
    return results


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (ValueError, "the step raised ValueError in a replay"),
        full(torch.OutOfMemoryError, "there is not enough free GPU memory"),
    ],
)
@each_of(WRAPPERS, quick=["static graph"])
def test_error_that_all_ranks_meet_in_a_replay_only_skips_the_check(error, reason, name):
    for results in on_ranks(3, with_errors_on_all_ranks, error, name):
        for setup, (identical, report) in results.items():
            assert identical and report.skipped[reason] == 1 and report.checks >= 3, setup


def with_errors_on_rank_one(error, name):
    return with_errors_on_all_ranks(error if dist.get_rank() == 1 else None, name)


@pytest.mark.parametrize("error", [full(ValueError), torch.OutOfMemoryError])
@each_of(WRAPPERS, quick=["bucket views"])
def test_error_on_one_rank_in_a_replay_only_skips_the_check(error, name):
    for results in on_ranks(3, with_errors_on_rank_one, error, name):
        for setup, (identical, report) in results.items():
            assert identical and report.checks >= 3 and not report._coverage.stood_down, setup
            assert sum(n for reason, n in report.skipped.items() if "DDP" not in reason) == 1


def out_of_memory_after_the_last_replay():
    calls, sketch = [], replayer.sketch

    def failing(*args):
        calls.append(1)
        if len(calls) == 2 and dist.get_rank() == 1:
            raise torch.OutOfMemoryError
        return sketch(*args)

    replayer.sketch = failing
    with syncguard.Guard(every_n_steps=2) as guard:
        step = guard.wrap(dist.all_reduce)
        for batch in torch.ones(6, 1):
            step(batch)
    return guard.report


def test_one_rank_out_of_memory_at_the_end_of_a_check_costs_that_check():
    for report in on_ranks(2, out_of_memory_after_the_last_replay):
        assert (report.checks, report.skipped) == (2, {"there is not enough free GPU memory": 1})


def room_after_a_check():
    host_memory.free_bytes = lambda root: [6000]
    with syncguard.Guard(every_n_steps=1) as guard:
        guard.wrap(int)()
    return host_memory.ranks_on_host, host_memory.has_room(1000), host_memory.has_room(1001)


def test_ranks_of_a_host_share_half_of_its_free_memory():
    assert on_ranks(3, room_after_a_check) == [(3, True, False)] * 3


def with_an_iterator_on_rank_two():
    model = nn.parallel.DistributedDataParallel(network())
    held = iter([]) if dist.get_rank() == 2 else None
    with syncguard.Guard(every_n_steps=3) as guard:
        step = guard.wrap(lambda batch: (model(batch[0]).sum().backward(), held))
        for batch in batches():
            step(batch)
    return guard.report


def test_skip_on_one_rank_is_a_skip_on_all():
    for report in on_ranks(3, with_an_iterator_on_rank_two):
        ((reason, count),) = report.skipped.items()
        assert (report.checks, count) == (0, 2) and "an iterator" in reason


def evaluating(batches_by_rank):
    """A wait for the full timeout would outlast the test."""
    timeouts.rendezvous, timeouts.latecomers = 3600, 0.2
    guard = GUARDS["ignite"](every_n_steps=2)
    guard.attach(evaluator := Engine(lambda engine, batch: batch))
    if count := batches_by_rank[dist.get_rank()]:
        evaluator.run(range(count))
    (done := dist.FileStore("done", -1)).set(str(dist.get_rank()), "")
    done.wait(["0", "1"])
    return guard.report.checks, guard.report.skipped.get(APART, 0)


APART = "the ranks did not reach the step together"


@pytest.mark.parametrize("batches_by_rank", [(6, 0), (0, 6), (8, 4), (5, 8)], ids=str)
def test_rank_does_not_wait_for_one_that_is_not_in_its_loop(batches_by_rank):
    results = on_ranks(2, evaluating, batches_by_rank)
    assert results[0][0] == results[1][0] <= min(batches_by_rank) // 2
    assert [sum(each) for each in results] == [count // 2 for count in batches_by_rank]


def starting_late(late_rank):
    timeouts.rendezvous, timeouts.latecomers = 3600, 0.05
    time.sleep(0.5 * (dist.get_rank() == late_rank))
    with syncguard.Guard(every_n_steps=1) as guard:
        step = guard.wrap(dist.all_reduce)
        for batch in torch.ones(4, 1):
            step(batch)
    return guard.report.checks


@pytest.mark.parametrize("late_rank", [0, 1])
def test_rank_that_starts_its_loop_late_costs_one_check(late_rank):
    assert on_ranks(2, starting_late, late_rank) in ([3, 3], [4, 4])  # a busy host can even it out


class SlowReader(ThreadReusesHostBuffer):
    """The refill comes in the middle of a check, however long the ranks take to meet."""

    def batches(self, steps):
        inputs, labels = self.host_batch(0)
        self.refill = None if self.fixed else inputs.data_ptr()
        return ((inputs, labels) for _ in range(steps))

    def forward(self, batch):
        if self.refill and syncguard.is_replaying():
            import ctypes

            ctypes.c_float.from_address(self.refill).value = time.perf_counter() % 1
        return super().forward(batch)


def with_a_bug_on_rank_one():
    case = SlowReader(fixed=dist.get_rank() != 1, rows=4)
    return guarded("ignite", case, steps=100, every_n_steps=2, on_finding="stop")


def test_finding_on_one_rank_reaches_rank_zero_and_stops_all():
    reports = on_ranks(3, with_a_bug_on_rank_one)
    (finding,) = reports[0].findings
    assert (finding.rank, finding.evidence["ranks"]) == (1, [1])
    assert {report._coverage.steps for report in reports} == {6}
    assert [each.rank for each in read_folder("syncguard_logs").findings] == [1]


class UnwatchableReader(RaisesWhenWatched, SlowReader):
    """The refill makes rank 1 alone want to watch its operators."""


def with_a_step_that_cannot_be_watched():
    case = UnwatchableReader(fixed=dist.get_rank() != 1, rows=4)
    return guarded("ignite", in_ddp(case), steps=12, every_n_steps=3)


def test_step_that_raises_when_its_operators_are_watched_costs_one_check():
    reports = on_ranks(3, with_a_step_that_cannot_be_watched)
    assert [(each.kind, each.rank) for each in reports[0].findings] == [("batch-overwritten", 1)]
    for report in reports:
        assert (report.checks, sum(report.skipped.values())) == (3, 1)
        assert any("host syncs" in limit for limit in report._coverage.limits)


def spawned(strategy):
    guard = GUARDS["lightning"](every_n_steps=4)
    trainer = pl.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, callbacks=guard, **QUIET
    )
    earlier = guard.report._coverage
    earlier.ignored, earlier.repeats = 3, 1
    trainer.fit(Classifier())
    assert guard.report.checks == 2
    assert (guard.report._coverage.ignored, guard.report._coverage.repeats) == (3, 1)


@pytest.mark.parametrize("strategy", ["ddp_fork", full("ddp_spawn")])
def test_ranks_that_the_trainer_starts_hand_their_report_back(strategy):
    in_new_process(spawned, strategy)
