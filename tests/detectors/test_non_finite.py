"""Where a NaN began, through a real Trainer, a real Engine and a real retry."""

import gc
import weakref
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import syncguard
from syncguard.cli import main
from syncguard.detectors.non_finite.vitals import Vitals
from tests.cases import bad_values, loaders
from tests.cases.bad_values import BAD, Classifier, black, damaged, train
from tests.expectations import quick_on_the_cpu, quick_under_ignite, quick_under_lightning
from tests.harness import (
    DEVICES,
    FRAMEWORKS,
    GUARDS,
    QUIET,
    bugs,
    digest,
    guarded,
    lines_of,
    marked_lines,
    seed,
)
from tests.ranks import on_ranks
from tests.retries import forked_retries  # noqa: F401
from tests.variants import crossed, full

each_device = pytest.mark.parametrize("device", DEVICES)


def found(framework, device, make, spoil=None, options=None, **more):
    guard = GUARDS[framework](on_finding="raise", **options or {})
    train(framework, guard, device, make, spoil, **more)
    (finding,) = bugs(guard.report)
    assert finding.kind == "non-finite" and not guard.report._coverage.stood_down
    assert guard.report._coverage.steps == bad_values.SIZE // bad_values.ROWS
    return finding


def assert_traced(finding, origin, kind, operator):
    assert finding.evidence.get("origin") == origin, finding
    (site,) = finding.sites
    assert (site.operation, site.layer.rpartition(".")[2]) == (operator, "first")
    assert marked_lines(kind) <= lines_of(finding)
    assert finding.evidence["dataset_indices"] == [BAD], finding
    saved = torch.load(finding.evidence["batch_file"], weights_only=True)
    assert saved["batch_index"] == finding.batch_index and (saved["batch"][0] == 0).all(1).any()


@each_device
@quick_under_lightning
def test_nan_of_the_forward_pass(framework, device, capsys):
    finding = found(
        framework, device, partial(Classifier, bad_values.Standardize), black, workers=2
    )
    assert_traced(finding, "forward", bad_values.Standardize, "div")
    assert f"dataset index {BAD}, in row" in capsys.readouterr().err
    assert main(["report", "syncguard_logs"]) == (3 if device == "cpu" else 0)
    assert main(["report", "syncguard_logs", "--fail-on", "non-finite"]) == 1


@quick_on_the_cpu
@pytest.mark.parametrize(
    ("framework", "accumulate"),
    [full("lightning", 1), ("lightning", 4), full("ignite", 1), full("plain", 1)],
)
def test_nan_of_the_backward_pass(framework, accumulate, device):
    make = partial(Classifier, bad_values.Length)
    finding = found(framework, device, make, black, accumulate=accumulate)
    assert_traced(finding, "backward", bad_values.Length, "SqrtBackward0")


@each_device
@pytest.mark.parametrize("framework", ["lightning", full("ignite"), full("plain")])
def test_nan_that_needs_the_weights_of_its_own_step(framework, device):
    finding = found(framework, device, bad_values.Saturates)
    assert finding.step > 12 and finding.evidence.get("origin") == "forward", finding
    assert marked_lines(bad_values.Saturates) <= lines_of(finding)
    guard, twin = GUARDS[framework](), partial(bad_values.Saturates, fixed=True)
    ends = [digest(train(framework, each, device, twin).state_dict()) for each in (guard, None)]
    assert ends[0] == ends[1] and not bugs(guard.report)


@each_device
def test_nan_of_a_batch_long_before_the_optimizers_step(device):
    finding = found(
        "lightning", device, partial(Classifier, bad_values.Length), black, accumulate=48
    )
    assert finding.batch_index < 36
    assert_traced(finding, "backward", bad_values.Length, "SqrtBackward0")


def test_nan_that_a_custom_kernel_makes():
    finding = found("ignite", "cpu", partial(Classifier, bad_values.NativeScale), black)
    assert_traced(finding, "forward", bad_values.NativeScale, "a custom kernel")


def test_nan_that_a_table_outside_the_model_held_is_not_blamed_on_a_custom_kernel():
    class Shifted(torch.nn.Module):
        def forward(self, images):
            return images.clone().add_(table)

    table = torch.full([bad_values.WIDTH], torch.nan)
    assert not found("ignite", "cpu", partial(Classifier, Shifted)).sites


