"""The account covers all of the guard's work, and the schedule keeps checks within it."""

import io
import sys
import time

import pytest
import torch
from tqdm import tqdm

import syncguard
from syncguard.report import Coverage
from syncguard.reporting import terminal
from syncguard.runtime.account import Account, Activity, Meter
from syncguard.runtime.detector import StepObserver
from syncguard.runtime.recent import samples
from syncguard.runtime.results import Hints
from syncguard.runtime.schedule import Schedule
from tests.cases.bad_values import Classifier
from tests.runtime.test_extending import add


def checked_steps(every, steps, step_s, check_s, budget=0.01, other_s=0.0):
    account, checked = Account(budget), []
    schedule = Schedule(every, account)
    for step in range(1, steps + 1):
        schedule.count(step_s)
        account.spent[Activity.BOOKKEEPING] += other_s
        if schedule.is_due:
            if wait := schedule.steps_to_wait():
                schedule.postpone(wait)
            else:
                account.spent[Activity.CHECKS] += check_s
                schedule.checked(check_s)
                checked.append(step)
    return checked


def test_every_n_steps_ignores_the_budget():
    assert checked_steps(4, 13, 0.1, 100) == [4, 8, 12]


@pytest.mark.parametrize("other_s", [0.0, 2e-4])
@pytest.mark.parametrize("budget", [0.01, 0.1])
def test_checks_are_dense_at_first_and_then_take_what_the_budget_has_left(budget, other_s):
    checked = checked_steps(None, 50_000, 0.05, 0.4, budget, other_s)
    assert checked[:3] == [2, 5, 10]
    assert 0.7 * budget < (len(checked) * 0.4 / 50_000 + other_s) / 0.05 <= budget


def test_checks_keep_their_share_when_other_work_takes_the_whole_budget():
    checked = checked_steps(None, 100_000, 0.05, 0.4, other_s=0.01)
    assert len(checked) * 0.4 == pytest.approx(0.001 * 100_000 * 0.05, rel=0.1)


def test_one_slow_step_is_a_pause_and_many_are_the_new_pace():
    schedule, paces = Schedule(1000, Account(0.01)), []
    for steps, seconds in ((44, 0.001), (1, 60), (9, 0.2)):
        for _ in range(steps):
            schedule.count(seconds)
        paces.append(schedule.step_seconds)
    assert paces == [0.001, 0.001, 0.2]


def test_nested_timings_count_each_moment_once(monkeypatch):
    ticks = iter([0, 1, 3, 7, 15, 31, 63])
    monkeypatch.setattr("syncguard.runtime.account.perf_counter", ticks.__next__)
    meter = Meter(Account(0.01))
    with meter.timing(Activity.CHECKS):
        with meter.timing(Activity.WEIGHTS):
            pass
        with meter.timing(None):
            pass
    assert meter.take_costs() == {Activity.WEIGHTS: 2, Activity.CHECKS: 31 - 2 - 8}
    assert meter.job_clock() == 63 - (31 - 8) and not meter.take_costs()


def train(guard, steps):
    model = Classifier()
    optimizer, batch = model.configure_optimizers(), (torch.ones(4, 32), torch.arange(4))

    def step(batch):
        model(batch).backward()
        optimizer.step()

    with guard:
        guarded = guard.wrap(step)
        for _ in range(steps):
            guarded(batch)
        return guard._monitor._run.recent.weights.taken_at


@pytest.mark.parametrize("hook", ["start_loop", "before_step", "after_step", "end_loop", "close"])
def test_time_in_any_hook_is_in_the_summarys_cost(hook, monkeypatch):
    members = {"name": "naps", hook: lambda *_: time.sleep(0.05)}
    add(monkeypatch, type("Napping", (StepObserver,), members)())
    train(guard := syncguard.Guard(), steps=1)
    coverage = guard.report._coverage
    assert coverage.costs["bookkeeping"] >= 0.05
    assert sum(coverage.costs.values()) == pytest.approx(coverage.check_seconds)


@pytest.mark.parametrize(("seconds", "is_named"), [(3.0, True), (1.5, False)])
def test_summary_names_an_activity_that_took_most_of_the_cost(seconds, is_named):
    costs = {"checks": 1.0, "the journal": 1.0, "bookkeeping": seconds}
    coverage = Coverage(costs=costs, check_seconds=sum(costs.values()), wall_seconds=100.0)
    assert ("mostly for bookkeeping" in str(syncguard.Report(_coverage=coverage))) == is_named


def test_noting_a_loaders_samples_is_in_the_summarys_cost(monkeypatch):
    monkeypatch.setattr(samples.tracker, "_note", lambda *_: time.sleep(0.2))
    with syncguard.Guard() as guard:
        guarded = guard.wrap(torch.neg)
        for batch in torch.utils.data.DataLoader(torch.ones(1)):
            guarded(batch)
    assert guard.report._coverage.costs["bookkeeping"] >= 0.2


def test_weights_are_copied_again_with_no_check_where_recordings_have_cleared_it(monkeypatch):
    class Clearing(StepObserver):
        name = "hints"

        def hints(self, loop):
            return Hints(is_cleared=True)

        def after_step(self, loop, step, batch):
            loop.account.job_seconds += 100

    add(monkeypatch, Clearing())
    taken_at = train(guard := syncguard.Guard(), steps=30)
    assert guard.report.checks == 3 and taken_at > 10


def slow_when_replayed(batch):
    deadline = time.monotonic() + 30
    while syncguard.is_replaying() and "Checking" not in sys.stderr.getvalue():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_check_that_keeps_the_user_waiting_says_so_while_it_runs(monkeypatch):
    monkeypatch.setattr(terminal, "SILENT_S", 0.05)
    monkeypatch.setattr(sys, "stderr", printed := io.StringIO())
    with syncguard.Guard(every_n_steps=1) as guard:
        guard.wrap(slow_when_replayed)(1)
    assert guard.report.checks == 1 and printed.getvalue().count("Checking step 0") == 1


def test_quick_work_is_not_announced(capsys):
    with terminal.announcing("Working."):
        pass
    assert not capsys.readouterr().err


def test_message_takes_a_progress_bar_down_and_draws_it_again(capsys):
    with tqdm(total=4, desc="Epoch 0", mininterval=0) as bar:
        bar.update()
        terminal.tell("Checking.")
        before, after = capsys.readouterr().err.split("\n[syncguard] Checking.\n")
    assert not before.split("\r")[-2].strip() and "Epoch 0:  25%" in after
