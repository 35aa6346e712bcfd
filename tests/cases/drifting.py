"""Jobs whose replicas part with no error, their twins, and jobs whose ranks differ by design.

Each function takes a maker of guards, whether to be the twin, and the device.
"""

import contextlib

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ignite.engine import Engine
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_hooks
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from tests.cases import bert
from tests.harness import QUIET, seed

STEPS = 20


def own_batches(device="cpu", steps=STEPS):
    """Each rank has its own. The global generator is then seeded alike on all."""
    own = torch.Generator().manual_seed(100 + dist.get_rank())
    seed()
    inputs = torch.randn(steps, 8, 16, generator=own).to(device)
    return list(zip(inputs, torch.randint(4, (steps, 8), generator=own).to(device), strict=True))


def train(guard, model, batches, optimizer=None, between=lambda index: None, loss_of=None):
    """`between` runs between the backward pass and the update."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(index, batch):
        loss = loss_of(batch) if loss_of else F.cross_entropy(model(batch[0]), batch[1])
        optimizer.zero_grad()
        loss.backward()
        between(index)
        optimizer.step()
        return loss.detach()

    with guard:
        step = guard.wrap(step)
        for index, batch in enumerate(batches):
            step(index, batch)


def bypass(guard_for, fixed, device):
    """openvla-oft, issue 160: the head is called through `.module`."""
    batches = own_batches(device)
    backbone, head = (DistributedDataParallel(nn.Linear(16, n).to(device)) for n in (16, 4))
    optimizer = torch.optim.AdamW([*backbone.parameters(), *head.parameters()], 0.01)

    def step(engine, batch):
        scores = (head if fixed else head.module)(backbone(batch[0]).relu())  # culprit
        optimizer.zero_grad()
        F.cross_entropy(scores, batch[1]).backward()
        optimizer.step()

    guard_for("ignite").attach(engine := Engine(step))
    engine.run(batches)


def set_order(guard_for, fixed, device):
    """Megatron-LM, pull request 2218: gradients are reduced in an order that differs by rank."""
    batches = own_batches(device)
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(3))).to(device)

    def reduce(index):
        for layer in model[:: 1 if fixed or dist.get_rank() != 1 else -1]:
            dist.all_reduce(layer.weight.grad)  # culprit

    train(guard_for("plain"), model, batches, between=reduce)


def one_rank_decays(guard_for, fixed, device):
    """This step cannot be replayed, since it takes from an iterator."""
    batches, counter = own_batches(device), iter(range(STEPS))
    model = DistributedDataParallel(nn.Linear(16, 4).to(device))

    @torch.no_grad()
    def decay(index):
        if next(counter) == 10 and (fixed or dist.get_rank() == 1):
            model.module.bias.mul_(0.5)

    train(guard_for("plain"), model, batches, between=decay)


def one_rank_loads(guard_for, fixed, device):
    batches, model = own_batches(device), DistributedDataParallel(nn.Linear(16, 4).to(device))
    saved = nn.Linear(16, 4).state_dict()
    if fixed or dist.get_rank() != 1:
        model.module.load_state_dict(saved)
    train(guard_for("plain"), model, batches)


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(16, 4)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(guard, module, batches, epochs=1):
    options = {"max_epochs": epochs, "use_distributed_sampler": False, **QUIET}
    trainer = pl.Trainer("cpu", "ddp", dist.get_world_size(), callbacks=[guard], **options)
    trainer.fit(module, torch.utils.data.DataLoader(batches, None))


def plain_backward(guard_for, fixed, device):
    class Manual(Classifier):
        def training_step(self, batch, batch_idx):
            optimizer, loss = self.optimizers(), super().training_step(batch, batch_idx)
            optimizer.zero_grad()
            self.manual_backward(loss) if fixed else loss.backward()
            optimizer.step()

    batches, module = own_batches(), Manual()
    module.automatic_optimization = False
    fit(guard_for("lightning"), module, batches)


def unsynced_metric(guard_for, fixed, device):
    """One rank's metric stands still, so its scheduler alone lowers the rate."""

    class Scheduled(Classifier):
        def on_train_epoch_end(self):
            score = 100.0 - (0 if self.global_rank == 1 else self.current_epoch)
            self.log("score", score, sync_dist=fixed)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "score"}

    batches = own_batches(steps=4)
    fit(guard_for("lightning"), Scheduled(), batches, epochs=5)


def callback_on_some_ranks(guard_for, fixed, device):
    import transformers

    class Shrinks(transformers.TrainerCallback):
        @torch.no_grad()
        def on_step_end(self, args, state, control, model, **_):
            if fixed or args.process_index != 1:
                model.classifier.weight.mul_(0.9)

    trainer = bert.trainer_for("cpu", max_steps=4, ddp_backend="gloo")
    trainer.add_callback(Shrinks())
    guard_for("transformers").attach(trainer)
    trainer.train()