class Grows(Classifier):
    def forward(self, batch):
        self.body[0].bias.data[0] *= 3
        self.body[1].weight.data[:, 0] = 0
        return super().forward(batch)

    def configure_optimizers(self):
        self.body[1].requires_grad_(False)
        return super().configure_optimizers()


@pytest.mark.parametrize("retry_timeout_s", [60, None])
def test_input_that_held_it_is_not_blamed_on_weights_that_grew(retry_timeout_s):
    finding = found("ignite", "cpu", Grows, damaged, {"retry_timeout_s": retry_timeout_s})
    assert finding.evidence.get("origin") == ("input" if retry_timeout_s else None), finding
    assert "batch[0]" in finding.message and "learning rate" not in finding.fix


@quick_on_the_cpu
def test_row_that_is_masked_everywhere(device):
    finding = found("ignite", device, partial(Classifier, bad_values.Attention), black)
    assert_traced(finding, "forward", bad_values.Attention, "_softmax")
    assert "from an infinity of the constant at bad_values.py" in finding.message


@quick_on_the_cpu
def test_nan_that_an_input_held(device):
    evidence = found("lightning", device, Classifier, damaged).evidence
    assert (evidence["origin"], evidence["dataset_indices"]) == ("input", [BAD])
    assert evidence["batch_place"].startswith("batch[0][") and evidence["batch_place"].endswith(
        " 4]"
    )


def test_batch_whose_labels_are_all_ignored():
    def loss(scores, labels):
        ignored = labels.masked_fill(labels.max() == 10, -100)
        return torch.nn.functional.cross_entropy(scores, ignored)

    finding = found("lightning", "cpu", partial(Classifier, loss=loss), bad_values.mislabelled)
    assert finding.sites[0].operation == "nll_loss_forward" and "ignore_index" in finding.fix


def with_a_bad_weight():
    model = Classifier()
    model.body[1].bias.data[3] = torch.nan
    return model


@quick_on_the_cpu
def test_nan_that_a_weight_held(device):
    finding = found("lightning", device, with_a_bad_weight)
    assert finding.evidence["origin"] == "weight" and "body.1.bias[3]" in finding.message


@each_device
@quick_under_ignite
@pytest.mark.parametrize("lr", [0.3, full(100)])
def test_diverging_weight(framework, device, lr):
    finding = found(framework, device, partial(Classifier, lr=lr, loss=bad_values.squared_error))
    assert finding.evidence["origin"] == "divergence" and "body." in finding.message, finding
    assert "learning rate" in finding.fix and "sample" not in finding.evidence


class AfterARace(loaders.ThreadReusesHostBuffer):
    """It goes bad once its race is on file, however many checks that takes, or at once if fixed."""

    is_bad = False

    def batches(self, steps):
        for batch in super().batches(steps):
            self.is_bad = self.fixed or any(Path("syncguard_logs").glob("findings-*"))
            yield batch


class DivergesAfterARace(AfterARace):
    def forward(self, batch):
        self.head.weight.data.mul_(100 if self.is_bad else 1)
        return super().forward(batch)


@pytest.mark.parametrize("fixed", [False, True])
def test_learning_rate_is_not_blamed_after_a_race(fixed):
    report = guarded("ignite", DivergesAfterARace(fixed=fixed), steps=60, retry_timeout_s=None)
    *races, finding = bugs(report)
    assert finding.evidence["origin"] == "divergence" and bool(races) != fixed
    assert ("learning rate" if fixed else "batch-overwritten found at step") in finding.fix


class DividesAfterARace(AfterARace):
    def loss(self, features, labels):
        return super().loss(features / (0 if self.is_bad else 1), labels)


def test_traced_nan_keeps_its_own_fix_after_a_race():
    *_, finding = bugs(guarded("ignite", DividesAfterARace(), steps=40))
    assert finding.sites[0].operation == "div" and "divisor" in finding.fix
    assert "batch-overwritten found at step" in finding.evidence["notes"][0]


def test_with_no_retry_it_says_only_what_is_known():
    make = partial(Classifier, bad_values.Standardize)
    finding = found("ignite", "cpu", make, black, {"retry_timeout_s": None})
    assert not finding.sites and "not known" in finding.message
    assert BAD in finding.evidence["dataset_indices"] and "origin" not in finding.evidence


