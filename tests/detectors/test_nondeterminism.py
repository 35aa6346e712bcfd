"""Replays that differ with no race get their cause, as advice."""

import contextlib
import time
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import syncguard
from syncguard.cli import main
from syncguard.reporting import console, html
from tests.cases import differences, models
from tests.harness import GUARDS, guarded, lines_of, marked_lines, seed
from tests.ranks import in_ddp, on_ranks
from tests.variants import crossed


def found(report):
    return [each for each in report.findings if not each.is_host_sync]


def clock():
    return time.perf_counter_ns() % 9973 / 9973


@crossed(framework=GUARDS, kind=[differences.Unseeded, differences.UnseededInPython])
def test_generator_with_no_seed_is_named_and_its_twin_is_silent(framework, kind):
    report = guarded(framework, kind(), steps=4, every_n_steps=2, on_finding="raise")
    (finding,) = found(report)
    assert finding.kind == "nondeterministic" and "two replays agreed" in finding.fix
    assert {(finding.sites[0].file, finding.sites[0].line)} == marked_lines(kind)
    assert not found(guarded(framework, kind(fixed=True), steps=4, every_n_steps=2))


def test_line_that_makes_several_generators_with_no_seed_is_named_once():
    def jitter(values):
        return values * np.random.default_rng().random()

    def step(values):
        once = jitter(values)
        return jitter(once)

    (finding,) = found(syncguard.check(step, torch.ones(4)))
    assert [site.function for site in finding.sites] == ["jitter"]


def test_clock_that_reaches_the_result_is_named_with_both_values():
    def step(values):
        return (values * clock()).exp()  # culprit

    (finding,) = found(syncguard.check(step, torch.ones(4)))
    assert marked_lines(step) <= lines_of(finding) and ", and then " in finding.evidence["given"]


def test_timer_is_no_finding_and_costs_no_replay():
    def replays(timer):
        def step(values):
            calls.append(None)
            return {"values": values * 2, "seconds": torch.tensor(timer())}

        calls = []
        assert not found(syncguard.check(step, torch.ones(4), exclude=[calls]))
        return len(calls)

    assert replays(clock) == replays(float)


@torch.library.custom_op("differences::jitter", mutates_args=())
def jitter(values: torch.Tensor) -> torch.Tensor:
    return values + 1e-4 * clock()


def test_operator_of_an_extension_is_named():
    def step(values):
        return jitter(values.cos()).sin()  # culprit

    (finding,) = found(syncguard.check(step, torch.ones(4)))
    assert marked_lines(step) <= lines_of(finding)
    assert finding.sites[0].operation == "differences.jitter" and not finding.fix


def test_rounding_that_two_of_three_replays_share_is_explained_in_a_later_check():
    def step(values, number):
        runs.append(number)
        result = values.cos()
        result.numpy()[0] += 1e-3 * (len(runs) % 2 if number < 5 else clock())
        return result.sin()  # culprit

    runs = []
    with syncguard.Guard(every_n_steps=2, exclude=[runs]) as guard:
        guarded_step = guard.wrap(step)
        for number in range(14):
            guarded_step(torch.ones(4), number)
    (finding,) = found(guard.report)
    assert finding.step > 5 and marked_lines(step) <= lines_of(finding)
    assert runs.count(1) == 3 + 1


def test_write_that_no_operator_makes_is_named_at_its_first_reader():
    def step(values):
        result = values.cos()
        result.numpy()[0] += clock()
        return result.sin()  # culprit

    (finding,) = found(syncguard.check(step, torch.ones(4)))
    assert marked_lines(step) <= lines_of(finding) and "code outside torch" in finding.message


@contextlib.contextmanager
def unordered_kernel():
    """Torch's CPU kernels repeat their results, so this installs one that does not."""

    def index_add_(target, dim, index, source, alpha=1):
        noise = 0 if torch.are_deterministic_algorithms_enabled() else 1e-3 * clock()
        return target.index_put_((index,), source * (1 + noise), accumulate=True)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("index_add_", index_add_, "CPU")
        library.impl("index_add", lambda target, *rest: index_add_(target.clone(), *rest), "CPU")
    try:
        yield
    finally:
        library._destroy()


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(4, 8))

    def forward(self, rows):
        return self.table.index_select(0, rows)  # culprit


class Looking(differences.Small):
    def build(self):
        self.lookup = Lookup()
        del self.trunk, self.head

    def forward(self, batch):
        return self.lookup(batch[1] % 4).square().sum()


