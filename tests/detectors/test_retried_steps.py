"""A NaN's retry brings back steps that are written as libraries write theirs."""

import contextlib
import importlib.util
import math
import random
import sqlite3
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from ignite.engine import Engine
from torch import nn
from torch.utils.data import DataLoader

import lightning_syncguard
import syncguard
from ignite_syncguard import SyncGuard
from tests.cases import bad_values
from tests.cases.bad_values import BAD, ROWS, WIDTH, Classifier, Images, black, train
from tests.harness import bugs, digest, lines_of, marked_lines, seed
from tests.retries import forked_retries  # noqa: F401


def only_finding(make, spoil=None):
    guard = SyncGuard()
    train("ignite", guard, "cpu", make, spoil)
    (finding,) = bugs(guard.report)
    return finding


def assert_names(finding, kind, origin="forward"):
    assert finding.evidence.get("origin") == origin, finding
    assert marked_lines(kind) <= lines_of(finding)


def test_nan_that_reaches_the_gradients_but_not_the_loss():
    finding = only_finding(partial(Classifier, bad_values.Guarded), black)
    assert_names(finding, bad_values.Guarded)
    assert finding.sites[0].operation == "sqrt" and finding.evidence["dataset_indices"] == [BAD]


@pytest.mark.parametrize(
    ("first", "origin"), [(bad_values.Standardize, "forward"), (bad_values.Length, "backward")]
)
def test_nan_at_which_a_library_raises(first, origin):
    guard, make = SyncGuard(), partial(Classifier, first, loss=bad_values.likelihood)
    with pytest.raises(ValueError, match="Expected parameter logits"):
        train("ignite", guard, "cpu", make, black)
    (finding,) = bugs(guard.report)
    assert_names(finding, first, origin)
    assert finding.evidence["dataset_indices"] == [BAD]


def test_error_that_only_speaks_of_a_nan_is_no_finding():
    class Strict(nn.Module):
        def forward(self, images):
            if (images == 0).all(1).any():
                raise ValueError("a black image would give a NaN")
            return images

    guard = SyncGuard()
    with pytest.raises(ValueError, match="black image"):
        train("ignite", guard, "cpu", partial(Classifier, Strict), black)
    assert not bugs(guard.report)


def test_exit_on_a_nan_is_traced_however_many_retries_came_to_nothing():
    model, guard = nn.Linear(2, 1), syncguard.Guard()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(batch):
        if batch[0] > 1:
            raise ValueError("this batch could give a NaN")
        if (loss := model(batch.sqrt()).sum()).isnan():
            sys.exit(1)
        loss.backward()
        optimizer.step()
        return loss

    guarded = guard.wrap(step)
    with pytest.raises(SystemExit), guard:
        for value in (1.0, 2.0, 1.0, 2.0, 1.0, 2.0, 1.0, -1.0):
            with contextlib.suppress(ValueError):
                guarded(torch.full([2], value))
    (finding,) = bugs(guard.report)
    assert [site.operation for site in finding.sites] == ["sqrt"]


class Augments(nn.Module):
    """It makes a NaN at one draw of its generator, late in the run."""

    def __init__(self, make, draw, fixed=False):
        super().__init__()
        ahead, self.generator, self.draw = make(), make(), draw
        self.unlucky = None if fixed else [draw(ahead) for _ in range(40)][-1]
        make()  # this seeds a global generator again

    def forward(self, images):
        is_unlucky = self.draw(self.generator) == self.unlucky
        return images * torch.tensor(-1.0 if is_unlucky else 1.0).sqrt()  # culprit


GENERATORS = {
    "numpy.random": (lambda: np.random.seed(3), lambda _: np.random.rand()),
    "default_rng": (lambda: np.random.default_rng(3), lambda each: each.random()),
    "Random": (lambda: random.Random(3), lambda each: each.random()),
    "torch.Generator": (
        lambda: torch.Generator().manual_seed(3),
        lambda each: torch.rand((), generator=each).item(),
    ),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_nan_that_needs_its_steps_random_numbers(name):
    first = partial(Augments, *GENERATORS[name])
    assert_names(only_finding(partial(Classifier, first)), Augments)
    guard, twin = SyncGuard(), partial(Classifier, partial(first, fixed=True))
    ends = [digest(train("ignite", each, "cpu", twin).state_dict()) for each in (guard, None)]
    assert ends[0] == ends[1] and not bugs(guard.report) and guard.report.checks >= 3


class SkipsItsFirstLayers(bad_values.Saturates):
    """As under layer dropout, its first weights get no gradient."""

    def __init__(self):
        super().__init__()
        self.skipped = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))

    def configure_optimizers(self):
        return torch.optim.Adam([*self.skipped.parameters(), *self.body.parameters()], 0.01)


def test_own_weights_are_kept_though_the_first_layers_are_skipped():
    assert_names(only_finding(SkipsItsFirstLayers), bad_values.Saturates)