@each_device
@crossed(
    first=[bad_values.Standardize, bad_values.Length, bad_values.Attention], framework=FRAMEWORKS
)
def test_twin_is_silent_and_unchanged(first, framework, device):
    guard, make = GUARDS[framework](), partial(Classifier, first)
    ends = [digest(train(framework, each, device, make).state_dict()) for each in (guard, None)]
    assert ends[0] == ends[1] and not bugs(guard.report) and guard.report.checks >= 3


class Overflows(Classifier):
    """Its scale grows until the gradients overflow, again and again. One weight is a mask."""

    def __init__(self):
        super().__init__(bad_values.Attention)
        self.allowed = torch.nn.Parameter(torch.tensor([0.0] * 9 + [-torch.inf]))
        self.scales = []

    def forward(self, batch):
        return self.loss(self.body(self.first(batch[0])) + self.allowed, batch[1] % 9)

    def on_train_batch_end(self, *_):
        self.scales.append(self.trainer.precision_plugin.scaler.get_scale())


@each_device
def test_routine_overflows_and_masks_are_no_finding(device):
    ends = []
    for guard in (None, GUARDS["lightning"]()):
        seed()
        scaler = torch.amp.GradScaler(device, growth_interval=5)
        precision = pl.plugins.MixedPrecision("16-mixed", device, scaler)
        options = {"callbacks": [guard] if guard else [], "plugins": [precision], **QUIET}
        loader = torch.utils.data.DataLoader(bad_values.Images(), 4)
        pl.Trainer(device, devices=1, max_steps=500, **options).fit(model := Overflows(), loader)
        ends.append(digest(model.state_dict()))
    assert sum(a > b for a, b in zip(model.scales, model.scales[1:], strict=False)) > 20
    assert ends[0] == ends[1] and not bugs(guard.report) and guard.report.checks >= 3


