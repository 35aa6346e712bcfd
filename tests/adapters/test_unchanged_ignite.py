"""An engine that is checked on every step ends as it would have without the guard."""

import types
from collections import Counter
from contextlib import ExitStack

import pytest
import torch
from ignite.engine import (
    Engine,
    EventEnum,
    Events,
    create_supervised_evaluator,
    create_supervised_trainer,
)
from ignite.metrics import Accuracy
from torch import nn
from torch._inductor import config as inductor_config

from ignite_syncguard import SyncGuard
from tests.adapters.test_unchanged_lightning import STEPS, loader
from tests.cases import correct, more_correct
from tests.harness import DEVICES, FRAMEWORKS, GUARDS, bugs, digest, generator_states, run, seed
from tests.variants import each

LOSS = nn.CrossEntropyLoss()
settings = types.ModuleType("settings")
settings.__file__ = __file__
steps_taken = 0


class Inner(EventEnum):
    BACKWARD_DONE = "backward_done"


def supervised(model, optimizer, device, **options):
    return create_supervised_trainer(model, optimizer, LOSS, device, **options)


def accumulating(model, optimizer, device):
    return supervised(model, optimizer, device, gradient_accumulation_steps=4)


def deterministic(model, optimizer, device):
    return supervised(model, optimizer, device, deterministic=True)


def scaled(model, optimizer, device):
    scaler = torch.amp.GradScaler(device, growth_interval=2)
    return supervised(model, optimizer, device, amp_mode="amp", scaler=scaler)


def _update(batch):
    global steps_taken
    steps_taken += 1
    loss = LOSS(settings.model(batch[0].to(settings.device)), batch[1].to(settings.device))
    (loss / steps_taken).backward()
    settings.optimizer.step()
    settings.optimizer.zero_grad()
    return loss.item()


def through_globals(model, optimizer, device):
    global steps_taken
    steps_taken, settings.model, settings.optimizer, settings.device = 0, model, optimizer, device
    return Engine(lambda engine, batch: _update(batch))


def closure_firing_events(model, optimizer, device):
    rng, scheduler = torch.Generator().manual_seed(3), torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def step(engine, batch):
        inputs, labels = engine.state.batch
        inputs += torch.rand(inputs.shape, generator=rng)
        optimizer.zero_grad()
        LOSS(model(inputs.to(device)), labels.to(device)).backward()
        engine.fire_event(Inner.BACKWARD_DONE)
        optimizer.step()
        scheduler.step()
        engine.state.total = getattr(engine.state, "total", 0) + 1
        if engine.state.total == 2 * STEPS - 1:
            engine.terminate()
        return engine.state.total

    engine = Engine(step)
    engine.register_events(*Inner)
    return engine


def job(make, device, guard):
    seed()
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 3))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=0.01)
    trainer, calls, outputs = make(model, optimizer, device), Counter(), []
    evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()}, device)
    for event in (*Events, *(Inner if make is closure_firing_events else ())):
        if event != Events.EXCEPTION_RAISED:
            trainer.add_event_handler(event, lambda _, name=event.name: calls.update([name]))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda e: outputs.append(e.state.output))
    trainer.on(Events.EPOCH_COMPLETED)(
        lambda: outputs.append(dict(evaluator.run(loader()).metrics))
    )
    if guard:
        guard.attach(trainer)
        guard.attach(evaluator)
    trainer.run(loader(shuffle=True), max_epochs=2)
    scaler = getattr(trainer.state, "scaler", None)
    parts = (model.state_dict(), optimizer.state_dict(), scaler and scaler.state_dict())
    return [digest(part) for part in (*parts, generator_states(), sorted(calls.items()), outputs)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "make",
    [supervised, accumulating, deterministic, scaled, through_globals, closure_firing_events],
)
def test_job_is_unchanged(make, device):
    guard = SyncGuard(every_n_steps=1)
    assert job(make, device, guard) == job(make, device, None)
    assert guard.report.checks == guard.report._coverage.steps >= 3 * STEPS - 1
    assert not bugs(guard.report)


def on(device, *kinds, marks=()):
    marks = [*marks, pytest.mark.gpu] if device == "cuda" else []
    return [pytest.param(k, device, marks=marks, id=f"{k.__name__}-{device}") for k in kinds]


STATEFUL = (correct.EveryRandomSource, correct.QueueAndCounters, correct.HalfFilledScratch)
ON_GPU_ONLY = (
    correct.MetricReadNextStep,
    correct.Compiled,
    more_correct.RecurrentWithDropout,
)
# Torch 2.11 resets a graph's random offset on the capture stream, and does not order that before
# the first replay. On a shared GPU, even an unguarded run then draws other numbers now and then.
WITH_GRAPHS = on("cuda", more_correct.CudaGraphs, marks=[pytest.mark.alone])


@each("framework", FRAMEWORKS, quick=["ignite"])
@pytest.mark.parametrize(
    ("kind", "device"), [*on("cpu", *STATEFUL), *on("cuda", *STATEFUL, *ON_GPU_ONLY), *WITH_GRAPHS]
)
def test_stateful_case_is_unchanged(kind, device, framework, monkeypatch, request):
    monkeypatch.setattr(kind, "device", device)
    # Autotuning goes by timings, and its choices make even unguarded runs differ.
    untuned = {
        "test_configs.force_filter_reduction_configs": True,
        "triton.autotune_pointwise": False,
    }
    request.addfinalizer((patches := ExitStack()).close)
    patches.enter_context(inductor_config.patch(untuned if device == "cuda" else {}))
    ends, compiled = [], []
    for guard in (GUARDS[framework](every_n_steps=1), None):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        seed()
        case = kind(rows=16)
        run(framework, case, guard, steps=6)
        generators = dict(zip(("cpu", "cuda", "random", "numpy"), generator_states(), strict=True))
        parts = {"total": getattr(case, "total", 0), **case.state_dict(), **generators}
        ends.append({name: digest(each) for name, each in parts.items()})
        compiled.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        if guard:
            assert guard.report.checks == 6 and not bugs(guard.report), guard.report
    assert ends[0] == ends[1]
    assert compiled[0] == compiled[1]
