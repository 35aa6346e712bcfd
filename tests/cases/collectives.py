"""Correct plain loops that communicate. Each function makes a step, and a way to read its state."""

import queue
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import syncguard
from tests.harness import digest, seed

WIDTH, STEPS = 32, 8


def local(tensor):
    return getattr(tensor, "to_local", tensor.detach)()


def layers(device):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)).to(device)


def trainer_of(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)

    def update(loss=None, gradient=None):
        if loss is not None:
            loss.backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    return update, lambda: [local(each) for each in model.parameters()]


def neighbours():
    rank, size = dist.get_rank(), dist.get_world_size()
    return (rank - 1) % size, (rank + 1) % size


def tensor_parallel(device):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    model = parallelize_module(layers(device), mesh, plan)
    update, read = trainer_of(model)
    return lambda batch: update(model(batch).square().mean()), read


def pipeline(device):
    model, rank, size = layers(device), dist.get_rank(), dist.get_world_size()
    stage = PipelineStage(model, rank, size, torch.device(device, 0 if device == "cuda" else None))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    update, read = trainer_of(model)

    def step(batch):
        schedule.step(*[batch][: rank == 0], target=batch if rank == size - 1 else None)
        update()

    return step, read


def send_and_receive(device):
    model = layers(device)
    update, read = trainer_of(model)

    def first(batch):
        features, gradient = model(batch), torch.empty_like(batch)
        dist.send(features.detach(), 1)
        dist.recv(gradient, 1)
        update(features, gradient)

    def second(batch):
        dist.recv(features := torch.empty_like(batch), 0)
        update((model(features.requires_grad_()) - batch).square().mean())
        dist.send(features.grad, 0)

    return (first, second)[dist.get_rank()], read


def receive_posted_first(device):
    """A sync after the receive would wait for a send that comes after it on the other rank too."""
    model, (before, after) = layers(device), neighbours()
    groups = [dist.new_group() for _ in range(dist.get_world_size())]
    update, read = trainer_of(model)
    for sender, group in enumerate(groups):  # NCCL connects a pair when both first use it
        if sender == dist.get_rank():
            dist.send(torch.ones(8, WIDTH, device=device), after, group)
        elif sender == before:
            dist.recv(torch.ones(8, WIDTH, device=device), before, group)
    update((model(torch.ones(8, WIDTH, device=device)) - 1).square().mean())  # loads the kernels

    def step(batch):
        arriving = dist.irecv(theirs := torch.empty_like(batch), before, groups[before])
        features = model(batch)
        leaving = dist.isend(features.detach(), after, groups[dist.get_rank()])
        arriving.wait(), leaving.wait()
        update((features - theirs).square().mean())

    return step, read


def grouped_ring(device):
    model, (before, after) = layers(device), neighbours()
    update, read = trainer_of(model)
    dist.barrier()

    def step(batch):
        features, theirs = model(batch), torch.empty_like(batch)
        both = [
            dist.P2POp(dist.isend, features.detach(), after),
            dist.P2POp(dist.irecv, theirs, before),
        ]
        for work in dist.batch_isend_irecv(both):
            work.wait()
        update((features - theirs).square().mean())

    return step, read


def several_groups(device, crossed=False):
    model, rank = layers(device), dist.get_rank()
    groups = [dist.new_group(), dist.new_group()]
    alone = [dist.new_group([each]) for each in range(dist.get_world_size())][rank]
    update, read = trainer_of(model)
    for group in (*groups, alone):
        dist.all_reduce(torch.ones(WIDTH, device=device), group=group)

    def step(batch):
        features = model(batch)
        sums = [features.detach().sum(0), batch.sum(0)]
        order = [0, 1][:: -1 if crossed and rank else 1]
        for work in [
            dist.all_reduce(sums[i].mul_(2), group=groups[i], async_op=True) for i in order
        ]:
            work.wait()
        dist.all_reduce(sums[0], group=alone)
        with dist._coalescing_manager():
            dist.all_reduce(sums[0]), dist.all_reduce(sums[1])
        update((features - sums[0] / 64 - sums[1] / 64).square().mean())

    return step, read


def groups_in_other_orders(device):
    return several_groups(device, crossed=True)


def pending_across_steps(device):
    model, last, pending = layers(device), torch.zeros(1, device=device), []
    update, read = trainer_of(model)

    def step(batch):
        if pending:
            pending.pop().wait()
        update((loss := model(batch).square().mean()) / (1 + last))
        time.sleep(0.01 * dist.get_rank())
        pending.append(dist.all_reduce(last.copy_(loss.detach()), async_op=True))

    return step, lambda: (pending[0].wait(), last, read())[1:]