class Remembers(bad_values.Standardize):
    """As a spiking neuron does, it replaces its state in each step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.zeros(ROWS, WIDTH))

    def forward(self, images):
        self.state = self.state / 2 + super().forward(images)
        return self.state


def test_state_that_the_step_spoilt_is_not_blamed():
    assert_names(only_finding(partial(Classifier, Remembers), black), bad_values.Standardize)


def bugs_after_spoiling(step, place, value):
    """Run eight steps whose first label is missing. The fifth has `value` in its inputs."""
    with syncguard.Guard(disable=["replays"]) as guard:
        guarded = guard.wrap(step)
        for number in range(8):
            inputs = torch.ones(4, 2)
            inputs[place] = value if number == 4 else 2
            guarded(inputs, torch.tensor([math.nan, 1, 1, 1]))
    return bugs(guard.report)


def masks_missing_labels(model, inputs, labels, state):
    return (model(inputs.log())[:, 0] - labels)[~labels.isnan()].sum()


def masks_missing_inputs(model, inputs, labels, state):
    inputs = inputs * (1 + 0 * labels[:, None])
    return model(inputs.log().where(~inputs.isnan(), 0)).sum()


def keeps_a_running_mean(model, inputs, labels, state):
    loss = ((model(inputs) + state["mean"]) * inputs.log()).sum()
    state["mean"] = loss.item() / 100
    return loss


def goes_on_after_an_update(model, inputs, labels, state):
    model(inputs).sum().backward()
    with torch.no_grad():
        target = inputs.log()
    return (model(inputs) * target).sum()


@pytest.mark.parametrize(
    "loss_of",
    [masks_missing_labels, masks_missing_inputs, keeps_a_running_mean, goes_on_after_an_update],
)
@pytest.mark.parametrize("is_fixed", [False, True])
def test_nan_that_the_forward_pass_makes_comes_before_other_suspects(loss_of, is_fixed):
    model, state = nn.Linear(2, 1), {"mean": 0.0}
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(inputs, labels):
        (loss := loss_of(model, inputs, labels, state)).backward()
        optimizer.step()
        return loss

    findings = bugs_after_spoiling(step, np.s_[2, 1], 2 if is_fixed else -1)
    found = [(each.evidence["origin"], each.sites[0].operation) for each in findings]
    assert found == ([] if is_fixed else [("forward", "log")])


@pytest.mark.parametrize("labels_come_first", [False, True])
def test_field_that_is_always_masked_is_not_blamed_for_another(labels_come_first):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(inputs, labels):
        pair = model(inputs)[:, 0], labels
        loss = torch.sub(*pair[:: -1 if labels_come_first else 1])[~labels.isnan()].sum()
        loss.backward()
        optimizer.step()
        return loss

    (finding,) = bugs_after_spoiling(step, np.s_[2:, 1], math.nan)
    assert finding.evidence["batch_place"] == "batch[0][2, 1]"


class Tagged(nn.Parameter):
    """Libraries such as geoopt keep their weights in a subclass, with attributes of its own."""


class HasTaggedWeight(bad_values.Standardize):
    def __init__(self):
        super().__init__()
        self.gain = Tagged(torch.ones(WIDTH))
        self.gain.shift = nn.Identity()

    def forward(self, images):
        assert type(self.gain) is Tagged
        return self.gain.shift(super().forward(images) * self.gain)


def test_weight_of_a_subclass_has_the_values_from_before_the_update():
    finding = only_finding(partial(Classifier, HasTaggedWeight), black)
    assert_names(finding, bad_values.Standardize)


def test_function_of_a_generated_module_comes_along(monkeypatch):
    """PyTorch Geometric loads its layers' methods from temporary files."""
    Path("temporary.py").write_text("def double(values):\n    return 2 * values\n")
    spec = importlib.util.spec_from_file_location("generated", Path("temporary.py").absolute())
    monkeypatch.setitem(sys.modules, "generated", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)

    class Doubles(bad_values.Standardize):
        double_of = staticmethod(module.double)

        def forward(self, images):
            return super().forward(self.double_of(images))

    assert_names(only_finding(partial(Classifier, Doubles), black), bad_values.Standardize)


class Movable:
    def to(self, device):
        return self


class Delegating(Movable):
    def __init__(self, inputs):
        self.fields = {"inputs": inputs}

    def __getattr__(self, name):
        if name in self.fields:
            return self.fields[name]
        raise AttributeError(name)


class ReadOnly(Movable):
    def __init__(self, inputs):
        vars(self)["inputs"] = inputs

    inputs = property(lambda self: vars(self)["inputs"])


class Uncopyable(ReadOnly):
    def __copy__(self):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("kind", "origin"), [(Delegating, "forward"), (ReadOnly, "forward"), (Uncopyable, None)]
)
def test_nan_is_reported_whatever_class_the_batch_has(kind, origin):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(batch):
        (loss := model(batch.inputs.log()).sum()).backward()
        optimizer.step()
        return loss

    with syncguard.Guard(disable=["replays"]) as guard:
        guarded = guard.wrap(step)
        for number in range(8):
            guarded(kind(torch.full([2], -1.0 if number == 4 else 1.0)))
    (finding,) = bugs(guard.report)
    assert (finding.step, finding.evidence.get("origin")) == (4, origin)
    assert not guard.report._coverage.stood_down


