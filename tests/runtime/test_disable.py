"""`disable=` turns parts off by name, and a finished run holds nothing of the job's."""

import gc
import threading
import weakref

import pytest
import torch

import syncguard
from syncguard.options import PARTS
from tests.cases import races
from tests.cases.base import Case
from tests.cases.loaders import ThreadReusesHostBuffer
from tests.expectations import assert_found
from tests.harness import DEVICES, GUARDS, bugs, guarded, patchable, run
from tests.ranks import on_ranks
from tests.variants import crossed


class Counted(Case):
    hidden = 1

    def __init__(self, device="cpu"):
        super().__init__(rows=4)
        self.device, self.calls = device, []

    def forward(self, batch):
        self.calls.append(syncguard.is_replaying())
        return super().forward(batch)


@crossed(framework=GUARDS, every_n_steps=[1, None])
def test_with_replays_off_each_step_runs_once_and_the_summary_says_so(framework, every_n_steps):
    case = Counted()
    options = {"disable": ["replays"], "exclude": [case.calls], "every_n_steps": every_n_steps}
    report = guarded(framework, case, steps=12, **options)
    assert case.calls == [False] * 12 and not (report.checks or report.skipped)
    assert "replays of steps (disabled)" in str(report)
    assert report.cuda_checked or 'NOTHING WAS CHECKED: "replays" is disabled' in str(report)


@pytest.mark.gpu
def test_with_replays_off_a_recording_still_finds_a_race():
    report = guarded("ignite", races.MissingJoin(), disable=["replays"], steps=12)
    assert "recording" in assert_found(races.MissingJoin, report, True).evidence["found_by"]
    twin = guarded("ignite", races.MissingJoin(fixed=True), disable=["replays"], steps=12)
    assert not (bugs(twin) or twin.checks) and twin.cuda_checked


@pytest.mark.gpu
def test_with_recordings_off_a_replay_still_finds_a_race():
    report = guarded("ignite", races.MissingJoin(), disable=["recordings"], steps=12)
    assert assert_found(races.MissingJoin, report, True).evidence["replays"]
    assert not report._coverage.watched


@pytest.mark.parametrize("device", DEVICES)
def test_with_every_part_off_nothing_is_patched_in_a_step(device):
    def step(batch):
        seen.append(patchable())
        return batch.sum()

    batch, seen = torch.ones(1, device=device), []
    before = patchable()
    with syncguard.Guard(every_n_steps=1, disable=list(PARTS)) as guard:
        guard.wrap(step)(batch)
    assert seen == [before] and len(guard.report._coverage.limits) == len(PARTS)


def test_part_that_is_off_finds_nothing_and_the_others_go_on():
    report = guarded("ignite", ThreadReusesHostBuffer(), disable=["loaders"], steps=12)
    assert not bugs(report) and report.checks == 3


def threads_in_a_step(parts):
    with syncguard.Guard(disable=parts) as guard:
        return guard.wrap(lambda: [each.name for each in threading.enumerate()])().count(
            "syncguard"
        )


def threads_with_each_part():
    return [threads_in_a_step(parts) for parts in (["ranks", "hangs"], ["ranks"], [])]


def test_ranks_and_hangs_take_their_threads_with_them():
    assert on_ranks(2, threads_with_each_part) == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    ("parts", "message"),
    [("replays", "a list of parts"), (["replay"], "one of 'replays', .* but got 'replay'")],
)
def test_bad_part_is_refused_by_name(parts, message):
    with pytest.raises(ValueError, match=message):
        syncguard.Guard(disable=parts)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("framework", GUARDS)
def test_guard_that_outlives_its_run_holds_no_model(framework, device):
    guard, case = GUARDS[framework](every_n_steps=2), Counted(device)
    run(framework, case, guard, steps=6)
    weights = [weakref.ref(each) for each in case.parameters()]
    del case
    gc.collect()
    assert guard.report.checks == 3 and not any(each() is not None for each in weights)
