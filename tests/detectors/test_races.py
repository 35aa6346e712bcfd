import itertools
import os

import pytest
import torch

import syncguard
from tests.cases import correct, more_correct, more_races, races
from tests.expectations import (
    LARGE,
    SMALL,
    assert_found,
    assert_roles,
    each_framework,
    quick_under_ignite,
)
from tests.harness import (
    FRAMEWORKS,
    assert_silent,
    bugs,
    guarded,
    lines_of,
    marked_lines,
    seed,
    step_for,
    until_found,
)
from tests.processes import in_new_process
from tests.variants import crossed, each_case, full

pytestmark = pytest.mark.gpu
RACES = [*races.CASES, *more_races.CASES]
CORRECT = [*correct.CASES, *more_correct.CASES]


@crossed(kind=RACES, framework=FRAMEWORKS)
def test_race_is_located(kind, framework):
    seed()
    assert_found(kind, until_found(framework, kind(rows=SMALL), stops=False), located=True)


@crossed(
    kind=[full(kind) if kind is races.RaceFeedsAnIndex else kind for kind in RACES],
    framework=FRAMEWORKS[::-1],
)
def test_race_is_found_when_python_is_ahead_of_the_gpu(kind, framework):
    seed()
    assert_found(kind, until_found(framework, kind(rows=LARGE), stops=True), located=False)


@each_case(races.CASES, quick=[races.MissingRecordStream])
@quick_under_ignite
def test_race_is_found_every_time(kind, framework):
    for number in range(1, 6):
        seed(number)
        assert_found(kind, until_found(framework, kind(), stops=True), located=True)


@crossed(kind=RACES, framework=FRAMEWORKS, rows=[SMALL, LARGE])
def test_fixed_twin_is_silent(kind, framework, rows):
    report = guarded(framework, kind(fixed=True, rows=rows))
    assert_silent(report)
    assert report.cuda_checked and report._coverage.methods == ["launches"]


@crossed(kind=CORRECT, framework=FRAMEWORKS, rows=[LARGE, SMALL])
def test_correct_program_is_silent(kind, framework, rows):
    assert_silent(guarded(framework, kind(rows=rows)))


@each_case(
    [kind for kind in races.CASES if kind is not races.GradientHookOnSideStream],
    quick=[races.MissingJoin],
)
@each_framework
def test_race_in_evaluation_is_found(kind, framework):
    finding = assert_found(kind, guarded(framework, kind(), train=False), located=True)
    assert finding.loop == "validate"
    assert_silent(guarded(framework, kind(fixed=True), train=False))


def after_a_profiler(framework, kinds):
    with torch.profiler.profile():
        torch.ones(1, device="cuda").add_(1)
    outcomes = {}
    for kind in kinds:
        twin = guarded(framework, kind(fixed=True), steps=12)
        assert twin._coverage.methods == ["operators"] and twin.checks == 3
        found = bugs(until_found(framework, kind(), stops=True)) if kind.kind else []
        outcomes[kind] = {each.kind for each in found}, bugs(twin)
    return outcomes


FALLBACK = [kind for kind in (*races.CASES, *CORRECT) if kind is not races.RaceFeedsAnIndex]
QUICK_FALLBACK = [races.MissingJoin, races.MissingRecordStream, races.EarlyHostRead, CORRECT[0]]
QUICK_FALLBACK += [races.StagingBufferOverwritten, more_races.RaceInBackward]


@crossed(
    kinds=[
        *(QUICK_FALLBACK[part::2] for part in range(2)),
        *(full(FALLBACK[part::3]) for part in range(3)),
        full(pytest.param([races.RaceFeedsAnIndex], marks=pytest.mark.stalls)),
    ],
    framework=FRAMEWORKS,
)
def test_operator_fallback(framework, kinds):
    expected = {kind: ({kind.kind} - {None}, []) for kind in kinds}
    assert in_new_process(after_a_profiler, framework, kinds) == expected


def profile_after_checks():
    guarded("plain", races.MissingJoin(fixed=True), steps=8)
    with torch.profiler.profile() as profile:
        torch.ones(1024, device="cuda").add_(1)
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]


def test_profiler_still_works_after_checks():
    assert in_new_process(profile_after_checks)


@pytest.mark.parametrize(
    ("kind", "fix"),
    [
        (races.MissingJoin, "torch.cuda.default_stream().wait_stream(self.case.side)"),
        (races.MissingFork, "self.case.side.wait_stream(torch.cuda.default_stream())"),
        (races.EventRecordedEarly, "record it after that line"),
        (races.MissingRecordStream, "tensor.record_stream(self.case.side)"),
        (races.UnwaitedCollective, "Call wait() on the work"),
        (races.EarlyHostRead, "Drop non_blocking=True"),
        (races.StagingBufferOverwritten, "Drop non_blocking=True"),
    ],
)
def test_fix_names_the_missing_step(kind, fix):
    (finding,) = bugs(guarded("lightning", kind(), steps=8))
    assert fix in finding.fix