@pytest.mark.parametrize("retry_timeout_s", [60, None])
def test_large_batch_that_the_step_spoilt_is_not_said_to_have_held_it(retry_timeout_s):
    model, images = nn.Linear(4096, 1), torch.rand(512, 4096)
    optimizer, images[BAD] = torch.optim.SGD(model.parameters(), 0.01), 0

    def step(engine, batch):
        batch /= batch.norm(dim=1, keepdim=True)
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        return loss.item()

    guard = SyncGuard(retry_timeout_s=retry_timeout_s).attach(engine := Engine(step))
    engine.run(DataLoader(images, 8))
    (finding,) = bugs(guard.report)
    assert "origin" not in finding.evidence and "held" not in finding.message, finding
    assert BAD in finding.evidence["dataset_indices"]
    assert ("changed in place" in finding.message) == bool(retry_timeout_s)


class Warms(Classifier):
    def training_step(self, batch, batch_idx):
        return self(batch) * torch.tensor(1.0 * (self.global_step != 40)).log()  # culprit


def test_nan_that_needs_lightnings_global_step():
    guard = lightning_syncguard.SyncGuard()
    train("lightning", guard, "cpu", Warms)
    assert_names(*bugs(guard.report), Warms)


def test_nan_that_needs_the_global_step_of_hugging_faces_trainer():
    transformers = pytest.importorskip("transformers")
    from transformers_syncguard import SyncGuard

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return (
                model(inputs["x"]).mean() * torch.tensor(1.0 * (self.state.global_step != 6)).log()
            )

    options = {"max_steps": 8, "report_to": [], "save_strategy": "no", "use_cpu": True}
    arguments = transformers.TrainingArguments("out", remove_unused_columns=False, **options)
    trainer = Trainer(nn.Linear(2, 1), arguments, train_dataset=[{"x": torch.ones(2)}] * 64)
    guard = SyncGuard().attach(trainer)
    trainer.train()
    (finding,) = bugs(guard.report)
    assert (finding.step, [site.operation for site in finding.sites]) == (6, ["log"]), finding


def in_half_precision():
    model = Classifier(loss=lambda scores, _: scores.float().mean() * 1e-4).half()
    model.first.register_forward_hook(lambda module, inputs, output: output.half())
    model.configure_optimizers = lambda: torch.optim.Adam(model.parameters())
    return model


@pytest.mark.parametrize(
    ("make", "message", "fix"),
    [
        (in_half_precision, "the weights' update", "Keep the weights in float32"),
        (partial(Classifier, lr=math.nan), "given as a Python number", "learning rate"),
        (partial(Classifier, loss=lambda scores, _: scores[:0].mean()), "mean", "empty selection"),
        (partial(Classifier, loss=lambda scores, _: scores[0, :1].std()), "std", "one value"),
    ],
    ids=["float16", "learning rate", "mean", "std"],
)
def test_fix_fits_the_cause(make, message, fix):
    finding = only_finding(make)
    assert message in finding.message and fix in finding.fix, finding


class Awkward(bad_values.Standardize):
    """Its `__new__` takes arguments, its weight has a counter, and it holds odd things."""

    def __new__(cls, width):
        return super().__new__(cls)

    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))
        self.gain.calls = 0
        self.database = sqlite3.connect(":memory:")
        self.scripted = torch.jit.script(nn.ReLU())

    def forward(self, images):
        self.gain.calls += 1
        return super().forward(images) * self.gain


def test_step_that_pickle_alone_cannot_rebuild():
    finding = only_finding(partial(Classifier, partial(Awkward, WIDTH)), black)
    assert_names(finding, bad_values.Standardize)


def test_use_of_what_cannot_be_pickled_is_named_and_proves_nothing():
    class Queries(Awkward):
        def forward(self, images):
            self.database.execute("select 1")
            return super().forward(images)

    finding = only_finding(partial(Classifier, partial(Queries, WIDTH)), black)
    assert not finding.sites and "uses a Connection" in finding.evidence["tried"][0]


class Workflow(Engine):
    """As in MONAI, the step is a method of the engine, which holds the model."""

    def __init__(self):
        super().__init__(self.iterate)
        self.model = Classifier(bad_values.Standardize)
        self.optimizer = self.model.configure_optimizers()

    def iterate(self, engine, batch):
        engine.optimizer.zero_grad()
        (loss := engine.model(batch)).backward()
        engine.optimizer.step()
        return loss.item()


def test_engine_of_a_subclass_keeps_its_attributes():
    seed()
    guard = SyncGuard().attach(engine := Workflow())
    engine.run(DataLoader(Images(black), ROWS))
    assert_names(*bugs(guard.report), bad_values.Standardize)
