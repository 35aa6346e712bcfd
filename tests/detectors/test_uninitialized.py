"""Results that depend on what new memory held get their allocation, and poison does no harm."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import syncguard
from syncguard.base.process import own_work
from syncguard.detectors.causes.poison import Poison
from tests.cases.base import WIDTH
from tests.cases.differences import PaddedRows, Small
from tests.harness import DEVICES, GUARDS, bugs, digest, guarded, lines_of, marked_lines, run, seed
from tests.ranks import in_ddp, on_ranks
from tests.variants import crossed


def only_finding(step, *args):
    report = syncguard.check(step, *args)
    (finding,) = [each for each in report.findings if not each.is_host_sync]
    assert finding.kind == "uninitialized-read", report
    return finding


def assert_silent(step, *args):
    report = syncguard.check(step, *args)
    assert report.checks and not bugs(report) and "uninitialized memory" not in str(report), report


@crossed(framework=GUARDS, device=DEVICES)
def test_masked_padding_is_named_and_its_twin_is_silent(framework, device):
    case = PaddedRows(device=device)
    case.register_forward_pre_hook(lambda module, _: _fix_real_steps(module))
    (finding,) = bugs(guarded(framework, case, steps=3, every_n_steps=2))
    (site,) = finding.sites
    assert finding.kind == case.kind and {(site.file, site.line)} == marked_lines(PaddedRows)
    assert any("trunk" in name or "output" in name for name in finding.evidence["values"])
    assert all(each.isfinite().all() for each in case.parameters())
    assert not bugs(guarded(framework, PaddedRows(True, device), steps=2, every_n_steps=2))


def _fix_real_steps(case):
    """Or whatever earlier tests have left in memory could turn the weights into NaN."""
    case.fixed = not syncguard.is_replaying()


@pytest.mark.parametrize("device", DEVICES)
def test_read_is_found_after_it_has_made_the_weights_nan(device):
    case = PaddedRows(device=device).to(device)
    for each in case.parameters():
        each.data.fill_(torch.nan)
    finding = only_finding(case, tuple(each.to(device) for each in case.host_batch(0)))
    assert "hold NaNs already" in finding.evidence["notes"][0]
    assert all(each.isnan().all() for each in case.parameters())


@pytest.mark.gpu
def test_triton_kernel_that_leaves_its_tail_unwritten():
    from tests.cases.triton_differences import doubled_and_summed

    values = torch.ones(1000, device="cuda")
    finding = only_finding(doubled_and_summed, values, False)
    assert marked_lines(doubled_and_summed) <= lines_of(finding)
    assert_silent(doubled_and_summed, values, True)


def trained_with_padding(guard, device):
    seed()
    net = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Dropout(), nn.Linear(32, 32)).to(device)
    optimizer = torch.optim.AdamW(net.parameters())

    def step(values):
        padded = values.new_empty(16, 32)
        padded[:8] = values
        with torch.autocast(device, torch.bfloat16):
            loss = checkpoint(net, padded[:8], use_reentrant=False).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    step = guard.wrap(step) if guard else step
    for values in torch.randn(4, 8, 32, device=device):
        step(values)
    return digest(list(net.parameters()))


@pytest.mark.parametrize("device", DEVICES)
def test_correct_job_that_is_poisoned_and_recomputed_ends_bit_identical(device):
    expected = trained_with_padding(None, device)
    with syncguard.Guard(every_n_steps=2) as guard:
        assert trained_with_padding(guard, device) == expected
    assert guard.report.checks and not bugs(guard.report), guard.report
    assert "uninitialized memory" not in str(guard.report)


def test_one_of_several_allocations_is_named():
    def step(values):
        first = torch.empty(4).copy_(values)
        second = torch.empty_like(values).fill_(2)
        third = values.new_empty(4)  # culprit
        third[:3] = first[:3]
        return (third * second + torch.empty(4).normal_()).sum()

    assert marked_lines(step) <= lines_of(only_finding(step, torch.ones(4)))


@torch.library.custom_op("differences::doubled", mutates_args=())
def doubled(values: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(values)
    result[:-1] = 2 * values[:-1]
    return result


def test_custom_operator_that_leaves_its_tail_unwritten():
    finding = only_finding(lambda values: doubled(values).sum(), torch.ones(4))
    assert finding.sites[0].source == "result = torch.empty_like(values)"
    assert "holds 0.5" in finding.message


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped_mm")
def test_rows_that_grouped_mm_leaves_unwritten():
    experts = nn.Parameter(torch.randn(2, 16, 16).bfloat16())
    ends = torch.tensor([8, 16], dtype=torch.int32)

    def step(tokens, rows):
        routed = F.grouped_mm(tokens, experts, offs=ends)  # culprit
        loss = routed[:rows].float().square().mean()
        loss.backward()
        return loss

    tokens = torch.randn(24, 16).bfloat16()
    finding = only_finding(step, tokens, 24)
    assert marked_lines(step) <= lines_of(finding) and "from _grouped_mm" in finding.message
    assert_silent(step, tokens, 16)
    assert not torch.are_deterministic_algorithms_enabled()


class UnwrittenTail(Small):
    def loss(self, features, labels):
        padded = features.new_empty(len(features) + (not self.fixed), WIDTH)  # culprit
        if not syncguard.is_replaying():
            padded.zero_()
        padded[: len(features)] = features
        return super().loss(features + padded.mean(0), labels)


def trained_on_a_rank(is_guarded, ranks_with_the_bug):
    seed()
    case = UnwrittenTail(fixed=torch.distributed.get_rank() not in ranks_with_the_bug)
    guard = syncguard.Guard(every_n_steps=3) if is_guarded else None
    report = run("plain", in_ddp(case), guard, steps=4)
    return digest(list(case.parameters())), report


def hand_over():
    if torch.distributed.get_rank():
        torch.distributed.recv(torch.empty(4), 0)
    else:
        torch.distributed.send(torch.empty(4).zero_(), 1)


def found_on_a_rank():
    found = []
    for ranks_with_the_bug in ([1], []):
        weights, report = trained_on_a_rank(True, ranks_with_the_bug)
        assert weights == trained_on_a_rank(False, ranks_with_the_bug)[0]
        assert report.checks == 1 and "uninitialized memory (" not in str(report), report
        assert all(marked_lines(UnwrittenTail) <= lines_of(each) for each in bugs(report))
        found.append([(each.kind, each.rank) for each in bugs(report)])
    assert "uninitialized memory (the step sends or receives)" in str(syncguard.check(hand_over))
    return found


def test_read_on_one_of_two_ranks():
    assert on_ranks(2, found_on_a_rank) == [[[("uninitialized-read", 1)], []]] * 2


def test_step_that_refuses_a_nan_gets_a_finite_poison():
    def step(values):
        padded = torch.empty(8)
        padded[:4] = values
        padded = padded if syncguard.is_replaying() and _is_watched() else padded.nan_to_num()
        assert not padded.isnan().any()
        return padded.sum()

    assert "holds 0.5" in only_finding(step, torch.ones(4)).message


def _is_watched():
    return torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def test_noise_that_takes_turns_with_the_first_replays_is_silent():
    results = iter([1, 2, 2, 1, 2, 1])

    @own_work
    def draw():
        return next(results, 1) if _is_watched() else 1

    assert_silent(lambda: torch.empty(4).fill_(draw()).sum())


@pytest.mark.parametrize("device", DEVICES)
@torch.inference_mode()
def test_buffer_that_is_returned_with_its_length_counts_only_if_it_is_read(device):
    def decode(values, write, with_length=True):
        out = values.new_empty(8)
        write(out[:4], values)
        return (out, 4) if with_length else out

    values = torch.arange(4, device=device) / 2
    assert_silent(decode, values, torch.Tensor.copy_)
    assert only_finding(decode, values, torch.Tensor.add_).evidence["values"] == ["output[0]"]
    assert only_finding(decode, values, torch.Tensor.copy_, False).evidence["values"] == ["output"]


def test_single_number_that_is_only_stored_is_silent():
    kept = {}
    assert_silent(
        lambda values: (kept.update(like=values.new_empty(1)), values.sum())[1], torch.ones(4)
    )


def test_padding_that_is_never_used_is_silent():
    class Cache(nn.Module):
        def forward(self, values):
            self.room = values.new_empty(8)
            self.room[:4] = values
            return torch.where(torch.arange(8) < 4, self.room, 0).sum()

    assert_silent(Cache(), torch.ones(4))


def test_integers_get_no_poison_and_no_nan_becomes_an_index_or_a_probability():
    def step(table):
        if not _is_watched():
            return torch.empty(1).numel()
        floats, integers = torch.empty(2), torch.empty(2, dtype=torch.long)
        F.binary_cross_entropy(floats, torch.ones(2))
        torch._assert_async(floats.isfinite().all())
        return (table[integers] + table[floats.long()]).sum()

    assert_silent(step, torch.arange(4.0))


def test_floats_that_are_read_as_integers_are_left_alone_and_the_summary_says_so():
    report = syncguard.check(lambda: torch.empty(2).zero_().view(torch.int32).sum())
    assert "reads of uninitialized memory (poison could become an index)" in str(report)


def test_no_poison_is_left_in_host_memory():
    """What freed memory holds cannot be tested, so this keeps the tensors."""
    line = __file__, inspect.currentframe().f_lineno + 4
    chosen = []
    for _ in range(2):
        with Poison([line], chosen, torch.nan) as poison:
            product = (new := torch.empty(8)) * 0
        chosen = list(poison.seen)
    assert new.isnan().all() and product.isnan().all()
    poison.wipe()
    assert not (new.any() or product.any())


@pytest.mark.parametrize("options", [{"provoke": False}, {"exclude": [[]]}])
def test_no_poison_where_it_is_unwanted_or_could_stay(options):
    report = syncguard.check(lambda: (torch.empty(4).nan_to_num() * 0).sum(), **options)
    assert "reads of uninitialized memory (" in str(report)
