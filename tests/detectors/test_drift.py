"""Real ranks whose replicas part, with default options."""

import copy
import textwrap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import syncguard
from syncguard.cli import main
from syncguard.reporting.console import render_finding
from tests.cases import drifting
from tests.cases.drifting import BY_DESIGN, DRIFTS
from tests.harness import GUARDS, bugs, lines_of, marked_lines
from tests.ranks import on_ranks
from tests.variants import each_case


def guard_of(name, **options):
    if name == "transformers":
        import transformers_syncguard

        return transformers_syncguard.SyncGuard(**options)
    return GUARDS[name](**options)


def buggy_and_fixed(program, device="cpu"):
    guards = []
    for fixed in (False, True):
        program(lambda name: guards.append(guard_of(name)) or guards[-1], fixed, device)
    return [each.report for each in guards]


def assert_named(program, results):
    (report, twin), (cause, tensors) = results[0], DRIFTS[program]
    (finding,) = bugs(report)
    text = render_finding(finding)
    assert (finding.kind, finding.evidence["cause"]) == ("rank-drift", cause), text
    assert tensors <= set(finding.evidence["tensors"]), text
    assert marked_lines(program) <= lines_of(finding), text
    assert not any(bugs(twin) or twin._coverage.stood_down for _, twin in results), twin
    assert not twin._coverage.notes
    return finding


@each_case([each for each in DRIFTS if each not in (drifting.bypass, drifting.one_rank_decays)])
def test_drift_is_named_and_its_twin_is_silent(kind):
    assert_named(kind, on_ranks(2, buggy_and_fixed, kind))


def test_bypassed_module_is_replayed_and_only_its_own_weights_are_named():
    results = on_ranks(2, buggy_and_fixed, drifting.bypass)
    finding = assert_named(drifting.bypass, results)
    assert set(finding.evidence["tensors"]) == DRIFTS[drifting.bypass][1]
    assert results[0][0].checks >= 3 and main(["report", "syncguard_logs"]) == 1


def changed_after_the_last_sample(how):
    batches = drifting.own_batches()
    model = DistributedDataParallel(torch.nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.parameters())
    first = copy.deepcopy((model.state_dict(), optimizer.state_dict()))

    def between(index):
        if how == "in training" and index == 18 and dist.get_rank():
            model.module.bias.grad.add_(1)

    def ending():
        yield from batches
        if how == "averaged weights" and not dist.get_rank():
            model.module.bias.data.fill_(1)
        elif how == "checkpoint" and not dist.get_rank():
            model.load_state_dict(first[0])
            optimizer.load_state_dict(first[1])

    drifting.train(guard := syncguard.Guard(), model, ending(), optimizer, between)
    return [each.kind for each in bugs(guard.report)], len(guard.report._coverage.notes)


def late_changes():
    return [*map(changed_after_the_last_sample, ("in training", "averaged weights", "checkpoint"))]


def test_last_sample_tells_training_from_weights_that_one_rank_loads_afterwards():
    assert on_ranks(2, late_changes)[0] == [(["rank-drift"], 0), ([], 1), ([], 1)]


def test_odd_rank_of_three_and_the_steps_are_named_with_no_replay():
    results = on_ranks(3, buggy_and_fixed, drifting.one_rank_decays)
    evidence = assert_named(drifting.one_rank_decays, results).evidence
    assert (evidence["odd_ranks"], evidence["began"]) == ([1], "between steps 8 and 15")
    assert not results[0][0].checks


@pytest.mark.gpu
@pytest.mark.nccl
@each_case([drifting.bypass, drifting.set_order], quick=[drifting.bypass])
def test_drift_is_named_on_nccl(kind):
    assert_named(kind, on_ranks(2, buggy_and_fixed, kind, "cuda", backend="nccl"))


def all_by_design():
    reports = {}
    for program in BY_DESIGN:
        program(
            guard := syncguard.Guard(
                every_n_steps=1000 if program is drifting.uneven_epochs else None
            )
        )
        reports[program.__name__] = guard.report
    return reports


def test_ranks_that_differ_by_design_give_no_finding():
    for name, report in on_ranks(2, all_by_design, speed=4)[0].items():
        assert not (bugs(report) or report._coverage.stood_down or report._coverage.notes), name


def stopped_by_a_drift():
    def guard_for(name):
        guards.append(GUARDS[name](every_n_steps=4, on_finding="raise"))
        return guards[0]

    guards = []
    with pytest.raises(syncguard.SyncGuardError, match="rank-drift"):
        drifting.set_order(guard_for, False, "cpu")
    return guards[0].report._coverage.steps


def test_on_finding_acts_on_all_ranks_at_one_step():
    first, second = on_ranks(2, stopped_by_a_drift)
    assert first == second < drifting.STEPS


def with_and_without_a_sampler():
    torch.manual_seed(0)
    rows = torch.utils.data.TensorDataset(torch.randn(320, 16), torch.randint(4, (320,)))
    reports = []
    for options in ({"shuffle": True}, {"sampler": torch.utils.data.DistributedSampler(rows)}):
        model, guard = DistributedDataParallel(torch.nn.Linear(16, 4)), syncguard.Guard()
        drifting.train(guard, model, torch.utils.data.DataLoader(rows, 8, **options))
        reports.append(guard.report)
    return reports


def test_ranks_with_the_same_batches_get_one_line_in_the_summary():
    report, twin = on_ranks(2, with_and_without_a_sampler)[0]
    assert str(report).count("Ranks 0-1 average their gradients, and train on the same") == 1
    assert not (bugs(report) or bugs(twin) or twin._coverage.notes)


def collectives_in_a_run(parts):
    before = dist.group.WORLD._get_sequence_number_for_group()
    drifting.set_order(lambda _: syncguard.Guard(disable=parts), True, "cpu")
    return dist.group.WORLD._get_sequence_number_for_group() - before


def test_comparison_adds_no_collective():
    assert on_ranks(2, collectives_in_a_run, ["replays"]) == [3 * drifting.STEPS] * 2


SCRIPT = """
    import torch
    from tests.cases.drifting import own_batches

    batches = torch.utils.data.DataLoader(own_batches(), None)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for inputs, _ in batches:
        model.module(inputs).square().mean().backward()
        optimizer.step()
"""


def under_the_command():
    from syncguard import unwrapped

    unwrapped.start()
    exec(textwrap.dedent(SCRIPT), {})
    unwrapped._guard._monitor.end_loop()


def test_loop_with_no_step_function_is_compared():
    on_ranks(2, under_the_command)
    assert '"bypassed DDP"' in Path("syncguard_logs/findings-rank0.jsonl").read_text()
