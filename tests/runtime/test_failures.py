"""Whatever goes wrong, the state is real, the patches are gone, and the error is the right one."""

import ctypes
import signal
import time
import weakref
from pathlib import Path

import lightning
import pytest
import torch
from ignite.engine import Engine, Events
from packaging.version import Version

import syncguard
from syncguard.replay import replayer
from syncguard.state.snapshot import Snapshot
from tests.cases.base import Case
from tests.cases.loaders import ThreadReusesHostBuffer
from tests.harness import (
    DEVICES,
    GUARDS,
    assert_silent,
    bugs,
    digest,
    guarded,
    patchable,
    run,
    seed,
    signal_from_outside,
)
from tests.variants import crossed

each_guard = pytest.mark.parametrize("framework", GUARDS)
each_device = pytest.mark.parametrize("device", DEVICES)


class Eventful(Case):
    """Calls `event` in its third step, after it has changed some state."""

    hidden = 16

    def __init__(self, device, event):
        seed()
        super().__init__(rows=4)
        self.device, self.event, self.calls = device, event, 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, batch):
        self.calls += 1
        self.total += 1
        if self.calls == 3:
            self.event()
        return super().forward(batch)


def weights_after(steps, framework, device):
    case = Eventful(device, lambda: None)
    run(framework, case, None, steps=steps)
    return digest(list(case.parameters()))


@pytest.fixture
def _no_patch_left():
    run("lightning", Eventful("cpu", lambda: None), None, steps=1)  # libraries patch on first use
    interrupt, before = signal.getsignal(signal.SIGINT), patchable()
    yield
    signal.signal(signal.SIGINT, interrupt)  # Lightning ignores Ctrl-C after the first one
    assert patchable() == before


@each_guard
@each_device
@pytest.mark.usefixtures("_no_patch_left")
def test_users_error_comes_from_the_real_step(framework, device):
    def event():
        raise LookupError(f"replaying: {syncguard.is_replaying()}")

    case, guard = Eventful(device, event), GUARDS[framework](every_n_steps=1)
    with pytest.raises(LookupError, match="replaying: False") as raised:
        run(framework, case, guard, steps=5)
    assert raised.value.__context__ is None
    assert case.calls == case.total.item() == 3
    assert guard.report.skipped == {"the step raised LookupError in a replay": 1}


def press_control_c():
    if syncguard.is_replaying():
        signal_from_outside(signal.SIGINT)


def press_control_c_twice():
    press_control_c()
    time.sleep(0.01)
    press_control_c()
    time.sleep(600)


@each_device
@crossed(framework=GUARDS, event=[press_control_c, press_control_c_twice])
@pytest.mark.usefixtures("_no_patch_left")
def test_control_c_in_a_replay_arrives_after_the_rollback(framework, device, event):
    case = Eventful(device, event)
    ending = pytest.raises(SystemExit if framework == "lightning" else KeyboardInterrupt)
    if framework == "lightning" and Version(lightning.__version__) < Version("2.4"):
        ending = pytest.warns(UserWarning, match="Detected KeyboardInterrupt")
    with ending:
        run(framework, case, GUARDS[framework](every_n_steps=1), steps=5)
    assert case.calls == case.total.item() == 2
    assert digest(list(case.parameters())) == weights_after(2, framework, device)