def test_finding_says_which_values_the_race_reached():
    (finding,) = bugs(guarded("lightning", races.HookBufferReadEarly(), steps=8))
    assert finding.evidence["values"] == ["self.case.similarity"]
    assert [(row["wrong"], row["runs"]) for row in finding.evidence["replays"][2:]] == [
        (3, 3),
        (0, 3),
    ]


@pytest.mark.parametrize("fixed", [False, True])
def test_faint_race_takes_more_trials(fixed):
    side = torch.cuda.Stream()

    def step(batch):
        values = batch + 0
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            values.mul_(1.001)
        if fixed:
            torch.cuda.current_stream().wait_stream(side)
        result = values + 0
        torch.cuda.current_stream().wait_stream(side)
        return result

    with syncguard.Guard(every_n_steps=2) as guard:
        guarded_step = guard.wrap(step)
        for batch in torch.ones(6, 1024, device="cuda"):
            guarded_step(batch)
    rows = [row for each in bugs(guard.report) for row in each.evidence["replays"][2:]]
    assert [(row["wrong"], row["runs"]) for row in rows] == ([] if fixed else [(8, 8), (0, 8)])
    assert guard.report.checks == 3


class RareNoise(races.MissingJoin):
    """Noise that stays away while it is measured. The tally counts replays too."""

    def forward(self, batch):
        calls = next(self.tally)
        return super().forward(batch) * (1.0001 if calls > 10 and calls % 2 else 1.0)


@pytest.mark.parametrize("fixed", [False, True])
def test_noise_too_rare_to_measure_neither_hides_a_race_nor_makes_one(fixed):
    case = RareNoise(fixed=fixed)
    case.tally = itertools.count(1)
    report = guarded("ignite", case, steps=24 if fixed else 5, exclude=[case.tally])
    if fixed:
        assert_silent(report)
    else:
        assert_found(races.MissingJoin, report, located=True)


def test_backward_launch_is_named_by_its_node():
    (finding,) = bugs(guarded("ignite", more_races.RaceInBackward(), steps=8))
    assert finding.sites[0].source == "scaled = gradient * 0.5"
    assert finding.sites[1].operation == "AddmmBackward0"


def test_known_race_does_not_hide_a_second():
    report = guarded("lightning", more_races.TwoRaces())
    assert len(bugs(report)) == 2, report
    assert marked_lines(more_races.TwoRaces) <= set().union(*map(lines_of, bugs(report)))
    assert_roles(more_races.TwoRaces, bugs(report))
    assert report._coverage.repeats == 0


class BehindABacklog(races.HookBufferReadEarly):
    def forward(self, batch):
        torch.cuda._sleep(60_000_000)
        return super().forward(batch)


@pytest.mark.alone
def test_without_provoking_only_a_race_that_shows_by_itself_is_found():
    """By replays, that is. A recording needs no delay."""

    def checked(case):
        step, batch = step_for(case), case.host_batch(0)
        step(batch)
        return syncguard.check(step, batch, provoke=False)

    finding = assert_found(races.HookBufferReadEarly, checked(BehindABacklog()), located=True)
    assert finding.evidence["without_delay"] and finding.evidence["delay_ms"] == 0
    assert (hidden := checked(races.MissingJoin())).checks and not bugs(hidden)
    watched = guarded("ignite", races.MissingJoin(), provoke=False, steps=12)
    assert "recording" in assert_found(races.MissingJoin, watched, True).evidence["found_by"]


def test_step_that_edits_its_pinned_batch_during_the_upload():
    def step(batch, waits):
        first = batch.to("cuda", non_blocking=not waits)
        batch.add_(1)
        return first + batch.cuda()

    batch = torch.ones(1024).pin_memory()
    with pytest.raises(AssertionError, match=r"(?s)early-host-write.*batch\.add_"):
        syncguard.assert_no_races(step, batch, False)
    assert syncguard.assert_no_races(step, batch, True).cuda_checked


def under_launch_blocking():
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    return guarded("plain", races.MissingJoin(), steps=12)


def test_launch_blocking_is_not_mistaken_for_health():
    report = in_new_process(under_launch_blocking)
    assert report.checks == 3 and not report.cuda_checked
    assert "NO CUDA WORK WAS CHECKED: CUDA_LAUNCH_BLOCKING=1" in str(report)
