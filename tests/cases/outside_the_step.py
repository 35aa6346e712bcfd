"""Races that no replay of one step can see. Each function trains, and returns what it computed.

It is given a way to make a guard for a framework (which may give None), and whether to be correct.
"""

import itertools
import queue
import threading

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from ignite.metrics import Loss
from torch.distributed.fsdp import FullyShardedDataParallel

from tests.cases import models, races
from tests.cases.base import WIDTH, Case, Loader
from tests.harness import QUIET, Module, run, step_for


def finds(kind):
    def marked(program):
        program.kind = kind
        return program

    return marked


def pinned(case, steps=12):
    return [tuple(each.pin_memory() for each in case.host_batch(step)) for step in range(steps)]


class Pinned(Case):
    def batches(self, steps):
        return pinned(self, steps)


def fit(guard, module, loader, callbacks=(), **options):
    callbacks = [*callbacks, *filter(None, [guard])]
    trainer = pl.Trainer(devices=1, max_epochs=1, callbacks=callbacks, **QUIET, **options)
    trainer.fit(module, loader)


def engine_for(step, guard):
    engine = Engine(lambda engine, batch: step(batch))
    if guard:
        guard.attach(engine)
    return engine


def finished(tensors):
    torch.cuda.synchronize()
    return [each.detach().cpu() for each in tensors]


@finds("stream-race")
def average_in_a_callback(guard_for, fixed):
    class Average(pl.Callback):
        def on_train_start(self, trainer, module):
            self.stream = torch.cuda.Stream()
            self.weights = [each.detach().clone() for each in module.parameters()]
            self.stream.wait_stream(torch.cuda.current_stream())

        def on_before_optimizer_step(self, *_):
            torch.cuda.current_stream().wait_stream(self.stream)

        def on_train_batch_end(self, trainer, module, *_):
            if fixed:
                self.stream.wait_stream(torch.cuda.current_stream())
            with torch.no_grad(), torch.cuda.stream(self.stream):
                torch._foreach_lerp_(self.weights, list(module.parameters()), 0.1)  # culprit

    case, average = Pinned(), Average()
    fit(guard_for("lightning"), Module(case), Loader(case, 12), [average])
    return finished(average.weights)


@finds("stream-race")
def norm_in_a_handler(guard_for, fixed):
    case, side, norms = Pinned(), torch.cuda.Stream(), []
    engine = engine_for(step_for(case), guard_for("ignite"))

    @engine.on(Events.ITERATION_COMPLETED)
    def note_norm():
        main = torch.cuda.current_stream()
        if fixed:
            side.wait_stream(main)
        with torch.cuda.stream(side):
            norms.append(case.head.weight.detach().norm())  # culprit
        main.wait_stream(side)

    engine.run(Loader(case, 12))
    return finished(norms)


@finds("stream-race")
def thread_with_its_own_stream(guard_for, fixed):
    case, waiting, scores = Pinned().cuda(), queue.Queue(), []

    def score():
        own = torch.cuda.Stream()
        with torch.cuda.stream(own):
            while (item := waiting.get()) is not None:
                if fixed:
                    own.wait_event(item[1])
                scores.append(item[0].softmax(-1).max().item())  # culprit

    @torch.no_grad()
    def step(batch):
        return case.trunk(batch[0].cuda(non_blocking=True))  # culprit

    engine, thread = engine_for(step, guard_for("ignite")), threading.Thread(target=score)

    @engine.on(Events.ITERATION_COMPLETED)
    def hand_over():
        waiting.put((engine.state.output, torch.cuda.current_stream().record_event()))

    thread.start()
    try:
        engine.run(Loader(case, 24))
    finally:
        waiting.put(None)
        thread.join()
    return scores


@finds("stream-race")
def step_takes_from_an_iterator(guard_for, fixed):
    class TakesFromAnIterator(races.SideCase):
        def forward(self, batch):
            inputs, labels = batch
            main = torch.cuda.current_stream()
            self.side.wait_stream(main)
            with torch.cuda.stream(self.side):
                target = inputs @ self.teacher  # culprit
            features = self.trunk(inputs) * next(self.scales)
            if self.fixed:
                main.wait_stream(self.side)
            return self.loss(features - target, labels)  # culprit

    case = TakesFromAnIterator(fixed)
    case.scales = (1 / number for number in itertools.count(1))
    run("ignite", case, guard_for("ignite"), steps=12)
    return finished(case.parameters())


@finds("stream-race")
def captured_graph(guard_for, fixed):
    case, graph, side, results = Pinned().cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream(), []
    inputs = torch.zeros(case.rows, WIDTH, device="cuda")

    def two_branches():
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            gate = inputs.sigmoid()  # culprit
        features = inputs.tanh()
        if fixed:
            main.wait_stream(side)
        gated = features * gate  # culprit
        main.wait_stream(side)
        return gated

    def step(batch):
        inputs.copy_(batch[0], non_blocking=True)
        graph.replay()
        return results[0].sum()

    engine = engine_for(step, guard_for("ignite"))

    @engine.on(Events.STARTED)
    def capture():
        with torch.cuda.graph(graph):
            results.append(two_branches())

    engine.run(Loader(case, 12))
    return finished(results)


