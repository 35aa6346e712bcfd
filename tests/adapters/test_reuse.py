"""Guards that are reused, subclassed, copied and told to stop."""

import copy
import pickle
import time

import lightning.pytorch as pl
import pytest
import torch
from ignite.engine import Engine, Events
from lightning.pytorch.demos.boring_classes import BoringModel

import syncguard
from lightning_syncguard import SyncGuard
from tests.cases.base import Loader
from tests.cases.loaders import ThreadReusesHostBuffer
from tests.harness import GUARDS, QUIET, Module, bugs


def trainer_with(guard, **options):
    return pl.Trainer(accelerator="cpu", callbacks=guard, **QUIET, **options)


def test_each_fit_of_a_reused_guard_gets_its_early_checks(capsys):
    guard, model = SyncGuard(), BoringModel()
    for fold, each in enumerate((model, model, BoringModel()), 1):
        trainer_with(guard, max_steps=12, limit_val_batches=0).fit(each)
        assert guard.report.checks == 3 * fold and "[syncguard]" in capsys.readouterr().err


def test_subclass_may_call_every_hook_of_its_base():
    class Counting(SyncGuard):
        calls = 0

        def on_train_batch_end(self, *args):
            self.calls += super().on_train_batch_end(*args) is None

        def on_after_backward(self, *args):
            self.calls += super().on_after_backward(*args) is None

    trainer_with(guard := Counting(), max_steps=3, limit_val_batches=0).fit(BoringModel())
    assert (guard.calls, guard.report.checks) == (6, 1)


class Data(pl.LightningDataModule):
    def collate(self, rows):
        return torch.stack(rows)

    def train_dataloader(self):
        options = {"num_workers": 1, "multiprocessing_context": "spawn"}
        return torch.utils.data.DataLoader(torch.ones(4, 32), collate_fn=self.collate, **options)


def test_guarded_trainer_can_be_sent_to_spawned_workers():
    trainer = trainer_with(SyncGuard(), max_epochs=1, limit_val_batches=0)
    trainer.fit(BoringModel(), Data())
    assert trainer.global_step == 4


def doubling(engine, batch):
    return 2 * batch


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_copy_of_an_engine_runs_unguarded(clone):
    engine = Engine(doubling)
    guard = GUARDS["ignite"]().attach(engine, Events.ITERATION_STARTED)
    engine.run([1, 2])
    copied = clone(engine)
    assert copied.run([3], max_epochs=1).output == 6
    assert guard.report.checks == 2 and not guard.is_attached(copied)


def test_stop_does_not_wait_for_min_epochs():
    case, guard = ThreadReusesHostBuffer(), SyncGuard(every_n_steps=4, on_finding="stop")
    trainer = trainer_with(guard, min_epochs=3, min_steps=90, max_epochs=4)
    trainer.fit(Module(case), Loader(case, 40))
    assert trainer.global_step == bugs(guard.report)[0].batch_index + 1 < 40
    assert (trainer.min_epochs, trainer.min_steps) == (3, 90)


def test_assert_no_races_says_when_it_is_switched_off(monkeypatch):
    monkeypatch.setenv("SYNCGUARD", "0")
    with pytest.warns(UserWarning, match="checked nothing"):
        syncguard.assert_no_races(int)


def test_slow_code_between_the_steps_of_a_plain_loop_is_no_hang():
    with syncguard.Guard(every_n_steps=100, hang_timeout_s=0.5) as guard:
        step = guard.wrap(abs)
        for batch in range(2):
            step(batch)
            for _ in torch.utils.data.DataLoader(range(20), collate_fn=lambda _: time.sleep(0.05)):
                pass
    assert not guard.report.findings