@pytest.mark.parametrize("asks", [False, True])
def test_backward_operator_gets_its_forward_line_its_layer_and_a_cure(asks, capsys, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", asks)
    with unordered_kernel():
        report = guarded("lightning", Looking(), steps=4, every_n_steps=2, dirpath="logs")
    (finding,) = found(report)
    (site,) = finding.sites
    assert {(site.file, site.line)} == marked_lines(Lookup) and site.layer == "case.lookup"
    assert site.operation == "index_add in IndexSelectBackward0" and finding.evidence["varies_by"]
    assert "use_deterministic_algorithms(True)" in finding.fix
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.utils.deterministic.fill_uninitialized_memory
    assert ("[syncguard] nondeterministic" in capsys.readouterr().err) == asks
    assert console.render_summary(report).count("index_add") == 1
    assert "other bits from the same inputs" in html.render_page(report)
    assert main(["report", "logs", "--fail-on", "nondeterministic"]) == 1


def test_compare_points_to_the_finding(capsys):
    for folder in "ab":
        seed()
        guarded("plain", differences.Unseeded(), steps=4, every_n_steps=2, dirpath=folder)
    assert main(["compare", "a", "b"]) == 1
    assert "in A: nondeterministic at step" in capsys.readouterr().out


def test_step_that_raises_in_an_experiment_is_still_checked():
    class Raising(differences.Unseeded):
        def loss(self, features, labels):
            assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
            return super().loss(features, labels)

    report = guarded("plain", Raising(), steps=4, every_n_steps=2)
    assert report.checks == 2 and not found(report)
    assert "why results vary (the step raised AssertionError in a replay)" in str(report)


def test_generator_with_no_seed_is_explained_in_three_replays():
    def replays(kind):
        case, calls = kind, []
        syncguard.check(lambda: calls.append(None) or case(case.host_batch(0)), exclude=[calls])
        return len(calls)

    assert replays(differences.Unseeded()) == replays(differences.Unseeded(fixed=True)) + 3


class Clocked(differences.Small):
    def loss(self, features, labels):
        return super().loss(features * (1 if self.fixed else clock()), labels)  # culprit


def test_causes_on_two_ranks():
    """Where only rank 1 has the cause, rank 0's gradients vary too, and it is not blamed."""
    first, second = on_ranks(2, causes_on_a_rank)
    assert first == [["index_add in IndexSelectBackward0"], [], []]
    assert second == [["index_add in IndexSelectBackward0"], ["no seed"], ["mul"]]


def causes_on_a_rank():
    rank, causes = torch.distributed.get_rank(), []
    for case in (Looking(), differences.Unseeded(fixed=not rank), Clocked(fixed=not rank)):
        with unordered_kernel():
            report = guarded("plain", in_ddp(case), steps=3, every_n_steps=3)
        sites = [each.sites[0] for each in found(report) if each.rank == rank]
        causes.append([site.operation or site.role for site in sites])
    return causes


def operators_in(report):
    assert report.checks and all(each.is_advice for each in report.findings), report
    return " ".join(site.operation for each in found(report) for site in each.sites)


@pytest.mark.gpu
def test_bilinear_upsampling_is_named_and_its_twin_is_silent():
    report = guarded("lightning", differences.Bilinear(device="cuda"), steps=2, every_n_steps=2)
    assert "upsample_bilinear2d_backward" in operators_in(report), report
    finding = found(report)[0]
    assert marked_lines(differences.Bilinear) <= lines_of(finding)
    assert "use_deterministic_algorithms" in finding.fix + str(finding.evidence.get("tried"))
    twin = guarded("lightning", differences.Bilinear(True, "cuda"), steps=2, every_n_steps=2)
    assert not operators_in(twin), twin


@pytest.mark.gpu
def test_graph_convolution_is_named_in_both_passes():
    layer = nn.Linear(64, 64).cuda()

    def step(nodes, sources, targets):
        messages = layer(nodes).index_select(0, sources)
        sums = torch.zeros_like(nodes).scatter_add_(0, targets.expand(64, -1).T, messages)
        sums.square().mean().backward()
        return sums.detach()

    edges = torch.randint(1000, (2, 100_000), device="cuda")
    report = syncguard.check(step, torch.randn(1000, 64, device="cuda"), *edges)
    assert "scatter_add" in operators_in(report), report
    assert "in IndexSelectBackward0" in operators_in(report), report


@pytest.mark.gpu
def test_triton_kernel_with_atomics_is_named():
    from tests.cases.triton_differences import summed_with_atomics

    report = syncguard.check(summed_with_atomics, torch.randn(1 << 22, device="cuda"))
    (finding,) = found(report)
    assert finding.kind == "nondeterministic", report
    assert marked_lines(summed_with_atomics) <= lines_of(finding), report


class DeepLab(models.Model):
    def __init__(self):
        from torchvision.models.segmentation import deeplabv3_resnet50

        super().__init__()
        self.net = deeplabv3_resnet50(weights_backbone=None).cuda()

    def batch(self):
        return torch.randn(4, 3, 256, 256), torch.randint(21, (4, 256, 256))

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0])["out"], batch[1])


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize(
    ("make", "operator"),
    [
        (DeepLab, "upsample_bilinear2d_backward"),
        (models.GPT2, "attention_backward"),
        (lambda: models.ResNet50(rows=16), ""),
    ],
)
def test_real_model_gets_its_operator(make, operator):
    named = operators_in(guarded("ignite", make(), steps=2, every_n_steps=2))
    assert operator in named if operator else not named
