"""Ignite's habits: attaching, events, schedules and checkpoints."""

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator
from ignite.handlers import Checkpoint, DiskSaver

import syncguard
from ignite_syncguard import SyncGuard, SyncGuardEvents
from syncguard.reporting import terminal
from tests.cases.base import Loader
from tests.cases.loaders import ThreadReusesHostBuffer
from tests.harness import step_for


def idle_engine():
    return Engine(lambda engine, batch: batch)


def checked_iterations(engine, data, **run):
    checked = []
    engine.on(SyncGuardEvents.CHECK_COMPLETED)(lambda: checked.append(engine.state.iteration))
    engine.run(data, **run)
    return checked


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (Events.ITERATION_STARTED(every=4), [4, 8]),
        (Events.EPOCH_STARTED, [1, 6]),
        (Events.ITERATION_COMPLETED(once=2) | Events.ITERATION_STARTED(once=9), [3, 9]),
    ],
)
def test_event_is_the_schedule(event, expected):
    SyncGuard().attach(engine := idle_engine(), event)
    assert checked_iterations(engine, range(5), max_epochs=2) == expected


def test_detach_leaves_the_engine_as_it_was():
    engine, guard = idle_engine(), SyncGuard(every_n_steps=1)
    before = dict(vars(engine))
    assert guard.attach(engine).is_attached(engine)
    guard.detach(engine)
    guard.detach(engine)
    assert not guard.is_attached(engine)
    assert vars(engine) == before and not any(engine._event_handlers.values())
    engine.run(range(3))
    assert guard.report.checks == 0


def test_running_a_cell_twice_does_not_attach_twice():
    engine, first, second = idle_engine(), SyncGuard(every_n_steps=1), SyncGuard(every_n_steps=1)
    first.attach(engine)
    second.attach(engine)
    second.attach(engine)
    assert checked_iterations(engine, range(2)) == [1, 2]
    assert (first.is_attached(engine), first.report.checks, second.report.checks) == (False, 0, 2)


def test_finding_fires_an_event():
    case, seen = ThreadReusesHostBuffer(), []
    step = step_for(case)
    guard = SyncGuard(every_n_steps=4).attach(engine := Engine(lambda engine, batch: step(batch)))
    engine.on(SyncGuardEvents.FINDING)(lambda: seen.append(engine.state.syncguard_finding))
    engine.run(Loader(case, 24))
    assert seen == guard.report.findings and seen[0].step == seen[0].batch_index + 1


def test_error_in_a_handler_of_ours_is_the_users_own():
    guard = SyncGuard(every_n_steps=1).attach(engine := idle_engine())
    engine.on(SyncGuardEvents.CHECK_COMPLETED)(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.run(range(2))
    assert not guard.report._coverage.stood_down


def test_engine_that_swallows_errors_stays_guarded():
    engine, errors = Engine(lambda engine, batch: 1 / batch), []
    engine.on(Events.EXCEPTION_RAISED)(lambda engine, error: errors.append(type(error)))
    guard = SyncGuard(every_n_steps=1).attach(engine)
    engine.run([1, 0, 1, 1], max_epochs=2, epoch_length=2)
    assert (errors, guard.report.checks) == ([ZeroDivisionError], 3)


def test_state_fits_checkpoint(tmp_path):
    guard = SyncGuard(every_n_steps=1).attach(engine := idle_engine())
    saver = Checkpoint({"engine": engine, "guard": guard}, DiskSaver(tmp_path / "saved"))
    engine.add_event_handler(Events.EPOCH_COMPLETED, saver)
    engine.run(range(3))
    fresh = SyncGuard()
    saved = torch.load(saver.last_checkpoint, weights_only=True)
    Checkpoint.load_objects({"engine": idle_engine(), "guard": fresh}, saved)
    assert fresh.state_dict() == guard.state_dict() and saved["guard"]["checks"] == 3


def test_evaluator_over_a_generator_is_checked_and_summarised_once(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "SILENT_S", 600)  # a busy host makes any check slow
    evaluator = create_supervised_evaluator(torch.nn.Linear(2, 2))
    guard = SyncGuard().attach(evaluator)
    for _ in range(3):
        evaluator.run((torch.ones(2), torch.ones(2)) for _ in range(12))
    assert guard.report.checks == 3 and not guard.report.skipped
    assert capsys.readouterr().err.count("[syncguard]") == 1


def test_trainers_step_may_run_a_guarded_evaluator():
    total, evaluator = torch.zeros(()), idle_engine()
    trainer = Engine(lambda engine, batch: total.add_(evaluator.run([1, 2]).output))
    inner = SyncGuard(every_n_steps=1).attach(evaluator)
    SyncGuard(every_n_steps=1).attach(trainer)
    trainer.run(range(3))
    assert (total.item(), inner.report.checks) == (6, 6)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((print,), TypeError, "needs an Engine"),
        ((idle_engine(), 50), ValueError, "one of the engine's events"),
        ((idle_engine(), Events.EXCEPTION_RAISED), ValueError, "one of the engine's events"),
        ((idle_engine(), Events.EPOCH_STARTED), ValueError, "not both"),
        ((idle_engine(), None, "runs/"), TypeError, "logger must be"),
    ],
)
def test_bad_attach_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        SyncGuard(every_n_steps=2).attach(*arguments)


def test_assert_no_races_fails_when_the_step_cannot_be_checked():
    numbers = iter([1])
    with pytest.raises(AssertionError, match="an iterator"):
        syncguard.assert_no_races(lambda: next(numbers))


def test_replay_fires_no_handler_and_sees_its_own_copy_of_the_batch():
    fired, is_the_states = [], []

    def step(engine, batch):
        engine.fire_event("halfway")
        is_the_states.append(engine.state.batch is batch)

    engine = Engine(step)
    engine.register_events("halfway")
    engine.add_event_handler("halfway", lambda: fired.append(syncguard.is_replaying()))
    SyncGuard(every_n_steps=1, exclude=[fired, is_the_states]).attach(engine)
    engine.run(torch.ones(3, 2))
    assert fired == [False] * 3
    assert len(is_the_states) > 3 and all(is_the_states)