def twelve_steps(model, backward):
    """Train a model under a guard, and return the report and what `backward` gave in each step."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(inputs):
        optimizer.zero_grad()
        result = backward(inputs)
        optimizer.step()
        return result

    with syncguard.Guard() as guard:
        results = list(map(guard.wrap(step), torch.ones(12, 2)))
    return guard.report, results


def test_lazy_layer_turns_nothing_off():
    model = torch.nn.LazyLinear(1)
    report, _ = twelve_steps(model, lambda inputs: model(inputs).sum().backward())
    assert report.checks == 3 and not report._coverage.stood_down


def test_weight_whose_data_is_replaced_is_not_blamed_for_its_own_update():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def step(inputs):
        optimizer.zero_grad()
        (loss := (model(inputs) * 0 + inputs).sqrt().sum()).backward()
        for weight in model.parameters():
            weight.data = weight.data - 0.1 * weight.grad
        return loss

    with syncguard.Guard() as guard:
        guarded = guard.wrap(step)
        for number in range(20):
            guarded(torch.full([2], -1.0 if number == 15 else 1.0))
    (finding,) = bugs(guard.report)
    assert (finding.step, finding.evidence["origin"]) == (15, "forward"), finding


def test_traced_backward_pass_holds_no_operator_of_the_guard():
    model = torch.nn.Linear(2, 1)

    def count_nodes(inputs):
        return len(make_fx(lambda rows: model(rows).sum().backward())(inputs).graph.nodes)

    unguarded = count_nodes(torch.ones(2))
    assert set(twelve_steps(model, count_nodes)[1]) == {unguarded}


@pytest.mark.parametrize("compiles_autograd", [False, True])
def test_backward_is_wrapped_in_real_steps_unless_autograd_is_compiled(compiles_autograd):
    model = torch.nn.Linear(2, 1)

    def is_hooked(inputs):
        model(inputs).sum().backward()
        return torch.autograd._engine_run_backward is not torch.autograd.graph._engine_run_backward

    with torch._dynamo.config.patch(compiled_autograd=compiles_autograd):
        assert set(twelve_steps(model, is_hooked)[1]) == {not compiles_autograd}
    assert not is_hooked(torch.ones(2))


def test_backward_inside_a_compiled_step_compiles_nothing_of_the_guard():
    def graphs_of(run):
        torch._dynamo.reset()
        model, graphs = torch.nn.Linear(2, 1), []

        @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
        def step(inputs):
            model(inputs).sum().backward()

        run(model, step)
        return len(graphs), torch._dynamo.utils.counters.pop("frames")["total"]

    torch._dynamo.utils.counters.clear()
    expected = graphs_of(lambda model, step: step(torch.ones(2)))
    assert graphs_of(twelve_steps) == expected


def on_one_rank_of_two():
    seed()
    model, guard = Classifier(bad_values.Standardize), syncguard.Guard(on_finding="raise")
    ddp, optimizer = torch.nn.parallel.DistributedDataParallel(model), model.configure_optimizers()
    images = bad_values.Images(black)
    sampler = torch.utils.data.DistributedSampler(images, shuffle=False)

    def step(batch):
        optimizer.zero_grad()
        (loss := ddp(batch)).backward()
        optimizer.step()
        return loss

    with guard:
        guarded = guard.wrap(step)
        for batch in torch.utils.data.DataLoader(images, 16, sampler=sampler):
            guarded(batch)
    return bugs(guard.report)


def test_rank_whose_sample_it_was_names_it():
    (finding,) = (each for each in on_ranks(2, on_one_rank_of_two)[0] if each.sites)
    assert (finding.rank, finding.evidence["dataset_indices"]) == (BAD % 2, [BAD])


def test_large_batch_from_a_worker_is_traced():
    class Wide(bad_values.Images):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image.repeat(1024), label

    model, loader = Classifier(bad_values.Standardize), torch.utils.data.DataLoader
    optimizer = model.configure_optimizers()

    def step(batch):
        (loss := model([batch[0][:, : bad_values.WIDTH], batch[1]])).backward()
        optimizer.step()
        return loss

    with syncguard.Guard() as guard:
        guarded = guard.wrap(step)
        for batch in loader(Wide(black), 16, sampler=range(BAD - 8, BAD + 24), num_workers=1):
            guarded(batch)
    (finding,) = bugs(guard.report)
    assert finding.evidence["dataset_indices"] == [BAD], finding


@each_device
def test_no_copy_outlives_the_run(device):
    model, guard = Classifier().to(device), syncguard.Guard()
    optimizer, batch = model.configure_optimizers(), (torch.ones(4, 32), torch.arange(4))

    def step(batch):
        model([each.to(device) for each in batch]).backward()
        optimizer.step()

    guarded = guard.wrap(step)
    for _ in range(2):
        with guard:
            guarded(batch)
            recent = guard._monitor._run.recent
            weights = weakref.ref(recent.weights.values_of(model.body[0].weight))
            inputs = weakref.ref(recent.history.find(recent.serial).backup.batch[0])
            del recent
        gc.collect()
        assert weights() is None and inputs() is None


def test_other_numbers_that_a_step_returns_may_be_nan():
    weight = torch.ones(1, requires_grad=True)
    with syncguard.Guard() as guard:
        step = guard.wrap(lambda _: {"loss": (2 * weight).sum(), "recall": torch.tensor(torch.nan)})
        for batch in range(6):
            step(batch)
    assert not guard.report.findings


def test_weight_that_was_never_finite_is_not_bad():
    vitals, sizes = Vitals(), {"mask": torch.inf, "unused": torch.nan, "gain": 1.0}
    assert all(vitals.note_weights(step, step, sizes) for step in range(2))
    assert not vitals.note_weights(2, 2, sizes | {"gain": torch.nan})
    assert vitals.bad_weights == ["gain"]


def test_slow_growth_is_not_divergence():
    vitals = Vitals()
    for step in range(1000):
        vitals.note_weights(step, step, {"gain": 1.0 + step})
    assert vitals.divergence() is None
    vitals.note_weights(1000, 1000, {"gain": 1e9})
    assert vitals.divergence()[1].step == 1000


@pytest.mark.parametrize("in_the_step", [True, False])
def test_mask_that_is_written_into_a_trained_weight_is_no_finding(in_the_step):
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(inputs):
        if in_the_step:
            model.bias.data[0] = -torch.inf
        optimizer.zero_grad()
        (loss := model(inputs).logsumexp(1).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    with syncguard.Guard() as guard:
        guarded_step = guard.wrap(step)
        for number, inputs in enumerate(torch.randn(8, 2, 4)):
            assert guarded_step(inputs).isfinite()
            if number == 3:
                model.bias.data[0] = -torch.inf
    assert not guard.report.findings
