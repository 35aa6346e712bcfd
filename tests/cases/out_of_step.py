"""Jobs in which rank `ODD` falls out of step, their twins, and jobs that only look as if it did.

Each function takes a maker of guards, whether to be the twin, and the device.
"""

import os
import time

import ignite.distributed as idist
import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Average, MeanAbsoluteError
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import MeanMetric

from syncguard.distributed.timeouts import timeouts
from tests.harness import QUIET

ODD = 1


def pause(is_wanted=True):
    """For longer than it takes the guard to notice a stall and to settle a proof."""
    time.sleep(is_wanted * (timeouts.stall + timeouts.settling + 3 * timeouts.tick))


def is_odd(fixed=False):
    return dist.get_rank() == ODD and not fixed


def batches(count=12):
    return torch.utils.data.DataLoader([(torch.randn(8, 4), torch.randn(8, 1))] * count, None)


class Regression(pl.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.net, self.fixed = nn.Linear(4, 1), fixed

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(guard_for, module, device, count=12):
    size = dist.get_world_size()
    spread = {"devices": size} if device == "cpu" else {"devices": 1, "num_nodes": size}
    options = {"max_epochs": 2, "use_distributed_sampler": False, **spread, **QUIET}
    trainer = pl.Trainer(device, "ddp", callbacks=[guard_for("lightning")], **options)
    trainer.fit(module, batches(count), batches(3))


def keys_in_another_order(guard_for, fixed, device):
    class Logs(Regression):
        def training_step(self, batch, batch_idx):
            values = {"loss": super().training_step(batch, batch_idx), "size": 8.0}
            for key in sorted(values, reverse=is_odd(fixed)):
                self.log(key, values[key], sync_dist=True)
            return values["loss"]

    fit(guard_for, Logs(fixed), device)


def loss_that_skips_the_model(guard_for, fixed, device):
    class Skips(Regression):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if is_odd() and batch_idx == 7:
                return loss * 0 if fixed else torch.zeros((), requires_grad=True)
            return loss

    fit(guard_for, Skips(fixed), device)


def one_rank_logs(guard_for, fixed, device):
    class Logs(Regression):
        def on_validation_epoch_end(self):
            if is_odd():
                self.log("score", 1.0, sync_dist=not fixed, rank_zero_only=fixed)

    fit(guard_for, Logs(fixed), device)


def one_rank_saves(guard_for, fixed, device):
    class Saves(Regression):
        def on_train_epoch_end(self):
            if fixed or is_odd():
                self.trainer.save_checkpoint("last.ckpt")

    fit(guard_for, Saves(fixed), device)


def _others_exit(fixed):
    """As at the end of a script."""
    if not (fixed or is_odd()):
        os._exit(0)


def one_rank_computes_in_the_last_hook(guard_for, fixed, device):
    class Computes(Regression):
        def on_train_epoch_end(self):
            if self.current_epoch == 1 and (fixed or is_odd()):
                (mean := MeanMetric().to(device)).update(1.0)
                mean.compute()

    fit(guard_for, Computes(fixed), device)
    _others_exit(fixed)


def one_rank_reduces_in_the_last_handler(guard_for, fixed, device):
    trainer, _ = trainer_for(guard_for("ignite"), device)

    @trainer.on(Events.EPOCH_COMPLETED(once=2))
    def report():
        if fixed or is_odd():
            idist.all_reduce(trainer.state.output)

    trainer.run(batches(), max_epochs=2)
    _others_exit(fixed)


def one_rank_reduces(guard_for, fixed, device):
    """The others' next collective is a reduction of another size, for which gloo aborts."""
    model = DistributedDataParallel(nn.Linear(4, 1).to(device))

    def step(index):
        (loss := model(torch.ones(4, device=device)).sum()).backward()
        if index == 7 and (fixed or is_odd()):
            dist.all_reduce(loss.detach())

    loop(guard_for("plain"), step, 12)


def one_batch_more(guard_for, fixed, device):
    fit(guard_for, Regression(fixed), device, 12 + is_odd(fixed))


def trainer_for(guard, device):
    idist.get_rank()  # as under idist.Parallel, its own group is made by all ranks
    model = DistributedDataParallel(nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    guard.attach(trainer := create_supervised_trainer(model, optimizer, F.mse_loss, device))
    return trainer, model


def engine_with_one_batch_more(guard_for, fixed, device):
    trainer_for(guard_for("ignite"), device)[0].run(batches(12 + is_odd(fixed)))


def one_rank_evaluates(guard_for, fixed, device):
    trainer, model = trainer_for(guard := guard_for("ignite"), device)
    guard.attach(
        evaluator := create_supervised_evaluator(model.module, {"error": MeanAbsoluteError()})
    )

    @trainer.on(Events.EPOCH_COMPLETED)
    def evaluate():
        if fixed or is_odd():
            evaluator.run(batches(1))

    trainer.run(batches(), max_epochs=2)


def metrics_in_another_order(guard_for, fixed, device):
    engine = Engine(lambda engine, batch: {"low": 1.0, "high": 9.0})
    for name in sorted(["low", "high"], reverse=is_odd(fixed)):
        Average(lambda output, name=name: output[name]).attach(engine, name)
    guard_for("ignite").attach(engine)
    engine.run(batches())


def reductions_in_another_order(guard_for, fixed, device):
    def step(engine, batch):
        total, count = batch[0].sum().to(device), torch.tensor(8.0, device=device)
        if is_odd(fixed):
            idist.all_reduce(count)  # culprit
            idist.all_reduce(total)
        else:
            idist.all_reduce(total)  # culprit
            idist.all_reduce(count)

    guard_for("ignite").attach(engine := Engine(step))
    engine.run(batches())


def groups_in_another_order(guard_for, fixed, device):
    groups, values = [dist.new_group(), dist.new_group()], torch.ones(2, device=device)

    def step(index):
        for group in groups[:: -1 if is_odd(fixed) and index == 7 else 1]:
            dist.all_reduce(values, group=group)  # culprit

    loop(guard_for("plain"), step, 12)


def loop(guard, step, count):
    with guard:
        step = guard.wrap(step)
        for index in range(count):
            step(index)


def stops_when_a_rank_runs_out(guard_for, device):
    """That rank sets the others' flag, from a line of its own."""
    with guard_for("plain") as guard:
        step = guard.wrap(torch.sum)
        for _ in range(4):
            stop = torch.zeros(1, device=device)
            for _ in range(5 + 3 * is_odd()):
                dist.all_reduce(stop)
                if stop:
                    break
                step(stop)
                time.sleep(0.05)
            if not stop:
                dist.all_reduce(torch.ones(1, device=device))


def stages_and_branches(guard_for, device):
    """Every rank is on lines of its own, and the odd one is slow in one step."""
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    ends, values = dist.new_group([0, last]), torch.ones(4, device=device)

    def step(index):
        if rank:
            dist.recv(values, rank - 1)
        pause(is_odd() and index == 7)
        if rank < last:
            dist.send(values, rank + 1)
        if rank == 0:
            dist.all_reduce(values, group=ends)
        if rank == last:
            dist.all_reduce(torch.zeros_like(values), group=ends)
        for source in range(last + 1):
            if rank == source:
                dist.broadcast(values, source)
                dist.all_reduce(values)
            else:
                dist.broadcast(torch.empty_like(values), source)
                dist.all_reduce(torch.zeros_like(values))
        if rank == 0:
            values.fill_(1)
            dist.barrier()
        else:
            dist.barrier()

    loop(guard_for("plain"), step, 12)


def joins(guard_for, device):
    model = DistributedDataParallel(nn.Linear(4, 1).to(device))

    def step(index):
        pause(index == 13)
        model(torch.ones(4, device=device)).sum().backward()

    with model.join():
        loop(guard_for("plain"), step, 12 + 3 * is_odd())


def saves_slowly(guard_for, device):
    trainer, _ = trainer_for(guard_for("ignite"), device)

    @trainer.on(Events.EPOCH_COMPLETED(once=1))
    def save():
        time.sleep((timeouts.deputy + 2 * timeouts.settling) * (dist.get_rank() == 0))
        dist.barrier()

    trainer.run(batches(), max_epochs=2)


def barrier_in_a_handler_meets_one_after_the_run(guard_for, device):
    trainer, _ = trainer_for(guard_for("ignite"), device)
    if is_odd():
        trainer.on(Events.EPOCH_COMPLETED)(lambda: dist.barrier())
    trainer.run(batches())
    if not is_odd():
        pause()
        dist.barrier()


def runs_again_after_a_pause(guard_for, device):
    """The others wait in the next run's first step, while one rank's loop is over."""
    trainer, _ = trainer_for(guard_for("ignite"), device)
    trainer.run(batches())
    pause(is_odd())
    trainer.run(batches())


# What each finding must say, and whether it is of the silent form.
MISMATCHES = {
    keys_in_another_order: (("'loss'", "'size'", "same keys in the same order"), True),
    loss_that_skips_the_model: (("skipped the reduction", "at step 7"), False),
    one_rank_logs: (("'score'", "rank_zero_only=True"), False),
    one_rank_saves: (("saves a checkpoint alone", "save_checkpoint on every rank"), False),
    one_rank_reduces: (("dist.all_reduce(loss.detach())", "another path"), False),
    one_rank_computes_in_the_last_hook: (("ended the loop", "mean.compute()"), False),
    one_rank_reduces_in_the_last_handler: (("ended the loop", "idist.all_reduce("), False),
    one_batch_more: (("has more batches", "25 train", "24 train", "limit_train_batches"), False),
    engine_with_one_batch_more: (
        ("has more batches", "13 train", "12 train", "epoch_length"),
        False,
    ),
    one_rank_evaluates: (("evaluates alone", "'error'", "one_rank_only"), False),
    metrics_in_another_order: (("'low'", "'high'"), True),
    reductions_in_another_order: (("all_reduce(count)", "all_reduce(total)"), True),
    groups_in_another_order: (("process groups in another order",), False),
}
HONEST = [
    stages_and_branches,
    joins,
    stops_when_a_rank_runs_out,
    saves_slowly,
    barrier_in_a_handler_meets_one_after_the_run,
    runs_again_after_a_pause,
]