@finds("early-host-read")
def metric_reads_early(guard_for, fixed):
    case = Pinned().cuda()

    @torch.no_grad()
    def step(batch):
        logits = case.head(case.trunk(batch[0].cuda(non_blocking=True)))
        return logits.to("cpu", non_blocking=not fixed), batch[1]  # culprit

    engine = engine_for(step, guard_for("ignite"))
    Loss(F.cross_entropy).attach(engine, "loss")
    return [torch.tensor(engine.run(Loader(case, 12)).metrics["loss"])]


@finds("early-host-write")
def numpy_refills_a_pinned_buffer(guard_for, fixed):
    class Refills(Case):
        def batches(self, steps):
            staging, uploaded = torch.empty(self.rows, WIDTH).pin_memory(), torch.cuda.Event()
            labels = self.host_batch(0)[1].cuda()
            for step in range(steps):
                if fixed:
                    uploaded.synchronize()
                staging.numpy()[:] = self.host_batch(step)[0].numpy()
                inputs = staging.cuda(non_blocking=True)  # culprit
                uploaded.record()
                yield inputs, labels

    run("ignite", case := Refills(), guard_for("ignite"), steps=12)
    return finished(case.parameters())


@finds("batch-overwritten")
def trainer_fetches_ahead(guard_for, fixed):
    class Pipeline:
        def __iter__(self):
            outputs = [each.cuda() for each in case.host_batch(0)]
            for batch in pinned(case):
                for output, values in zip(outputs, batch, strict=True):
                    output.copy_(values, non_blocking=True)
                yield [each.clone() for each in outputs] if fixed else outputs  # culprit

    case = Case()
    fit(guard_for("lightning"), Module(case), Pipeline())
    return finished(case.parameters())


@finds("stream-race")
def under_accumulation(guard_for, fixed):
    class Averages(Module):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            main = torch.cuda.current_stream()
            main.wait_stream(side)
            optimizer.step(closure)  # culprit
            if fixed:
                side.wait_stream(main)
            with torch.no_grad(), torch.cuda.stream(side):
                torch._foreach_lerp_(averages, list(self.parameters()), 0.5)  # culprit

    case, side = Pinned(), torch.cuda.Stream()
    averages = [each.detach().cuda() for each in case.parameters()]
    fit(guard_for("lightning"), Averages(case), Loader(case, 32), accumulate_grad_batches=8)
    return finished(averages)


@finds("gradient-overwritten")
def graphed_accumulation(guard_for, fixed):
    case = Pinned().cuda()
    sample = torch.zeros(case.rows, WIDTH, device="cuda")
    case.trunk = torch.cuda.make_graphed_callables(case.trunk, (sample,))
    optimizer = torch.optim.SGD(case.parameters(), 0.01)
    for parameter in case.parameters() if fixed else ():
        parameter.grad = torch.zeros_like(parameter)

    def step(batch):
        case([each.cuda(non_blocking=True) for each in batch]).backward()  # culprit

    engine = engine_for(step, guard_for("ignite"))

    @engine.on(Events.ITERATION_COMPLETED(every=3))
    def update():
        optimizer.step()
        optimizer.zero_grad(set_to_none=not fixed)

    engine.run(Loader(case, 12))
    return finished(case.parameters())


CASES = [
    graphed_accumulation,
    under_accumulation,
    average_in_a_callback,
    norm_in_a_handler,
    thread_with_its_own_stream,
    step_takes_from_an_iterator,
    captured_graph,
    metric_reads_early,
    numpy_refills_a_pinned_buffer,
    trainer_fetches_ahead,
]


@finds("stream-race")
def rare_path(guard_for, fixed, at=300):
    model, side, norms = models.ResNet50(), torch.cuda.Stream(), []
    batches = [tuple(each.cuda() for each in model.batch())] * (at + 4)
    train = step_for(model)

    def step(engine, batch):
        loss, main = train(batch), torch.cuda.current_stream()
        if engine.state.iteration == at:
            if fixed:
                side.wait_stream(main)
            with torch.cuda.stream(side):
                norms.append(model.net.fc.weight.detach().norm())  # culprit
            main.wait_stream(side)
        return loss

    guard_for("ignite").attach(engine := Engine(step))
    engine.run(batches)
    return finished(norms)


@finds("stream-race")
def under_fsdp1(guard_for, fixed):
    """For a rank of a process group."""

    class Sharded(races.SideCase):
        def forward(self, batch):
            inputs, labels = batch
            main = torch.cuda.current_stream()
            self.side.wait_stream(main)
            with torch.cuda.stream(self.side):
                target = inputs.tanh()  # culprit
            features = self.trunk(inputs)
            if self.fixed:
                main.wait_stream(self.side)
            return self.loss(features - target, labels)  # culprit

    case = Sharded(fixed).cuda()
    case.trunk = FullyShardedDataParallel(case.trunk)
    model = FullyShardedDataParallel(case)
    run("ignite", model, guard_for("ignite"), loader=Loader(case, 12))
    return finished(model.parameters())