def message_for_the_next_step(device):
    model, pending, steps = layers(device), [], []
    update, read = trainer_of(model)
    dist.send(torch.ones(8, WIDTH, device=device), 1) if dist.get_rank() == 0 else dist.recv(
        torch.ones(8, WIDTH, device=device), 0
    )

    def step(batch):
        steps.append(1)
        if dist.get_rank() == 1 and len(steps) > 1:
            dist.recv(batch, 0)
        while pending:
            pending.pop().wait()
        update((features := model(batch)).square().mean())
        if dist.get_rank() == 0 and len(steps) < STEPS:
            pending.append(dist.isend(features.detach(), 1))

    return step, read


def collective_a_step_apart(device):
    """Rank 0 starts it as a step ends, and rank 1 as the next begins."""
    model, total, steps = layers(device), torch.ones(1, device=device), []
    update, read = trainer_of(model)
    group, pending = dist.new_group(), []
    dist.all_reduce(total, group=group)
    update(model(torch.ones(8, WIDTH, device=device)).square().mean())  # loads the kernels

    def step(batch):
        steps.append(1)
        if dist.get_rank() == 1 and len(steps) > 1:
            pending.append(dist.all_reduce(total, group=group, async_op=True))
        while pending:
            pending.pop().wait()
        update(model(batch).square().mean())
        if dist.get_rank() == 0 and len(steps) < STEPS:
            pending.append(dist.all_reduce(total, group=group, async_op=True))

    return step, lambda: (total, read())


def every_collective(device):
    model, rank, size = (
        DistributedDataParallel(layers(device)),
        dist.get_rank(),
        dist.get_world_size(),
    )
    update, read = trainer_of(model)

    def many():
        return [torch.empty(WIDTH, device=device) for _ in range(size)]

    def step(batch):
        row, total = batch[0].clone(), torch.zeros((), device=device)
        for root in range(size):
            dist.broadcast(shared := row.clone(), root)
            dist.reduce(row.clone(), root)
            dist.gather(row, many() if rank == root else None, root)
            dist.scatter(part := many()[0], list(batch[:size]) if rank == root else None, root)
            total += shared.sum() + part.sum()
        dist.all_gather(rows := many(), row)
        dist.all_gather_into_tensor(flat := torch.cat(many()), row)
        dist.reduce_scatter_tensor(part, flat)
        sent, got = (
            [rank + each + 1 for each in range(size)],
            [rank + each + 1 for each in range(size)],
        )
        dist.all_to_all_single(mixed := row.new_empty(sum(got)), row[: sum(sent)], got, sent)
        if device == "cuda":
            dist.reduce_scatter(many()[0], rows)
            dist.all_to_all(many(), rows)
        dist.all_gather_object(names := [None] * size, f"rank {rank}")
        dist.barrier()
        total += sum(rows).sum() + part.sum() + mixed.sum() + len("".join(names))
        update((model(batch) * total.tanh()).square().mean())

    return step, read


def plain_ddp(device):
    model = DistributedDataParallel(layers(device), bucket_cap_mb=0.002)
    update, read = trainer_of(model)
    return lambda batch: update(model(batch).square().mean()), read


def sparse_embedding(device):
    """No row comes twice in a batch, so that the order of a sum does not matter."""
    table = nn.Embedding(80, WIDTH, sparse=True)
    model = DistributedDataParallel(nn.Sequential(table, layers(device)).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch):
        optimizer.zero_grad()
        rows = (batch[:, 0].sigmoid() * 9).long() + torch.arange(0, 80, 10, device=device)
        model(rows).square().mean().backward()
        optimizer.step()

    return step, lambda: list(model.parameters())


def run(program, device, guard, taker=None):
    """`taker`: the rank that takes from a queue as its fourth step starts, which no replay may."""
    seed()
    (inner, read), commands = program(device), queue.Queue()
    commands.put("go")

    def step(batch, index):
        if index == 3 and dist.get_rank() == taker:
            commands.get_nowait()
        inner(batch)

    rng = torch.Generator().manual_seed(0 if program is tensor_parallel else dist.get_rank())
    guarded = guard.wrap(step) if guard else step
    for index, batch in enumerate(torch.randn(STEPS, 8, WIDTH, generator=rng).to(device)):
        guarded(batch.clone(), index)
    return digest(read())


def with_and_without(program, device, taker=None):
    """Whether the job ends the same, and the guard's report."""
    expected = run(program, device, None, taker)
    with syncguard.Guard(every_n_steps=2) as guard:
        return run(program, device, guard, taker) == expected, guard.report
