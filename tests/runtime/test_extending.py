"""A detector and an adapter can be added with no change to the run loop, and each fails alone."""

import time

import pytest
import torch

import syncguard
from syncguard import guard as guard_module
from syncguard.detectors import built_in
from syncguard.guard import BaseGuard
from syncguard.replay import replayer
from syncguard.replay.plan import NORMAL
from syncguard.runtime.adapter import LoopAdapter, Step
from syncguard.runtime.detector import ReplayAnalysis, StepObserver
from syncguard.runtime.results import AnalysisResult
from syncguard.state.frameworks import FrameworkProfile


class Negatives(ReplayAnalysis):
    name = "sign checks"

    def run(self, check):
        if check.replayer.replay(NORMAL).values.scalar("output") >= 0:
            return AnalysisResult(not_checked=("small numbers",))
        return AnalysisResult((syncguard.Finding(kind="hang", message="Negative.", fix=""),))


class Numbers(StepObserver):
    name = "step counts"

    def __init__(self):
        self.seen = []

    def after_step(self, loop, step, batch):
        self.seen.append(step.number)


def add(monkeypatch, *detectors):
    monkeypatch.setattr(guard_module, "built_in", lambda: [*detectors, *built_in()])


def run_steps(step=float, **options):
    with syncguard.Guard(every_n_steps=2, **options) as guard:
        guarded = guard.wrap(step)
        for batch in (1, 2, 3, -4):
            guarded(batch)
    return guard.report


def test_new_detectors_see_real_steps_and_replays(monkeypatch):
    add(monkeypatch, numbers := Numbers(), Negatives())
    report = run_steps()
    assert numbers.seen == [0, 1, 2, 3] and "small numbers" in report._coverage.limits
    assert [(each.message, each.step) for each in report.findings] == [("Negative.", 3)]


@pytest.mark.parametrize(("kind", "method"), [(Numbers, "after_step"), (Negatives, "run")])
def test_detector_that_fails_is_the_only_one_disabled(kind, method, monkeypatch, capsys):
    monkeypatch.setattr(kind, method, lambda *_: 1 / 0)
    add(monkeypatch, numbers := Numbers(), Negatives())
    report = run_steps()
    assert capsys.readouterr().err.count(f"its {kind.name} are disabled (ZeroDivisionError") == 1
    assert report.checks == 2 and "ZeroDivisionError" in report._coverage.stood_down
    assert (len(numbers.seen), len(report.findings)) == ((0, 1) if kind is Numbers else (4, 0))


def test_hang_is_reported_after_a_check_has_failed(monkeypatch):
    monkeypatch.setattr(replayer, "sketch", lambda *_: 1 / 0)
    report = run_steps(lambda batch: time.sleep(1.5 * (batch == 3)), hang_timeout_s=0.5)
    assert not report.checks and "ZeroDivisionError" in report._coverage.stood_down
    assert [(each.kind, each.step) for each in report.findings] == [("hang", 2)]


def test_idle_observer_is_left_out_of_steps_until_a_check_wakes_it(monkeypatch):
    class Sleeper(Numbers):
        def is_idle(self, loops):
            return not any(loop.checks for loop in loops)

    add(monkeypatch, sleeper := Sleeper())
    run_steps()
    assert sleeper.seen == [1, 2, 3]


class Learner:
    """A framework of its own, whose loop holds something that cannot be rolled back."""

    def __init__(self):
        self.total, self.batches = torch.zeros(()), iter(torch.ones(4))

    def train(self, batch):
        self.total += batch

    def fit(self):
        for index, batch in enumerate(self.batches):
            self.run(index, batch)

    def run(self, index, batch):
        self.train(batch)


class LearnerAdapter(LoopAdapter):
    profile = FrameworkProfile(root_types=(f"{__name__}.Learner",))


class LearnerGuard(BaseGuard):
    def fit(self, learner):
        adapter, monitor = LearnerAdapter("fit", learner.train, "train"), self._monitor
        learner.run = lambda index, batch: monitor.run_step(
            Step(adapter, learner.train, index, index, index), batch
        )
        monitor.start_loop(adapter, self._folder())
        learner.fit()
        monitor.end_loop(adapter)


def test_new_adapter_gets_its_steps_checked():
    (guard := LearnerGuard(every_n_steps=2)).fit(learner := Learner())
    assert (guard.report.checks, guard.report.skipped, learner.total) == (2, {}, 4)
