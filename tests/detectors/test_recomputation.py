"""Activation checkpointing that recomputes other values is a bug, and correct uses are silent."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils import checkpoint as checkpointing

import syncguard
from tests.cases.differences import Recomputed
from tests.harness import DEVICES, GUARDS, bugs, digest, guarded, lines_of, marked_lines, seed
from tests.ranks import on_ranks
from tests.variants import crossed, full

each_form = pytest.mark.parametrize("reentrant", [False, True])


@crossed(framework=GUARDS, reentrant=[False, True], device=DEVICES)
def test_draw_from_pythons_generator_is_named_and_its_twin_is_silent(framework, reentrant, device):
    seed()
    case, twin = Recomputed(False, device), Recomputed(True, device)
    case.reentrant = twin.reentrant = reentrant
    (finding,) = bugs(guarded(framework, case, steps=2, every_n_steps=2))
    site = finding.sites[0]
    assert finding.kind == case.kind and {(site.file, site.line)} == marked_lines(Recomputed)
    assert site.operation == "mul" and "draws from Python's" in finding.message
    assert not bugs(guarded(framework, twin, steps=2, every_n_steps=2))


def checked(block, reentrant, **options):
    def step(values):
        checkpointing.checkpoint(block, values, use_reentrant=reentrant, **options).sum().backward()

    seed()
    report = syncguard.check(step, torch.randn(16, 16, requires_grad=True))
    assert report.checks and "recomputed forward passes" not in str(report), report
    return bugs(report)


@each_form
def test_dropout_whose_state_is_not_preserved(reentrant):
    def block(values):
        return F.dropout(values.sin(), 0.1)  # culprit

    (finding,) = checked(block, reentrant, preserve_rng_state=False)
    assert marked_lines(block) <= lines_of(finding) and "other random" in finding.message
    assert not checked(block, reentrant)


@each_form
def test_state_that_the_first_pass_has_changed(reentrant):
    average = torch.zeros(16)

    def block(values):
        result = (values - average).tanh()  # culprit
        average.add_(1)
        return result

    (finding,) = checked(block, reentrant)
    assert marked_lines(block) <= lines_of(finding) and "has changed" in finding.message


@each_form
def test_operator_that_the_recomputation_leaves_out_is_no_changed_tensor(reentrant):
    def block(values):
        values = values.sin()
        calls.append(None)
        if len(calls) % 2:
            values = values + 1
        return values.tanh()  # culprit

    calls = []
    (finding,) = checked(block, reentrant)
    assert marked_lines(block) <= lines_of(finding) and "in another way" in finding.message


@each_form
def test_statistics_that_both_passes_update_are_no_mismatch(reentrant):
    net, calls = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GELU()), torch.zeros(())

    def block(values):
        calls.add_(1)
        return net(values)

    assert not checked(block, reentrant)


@each_form
def test_nested_checkpoints_under_autocast_are_no_mismatch(reentrant):
    layer = nn.TransformerEncoderLayer(16, 2, 16)

    def block(values):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(checkpointing.checkpoint(layer, layer(values), use_reentrant=reentrant))

    assert not checked(block, reentrant)


def test_selective_checkpointing_is_no_mismatch():
    saved = [torch.ops.aten.addmm.default, torch.ops.aten.clone.default]
    contexts = functools.partial(checkpointing.create_selective_checkpoint_contexts, saved)
    assert not checked(nn.TransformerEncoderLayer(16, 2, 16), False, context_fn=contexts)


def trained_language_model(guard, reentrant, device):
    seed()
    sizes = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 64}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).to(device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(ids):
        with torch.autocast(device, torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    step = guard.wrap(step) if guard else step
    for ids in torch.randint(64, (3, 2, 16), device=device):
        step(ids)
    return digest(list(model.parameters()))


@each_form
@pytest.mark.parametrize("device", DEVICES)
def test_language_model_with_dropout_is_silent_and_unchanged(reentrant, device):
    with syncguard.Guard(every_n_steps=2) as guard:
        weights = trained_language_model(guard, reentrant, device)
    assert guard.report.checks and not bugs(guard.report), guard.report
    assert "recomputed forward passes" not in str(guard.report)
    assert device == "cuda" or weights == trained_language_model(None, reentrant, device)


def found_on_a_rank(wrap, fixed):
    seed()
    case = Recomputed(fixed or not torch.distributed.get_rank())
    model = nn.parallel.DistributedDataParallel(case) if wrap == "ddp" else fully_shard(case)
    with syncguard.Guard(every_n_steps=3) as guard:
        step = guard.wrap(lambda batch: model(batch).backward())
        for batch in case.batches(3):
            step(batch)
    return guard.report.checks, [(each.kind, each.rank) for each in bugs(guard.report)]


def found_with_and_without_the_bug(wrap):
    return [found_on_a_rank(wrap, fixed) for fixed in (False, True)]


@pytest.mark.parametrize("wrap", ["ddp", full("fsdp2")])
def test_mismatch_on_one_of_two_ranks(wrap):
    expected = [(1, [("recompute-mismatch", 1)]), (1, [])]
    assert on_ranks(2, found_with_and_without_the_bug, wrap) == [expected] * 2


@each_form
def test_statistic_that_no_gradient_depends_on_is_silent(reentrant):
    kept = {"calls": 0}

    def block(values):
        kept["calls"] += 1
        kept["norm"] = values[kept["calls"]].norm()
        return values.tanh(), kept["norm"].detach()

    def step(values):
        checkpointing.checkpoint(block, values, use_reentrant=reentrant)[0].sum().backward()

    report = syncguard.check(step, torch.randn(16, 16, requires_grad=True))
    assert report.checks and not bugs(report) and "recomputed forward" not in str(report), report
