"""In replays, operators that assert survive bad arguments and leave valid ones alone."""

import pytest
import torch
import torch.nn.functional as F

import syncguard
from tests.harness import bugs, digest, seed
from tests.processes import in_crashing_process, in_new_process
from tests.variants import each

pytestmark = pytest.mark.gpu


def numbers(*values):
    return torch.tensor(values, device="cuda")


def table():
    return torch.arange(12.0, device="cuda").view(4, 3).requires_grad_()


def into(operator, *args):
    return operator(table().detach(), *args, out=torch.empty(0, device="cuda"))


def bags(offsets):
    return F.embedding_bag(numbers(0, 1, 2, 3), table(), numbers(*offsets))


def unpool(index):
    return F.max_unpool2d(table()[None, :1, :2], numbers(0, index).view(1, 1, 2), 2)


# Each takes whether to be given a bad value.
CALLS = {
    "bernoulli": lambda bad: torch.bernoulli(numbers(0.5, 0.5 + bad)),
    "poisson": lambda bad: torch.poisson(numbers(2.0, 1.0 - 2 * bad)),
    "repeat_interleave": lambda bad: table().repeat_interleave(numbers(1, 1 - 2 * bad, 2, 1), 0),
    "repeat_interleave sized": lambda bad: table().repeat_interleave(
        numbers(1, 1 + bad, 2, 1), 0, output_size=5
    ),
    "embedding_bag": lambda bad: bags((0, 2 + 99 * bad, 3)),
    "multi_margin_loss": lambda bad: F.multi_margin_loss(table(), numbers(0, 1, 2, 9 * bad)),
    "max_unpool": lambda bad: unpool(3 + 99 * bad),
    "segment_reduce": lambda bad: torch.segment_reduce(
        table(), "sum", lengths=numbers(1, 3 + 9999 * bad), unsafe=True
    ),
    "index_select": lambda bad: into(torch.index_select, 0, numbers(0, 9 * bad)),
    "gather": lambda bad: into(torch.gather, 0, numbers(0, 9 * bad)[None]),
    "take": lambda bad: into(torch.take, numbers(0, 99 * bad)),
    "scatter": lambda bad: into(torch.scatter, 0, numbers(0, 9 * bad)[None], 1.0),
    "multinomial": lambda bad: torch.multinomial(numbers(1.0, 0.0).half() - bad, 1),
}


def result_of(call, bad):
    result = call(bad)
    if result.requires_grad:
        result.sum().backward()
    return result.detach()


def in_replays():
    outcomes = {}
    for name, call in CALLS.items():
        seen = []

        def step(bad, call=call, seen=seen):
            seed()
            seen.append(digest(result_of(call, bad)))

        step(0)
        reports = [syncguard.check(step, 0, exclude=[seen])]
        is_unchanged = len(set(seen)) == 1
        reports.append(syncguard.check(step, 1))
        torch.cuda.synchronize()
        outcomes[name] = is_unchanged, [each.skipped or each.checks for each in reports]
    return outcomes


@pytest.mark.stalls
def test_replay_survives_bad_values_and_leaves_good_ones_alone():
    assert in_new_process(in_replays) == dict.fromkeys(CALLS, (True, [1, 1]))


def test_multinomial_in_a_replay_draws_no_class_of_probability_zero():
    weights, draws = torch.zeros(64, 50_000, device="cuda", dtype=torch.float16), []
    weights[:, 7] = 1
    syncguard.check(lambda: draws.extend(torch.multinomial(weights, 1).tolist()), exclude=[draws])
    assert draws and all(each == [7] for each in draws)


def crashed(name):
    with (
        pytest.raises(RuntimeError),
        syncguard.Guard(every_n_steps=99, retry_timeout_s=None) as guard,
    ):
        step = guard.wrap(CALLS[name])
        torch.ones(1, device="cuda")
        for bad in (0, 0, 1):
            step(bad)
    return guard.report


@pytest.mark.stalls
@each(
    "name",
    ["bernoulli", "poisson", "embedding_bag", "multi_margin_loss", "max_unpool", "take"],
    quick=["embedding_bag"],
)
def test_crash_is_explained_by_a_breadcrumb(name):
    (finding,) = bugs(in_crashing_process(crashed, name))
    assert (finding.kind, finding.batch_index) == ("device-assert", 2)
    assert name in finding.message and finding.sites[0].file == __file__
