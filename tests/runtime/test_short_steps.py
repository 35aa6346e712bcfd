"""Long runs of short steps, in which the guard thins out what it records."""

import time
import weakref

import lightning.pytorch as pl
import pytest
import torch
from ignite.engine import Events

import syncguard
from syncguard.detectors.crashes.recorder import CrashRecorder
from tests.adapters.test_ignite import checked_iterations, idle_engine
from tests.cases import crashes
from tests.cases.base import Case, Loader
from tests.detectors.test_crashes import crash
from tests.harness import (
    DEVICES,
    GUARDS,
    QUIET,
    Module,
    digest,
    guarded,
    lines_of,
    marked_lines,
    run,
    runs_ahead_of_the_gpu,
    seed,
)
from tests.processes import in_crashing_process
from tests.variants import crossed, each, full

each_guard = pytest.mark.parametrize("framework", GUARDS)


class Small(Case):
    hidden = 1

    def __init__(self, device="cpu"):
        seed()
        super().__init__(rows=4)
        self.device, self.trunk = device, torch.nn.Dropout()


@each_guard
@pytest.mark.parametrize("device", DEVICES)
def test_checks_come_on_time_and_the_run_is_unchanged(framework, device):
    run(framework, plain := Small(device), None, steps=160)
    report = guarded(framework, case := Small(device), steps=160, every_n_steps=50)
    assert (report.checks, report._coverage.steps) == (3, 160)
    assert digest(list(case.parameters())) == digest(list(plain.parameters()))


def test_event_comes_on_time():
    GUARDS["ignite"]().attach(engine := idle_engine(), Events.ITERATION_STARTED(every=45))
    assert checked_iterations(engine, range(100)) == [45, 90]


def test_validation_comes_on_time():
    case, guard = Small(), GUARDS["lightning"](every_n_steps=50)
    options = {"max_epochs": 1, "val_check_interval": 40, "callbacks": [guard], **QUIET}
    trainer = pl.Trainer(accelerator="cpu", **options)
    trainer.fit(Module(case), Loader(case, 120), Loader(case, 20))
    assert (guard.report.checks, guard.report._coverage.steps) == (2 + 1, 120 + 60)


def test_another_guards_replays_are_not_counted():
    inner, outer = syncguard.Guard(every_n_steps=1000), syncguard.Guard(every_n_steps=40)
    with inner, outer:
        step = outer.wrap(inner.wrap(torch.neg))
        for _ in range(50):
            step(torch.ones(1))
    assert (outer.report.checks, inner.report._coverage.steps) == (1, 50)


def test_hang_in_a_late_step_names_it():
    def step(number):
        deadline = time.monotonic() + 60
        while number == 40 and not guard.report.findings and time.monotonic() < deadline:
            time.sleep(0.05)

    with syncguard.Guard(every_n_steps=1000, hang_timeout_s=0.5) as guard:
        guarded_step = guard.wrap(step)
        for number in range(45):
            guarded_step(number)
    assert [(each.kind, each.batch_index) for each in guard.report.findings] == [("hang", 40)]


@pytest.mark.parametrize("device", DEVICES)
def test_batch_that_lightning_moved_is_not_kept(device):
    moved, alive = [], []

    class Moving(Module):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            alive.append(sum(each() is not None for each in moved))
            moved.append(weakref.ref(inputs := batch[0].clone()))
            return inputs, batch[1]

    def most_alive(callbacks):
        alive.clear()
        moved.clear()
        options = {"max_epochs": 1, "devices": 1, "callbacks": callbacks, **QUIET}
        pl.Trainer(accelerator=device, **options).fit(Moving(Small()), Loader(Small(), 40))
        return max(alive)

    assert most_alive([GUARDS["lightning"](every_n_steps=1000)]) == most_alive([])


@pytest.mark.gpu
@crossed(framework=GUARDS, method=["begin", "review"])
def test_guards_own_failure_in_a_late_step(framework, method, monkeypatch, capsys):
    def failing(self, *args):
        return original(self, *args) if self.ring.started < 40 else 1 / 0

    original = getattr(CrashRecorder, method)
    monkeypatch.setattr(CrashRecorder, method, failing)
    run(framework, plain := Small("cuda"), None, steps=50)
    report = run(framework, case := Small("cuda"), GUARDS[framework](every_n_steps=99), steps=50)
    assert capsys.readouterr().err.count("SyncGuard has failed") == 1
    assert "ZeroDivisionError" in report._coverage.stood_down
    assert digest(list(case.parameters())) == digest(list(plain.parameters()))


@pytest.mark.gpu
def test_late_step_adds_no_host_sync():
    assert runs_ahead_of_the_gpu(Small("cuda"), after=40)


class LateLabel(crashes.LabelOutOfRange):
    def host_batch(self, step):
        return super().host_batch(crashes.BAD_STEP if step == 50 else 0)


def crash_in_a_late_step(framework, options):
    return crash(framework, LateLabel, {"every_n_steps": 1000, **options}, 60, 8)


@pytest.mark.gpu
@pytest.mark.stalls
@each("framework", GUARDS, quick=["plain"])
@pytest.mark.parametrize(
    "options", [full({"breadcrumbs": False}), {"retry_timeout_s": None}], ids=str
)
def test_crash_in_a_late_step_names_the_batch_and_the_line(framework, options):
    finding = in_crashing_process(crash_in_a_late_step, framework, options)
    assert finding.batch_index == 50, finding
    assert marked_lines(crashes.LabelOutOfRange) <= lines_of(finding), finding
    saved = torch.load(finding.evidence["batch_file"], weights_only=True)
    assert saved["batch"][1][5] == LateLabel.bad_label
