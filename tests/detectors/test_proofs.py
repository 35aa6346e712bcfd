"""What recordings on a GPU prove, what they leave unconfirmed, and what they rest on."""

import pytest
import torch

import syncguard
from syncguard.cuda import layout_trials
from syncguard.cuda.driver_calls import Flag, Kind
from syncguard.cuda.recorder import Wish, recorder
from tests.cases import shared_tensors
from tests.harness import assert_silent, bugs, lines_of, marked_lines
from tests.variants import each_case

pytestmark = pytest.mark.gpu


def report_of(step, between=lambda: None, **options):
    with syncguard.Guard(**options) as guard:
        step = guard.wrap(step)
        for number in range(12):
            step(number)
            between()
    assert not guard.report._coverage.stood_down and guard.report._coverage.watched
    return guard.report


@pytest.fixture
def recording():
    """Has the recorder on, and gives a function that reads what it has noted since."""
    torch.cuda.synchronize()
    recorder.want(user := object(), Wish.RECORDING)
    start = recorder.mark(Kind.STEP_END, 0, 0).position
    yield lambda: recorder.read(start, with_memory=False)
    recorder.leave(user)


@each_case(shared_tensors.CASES)
def test_awkward_sharing_is_silent(kind):
    if kind is shared_tensors.external_event_in_a_graph and torch.__version__ < "2.8":
        pytest.skip("this torch has no external events")
    assert_silent(report_of(kind()))


def test_clean_delayed_replay_clears_a_pair():
    assert report_of(shared_tensors.paged_cache(), provoke=False)._coverage.suspect_lines
    assert not report_of(shared_tensors.paged_cache())._coverage.suspects


def test_pair_out_of_a_replays_reach_is_listed_with_both_lines():
    between = shared_tensors.paged_cache()
    report = report_of(lambda _: torch.ones(2, device="cuda").sum(), lambda: between(0))
    (pair,) = report._coverage.suspect_lines
    assert pair.count("shared_tensors.py:") == 2 and pair in str(report) and not bugs(report)


def test_one_line_that_races_with_itself_over_streams_is_proven():
    total, sides = torch.ones(4096, device="cuda"), [torch.cuda.Stream() for _ in range(2)]

    def add_on_each():
        torch.cuda.synchronize()
        for side in sides:
            with torch.cuda.stream(side):
                total.add_(1)

    report = report_of(lambda _: torch.ones(2, device="cuda").sum(), add_on_each)
    assert [each.kind for each in bugs(report)] == ["stream-race"]


def test_this_torch_lays_out_its_kernels_as_they_are_read(recording):
    assert layout_trials.misread_families.__wrapped__() == frozenset()
    assert not any(
        each.kind == Kind.KERNEL and each.flags & Flag.OWN for each in recording().entries
    )


@pytest.mark.parametrize("poller", ["program", "allocator", "pinned allocator"])
def test_native_callers_tell_whose_a_poll_is(recording, poller):
    side = torch.cuda.Stream()
    device, pinned = torch.ones(64, device="cuda"), torch.ones(64).pin_memory()
    device.copy_(pinned, non_blocking=True).record_stream(side)
    del device, pinned
    (done := torch.cuda.Event()).record()
    torch.cuda.synchronize()
    earlier = len(recording().entries)
    if poller == "program":
        done.query()
    elif poller == "allocator":
        torch.empty(64, device="cuda")
    else:
        torch.empty(64, pin_memory=True)
    seen = recording()
    polls = [each for each in seen.entries[earlier:] if each.flags & Flag.POLL]
    assert {seen.is_allocators(each) for each in polls} == {poller != "program"}


@pytest.mark.alone
@pytest.mark.parametrize("fixed", [False, True])
def test_race_that_feeds_a_custom_kernel_is_found_without_a_delay(fixed):
    program = pytest.importorskip("tests.cases.racy_index").step_and_count
    step, bad_indices = program(fixed)
    report = report_of(step)
    assert bad_indices.item() == 0 and len(bugs(report)) == (not fixed), report
    assert all(marked_lines(program) <= lines_of(each) for each in bugs(report))