# Each has its cause, and the names of the tensors that its finding must give.
DRIFTS = {
    bypass: ("bypassed DDP", {"head.module.weight", "head.module.bias"}),
    set_order: ("order of reductions", {"model.0.weight", "model.2.weight"}),
    one_rank_decays: ("update on some ranks", {"model.module.bias"}),
    one_rank_loads: ("initial state", {"model.module.weight", "model.module.bias"}),
    plain_backward: ("unreduced gradients", {"net.weight", "net.bias"}),
    unsynced_metric: ("learning rates", set()),
    callback_on_some_ranks: ("update on some ranks", set()),
}


def batch_norm_and_accumulation(guard):
    batches = own_batches()
    model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def step(index, batch):
        updates = index % 3 == 2
        with contextlib.nullcontext() if updates else model.no_sync():
            F.cross_entropy(model(batch[0]), batch[1]).backward()
        if updates:
            optimizer.step()
            optimizer.zero_grad()

    with guard:
        step = guard.wrap(step)
        for index, batch in enumerate(batches):
            step(index, batch)


def zero(guard):
    batches = own_batches()
    model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4)))
    train(guard, model, batches, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW))


def fsdp2(guard):
    batches = own_batches()
    train(guard, fully_shard(nn.Linear(16, 4)), batches)


def tensor_parallel_by_hand(guard):
    """The shards start from one seed, and activations are all-reduced."""
    batches, shard = own_batches(), nn.Linear(16, 4)

    def loss_of(batch):
        scores = shard(batch[0])
        dist.all_reduce(total := scores.detach().clone())
        return F.cross_entropy(scores + (total - scores.detach()), batch[1])

    train(guard, shard, batches, loss_of=loss_of)


def pipeline_by_hand(guard):
    """The stages have the same names, shapes and first values."""
    batches, stage, rank = own_batches(), nn.Linear(16, 16), dist.get_rank()

    def loss_of(batch):
        if rank:
            dist.recv(inputs := torch.empty(8, 16), rank - 1)
        outputs = stage(inputs if rank else batch[0])
        if rank + 1 < dist.get_world_size():
            dist.send(outputs.detach(), rank + 1)
        return F.cross_entropy(outputs, batch[1])

    train(guard, stage, batches, loss_of=loss_of)


def experts(guard):
    batches, model = own_batches(), nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, ["1.weight", "1.bias"]
    )
    train(guard, DistributedDataParallel(model), batches)


def average(model):
    for weight in model.parameters():
        dist.all_reduce(weight.data)
        weight.data.div_(dist.get_world_size())


def local_sgd_under_no_sync(guard):
    batches, model = own_batches(), DistributedDataParallel(nn.Linear(16, 4))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
    with model.no_sync():
        train(guard, model, batches, optimizer, lambda index: index % 7 == 6 and average(model))


def local_sgd_by_a_hook(guard):
    batches, model = own_batches(), DistributedDataParallel(nn.Linear(16, 4))
    alone, _ = dist.new_subgroups(1)
    state = local_hooks.PostLocalSGDState(None, alone, start_localSGD_iter=3)
    model.register_comm_hook(state, local_hooks.post_localSGD_hook)
    train(guard, model, batches, between=lambda index: index % 7 == 6 and average(model))


def local_sgd_without_ddp(guard):
    batches, model = own_batches(), nn.Linear(16, 4)
    train(guard, model, batches, between=lambda index: index % 2 == 0 and average(model))


def uneven_epochs(guard):
    """Under `join`, ranks that have run as many steps are in different epochs."""
    batches = own_batches(steps=5 + 2 * dist.get_rank())
    model = DistributedDataParallel(nn.Linear(16, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(batch):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    with guard:
        step = guard.wrap(step)
        for _ in range(4):
            with model.join():
                for batch in batches:
                    step(batch)


def probe_of_each_ranks_own(guard):
    batches = own_batches()
    model, probe = DistributedDataParallel(nn.Linear(16, 4)), nn.Linear(16, 4)

    def loss_of(batch):
        return sum(F.cross_entropy(each(batch[0]), batch[1]) for each in (model, probe))

    train(guard, nn.ModuleList([model, probe]), batches, loss_of=loss_of)


def perturbation_that_is_taken_back(guard):
    """As in SAM, each rank adds and subtracts its own, which leaves rounding errors behind."""
    batches, model = own_batches(), DistributedDataParallel(nn.Linear(16, 4))

    @torch.no_grad()
    def perturb(index):
        for weight in model.parameters():
            weight.add_(noise := batches[index][0].mean()).sub_(noise)

    train(guard, model, batches, between=perturb)


BY_DESIGN = [
    batch_norm_and_accumulation,
    zero,
    tensor_parallel_by_hand,
    pipeline_by_hand,
    experts,
    local_sgd_under_no_sync,
    local_sgd_by_a_hook,
    local_sgd_without_ddp,
    uneven_epochs,
    probe_of_each_ranks_own,
    perturbation_that_is_taken_back,
    *[fsdp2] * hasattr(torch.cpu.Stream, "record_event"),  # an older torch's needs a GPU
]