@each_guard
def test_checkpoint_asked_for_by_a_signal_holds_the_real_state(framework):
    case = Eventful("cpu", lambda: syncguard.is_replaying() and signal_from_outside(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, lambda *_: torch.save(case.state_dict(), "signal.pt"))
    try:
        guarded(framework, case, steps=4, every_n_steps=3)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert torch.load("signal.pt")["total"] == 2
    assert digest(list(case.parameters())) == weights_after(4, framework, "cpu")


@each_guard
@each_device
@pytest.mark.usefixtures("_no_patch_left")
def test_guards_own_failure_warns_once_and_the_job_carries_on(
    framework, device, monkeypatch, capsys
):
    monkeypatch.setattr(replayer, "sketch", lambda *_: 1 / 0)
    case, guard = Eventful(device, lambda: None), GUARDS[framework](every_n_steps=1)
    run(framework, case, guard, steps=4)
    printed, errors = capsys.readouterr().err, Path("syncguard_logs/errors-rank0.txt").absolute()
    assert printed.count("SyncGuard has failed") == 1 and f"traceback is in {errors}" in printed
    assert "lambda *_: 1 / 0" in errors.read_text()
    assert "ZeroDivisionError" in guard.report._coverage.stood_down
    assert digest(list(case.parameters())) == weights_after(4, framework, device)


@each_guard
def test_failed_rollback_stops_the_job(framework, monkeypatch):
    monkeypatch.setattr(Snapshot, "restore", lambda self: 1 / 0)
    with pytest.raises(syncguard.SyncGuardError, match="could not undo a replay"):
        run(framework, Eventful("cpu", lambda: None), GUARDS[framework](every_n_steps=1))


@each_guard
def test_running_out_of_memory_in_a_replay_skips_the_check(framework):
    def event():
        if syncguard.is_replaying():
            raise torch.OutOfMemoryError

    case = Eventful("cpu", event)
    report = guarded(framework, case, steps=4, every_n_steps=1)
    assert (report.checks, report.skipped) == (3, {"there is not enough free GPU memory": 1})
    assert digest(list(case.parameters())) == weights_after(4, framework, "cpu")


@crossed(framework=GUARDS, train=[True, False])
def test_thread_that_refills_the_batch_is_found(framework, train):
    (finding,) = bugs(guarded(framework, ThreadReusesHostBuffer(), train=train, steps=12))
    assert (finding.kind, finding.evidence["field"]) == ("batch-overwritten", "batch[0]")
    assert finding.loop == ("train" if train else "validate")
    assert framework == "plain" or finding.sites[0].source.startswith("yield slots")
    assert_silent(guarded(framework, ThreadReusesHostBuffer(fixed=True), train=train, steps=12))


class RefilledDuringChecks(Case):
    """Its loader's memory is written while a check runs, and at no other time."""

    device, hidden = "cpu", 16

    def batches(self, steps):
        for step in range(steps):
            batch = self.host_batch(step)
            self.address = batch[0].data_ptr()
            yield batch

    def forward(self, batch):
        if syncguard.is_replaying() and not self.fixed:
            ctypes.memset(self.address, 0, 64)
        return super().forward(batch)


@each_guard
def test_real_step_gets_the_batch_as_it_arrived(framework):
    weights = []
    for fixed in (False, True):
        seed()
        report = guarded(framework, case := RefilledDuringChecks(fixed, rows=4), steps=8)
        assert len(bugs(report)) == (not fixed)
        weights.append(digest(case.state_dict()))
    assert weights[0] == weights[1]


@each_guard
@pytest.mark.usefixtures("_no_patch_left")
def test_on_finding_raise(framework):
    with pytest.raises(syncguard.SyncGuardError, match="batch-overwritten") as raised:
        guarded(framework, ThreadReusesHostBuffer(), on_finding="raise")
    assert raised.value.findings[0].kind == "batch-overwritten"


@pytest.mark.parametrize("framework", ["lightning", "ignite"])
def test_on_finding_stop_ends_the_run_cleanly(framework):
    report = guarded(framework, ThreadReusesHostBuffer(), on_finding="stop", steps=200)
    assert report._coverage.steps == bugs(report)[0].batch_index + 1 < 200


@pytest.mark.parametrize("framework", ["lightning", "plain"])
def test_on_finding_stop_raises_where_the_loop_cannot_be_stopped(framework):
    with pytest.raises(syncguard.SyncGuardError):
        guarded(framework, ThreadReusesHostBuffer(), on_finding="stop", train=False)


@each_guard
def test_stalled_step_gives_one_hang_and_the_run_finishes(framework):
    guard = GUARDS[framework](every_n_steps=100, hang_timeout_s=0.8)

    def stall():
        while not guard.report.findings:
            time.sleep(0.05)

    run(framework, case := Eventful("cpu", stall), guard, steps=5)
    (finding,) = guard.report.findings
    assert (finding.kind, finding.batch_index, case.calls) == ("hang", 2, 5)
    assert finding.sites[0].function == "stall"
    assert any("in stall" in stack for stack in finding.evidence["threads"].values())


@each_guard
def test_stalled_loader_is_a_hang(framework):
    guard, case = GUARDS[framework](every_n_steps=100, hang_timeout_s=0.8), Eventful("cpu", int)

    def stalling():
        yield from case.batches(2)
        while not guard.report.findings:
            time.sleep(0.05)
        yield from case.batches(2)

    run(framework, case, guard, loader=stalling())
    (finding,) = guard.report.findings
    assert (finding.kind, finding.sites[0].function, case.calls) == ("hang", "stalling", 4)


def test_watchdog_keeps_no_tensor_of_a_step_that_it_looked_at():
    def step():
        activations = torch.ones(1)
        time.sleep(0.75)
        return weakref.ref(activations)

    with syncguard.Guard(every_n_steps=100, hang_timeout_s=2) as guard:
        assert guard.wrap(step)()() is None


def with_a_handler(handler):
    engine = Engine(lambda engine, batch: batch)
    engine.on(Events.EPOCH_COMPLETED(once=1))(handler)
    guard = GUARDS["ignite"](every_n_steps=100, hang_timeout_s=0.8).attach(engine)
    engine.run(range(2), max_epochs=2)
    return guard.report.findings


def test_slow_handler_that_keeps_moving_is_no_hang():
    def evaluate():
        for _ in range(6):
            time.sleep(0.15)
            time.sleep(0.15)

    assert not with_a_handler(evaluate)


def test_handler_that_is_stuck_is_a_hang():
    (finding,) = with_a_handler(lambda: time.sleep(2))
    assert finding.kind == "hang" and "time.sleep(2)" in finding.sites[0].source


def test_plain_loop_can_hang_between_steps_but_not_once_it_is_over():
    def train(guard, pause):
        for batch in map(guard.wrap(abs), range(2)):
            time.sleep(pause * batch)

    with syncguard.Guard(every_n_steps=100, hang_timeout_s=0.8) as guard:
        train(guard, 0)
        for batch in range(2):
            guard.wrap(abs)(batch)
        time.sleep(1.4)
        assert not guard.report.findings
        train(guard, 2)
    assert [each.sites[0].function for each in guard.report.findings] == ["train"]


@each_guard
@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("every_n_steps", 0),
        ("every_n_steps", 2.5),
        ("every_n_steps", True),
        ("budget", 5),
        ("budget", float("nan")),
        ("budget", "1%"),
        ("on_finding", "ignore"),
        ("provoke", "no"),
        ("watch", torch.nn.Linear(1, 1)),
        ("exclude", "self.cache"),
        ("ignore", "host-sync"),
        ("ignore", [3]),
        ("dirpath", 3),
        ("dirpath", "s3://bucket/logs"),
        ("dirpath", __file__),
        ("hang_timeout_s", -1),
        ("retry_timeout_s", "long"),
    ],
)
def test_bad_option_is_refused_by_name(framework, option, value):
    with pytest.raises(ValueError, match=f"{option} must be"):
        GUARDS[framework](**{option: value})


