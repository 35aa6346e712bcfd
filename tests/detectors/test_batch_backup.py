"""The batch that a crash report shows must be the one that the step got."""

from collections import UserDict

import pytest
import torch

from syncguard.detectors.crashes.batch_backup import BatchBackups

SHORT_S, LONG_S = 0.001, 0.05


def fresh():
    return {"labels": torch.arange(4), "names": ["a", "b"]}


def after_many_steps(make, step, step_seconds=SHORT_S):
    backups = BatchBackups(torch.device("cpu"))
    for _ in range(40):
        kept = backups.keep(batch := make(), "train", step_seconds, False)
        backups.hold(kept)
        step(batch)
        backups.release(kept)
    return backups


def test_short_step_stops_copying_batches_that_nothing_changes():
    backups, batch = after_many_steps(fresh, len), fresh()
    kept = backups.keep(batch, "train", SHORT_S, False)
    assert kept.batch is batch and kept.size == batch["labels"].nbytes
    assert backups.keep(batch, "validate", SHORT_S, False).batch is not batch
    assert backups.keep(batch, "train", LONG_S, False).batch is not batch


@pytest.mark.parametrize("container", [dict, UserDict])
@pytest.mark.parametrize(
    "change",
    [
        lambda batch: batch["labels"].numpy().fill(9),
        lambda batch: batch.update(labels=batch["labels"] + 1),
        lambda batch: batch.pop("names"),
    ],
    ids=["refilled", "replaced", "removed"],
)
def test_batch_that_changes_after_it_arrives_is_always_copied(container, change):
    backups, batch = after_many_steps(lambda: container(fresh()), change), container(fresh())
    kept = backups.keep(batch, "train", SHORT_S, False)
    change(batch)
    assert kept.batch["labels"].tolist() == [0, 1, 2, 3] and kept.batch["names"] == ["a", "b"]