def test_unknown_option_kind_and_switch_are_refused(monkeypatch):
    with pytest.raises(TypeError, match="every_n_step"):
        syncguard.check(print, every_n_step=1)
    with pytest.raises(ValueError, match="hostsync"):
        syncguard.Guard(ignore=["hostsync"])
    with pytest.raises(TypeError, match="must be callable"):
        syncguard.Guard().wrap(3)
    monkeypatch.setenv("SYNCGUARD", "maybe")
    with pytest.raises(ValueError, match="'on' or 'off', but got 'maybe'"):
        syncguard.Guard()


@each_guard
def test_switched_off_it_does_nothing(framework, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("SYNCGUARD", "off")
    Path("pyproject.toml").write_text("[tool.syncguard]\nunknown = 1\n")
    assert guarded(framework, ThreadReusesHostBuffer(rows=4), steps=8) == syncguard.Report()
    assert "syncguard" not in capsys.readouterr().err and len(list(tmp_path.iterdir())) == 1


@each_guard
def test_run_on_the_cpu_says_that_no_cuda_work_was_checked(framework, capsys):
    report = guarded(framework, Eventful("cpu", lambda: None), steps=8)
    assert (report.checks, report.cuda_checked) == (2, False)
    assert capsys.readouterr().err.count("NO CUDA WORK WAS CHECKED") == 1
