"""The batch that a crash report shows must be the one that the step got."""

import os
import time
from collections import UserDict, deque

import pytest
import torch

import syncguard
from syncguard.retry import saved_batch
from syncguard.runtime.recent.batch_backup import BatchBackups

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


def shared_files():
    with os.scandir("/proc/self/fd") as entries:
        return sum(os.path.realpath(each).startswith("/dev/shm/torch_") for each in entries)


def wait_for_shared_files(count):
    """A background copy lets go of its source a moment after it is given up."""
    deadline = time.monotonic() + 10
    while shared_files() > count:
        assert time.monotonic() < deadline
        time.sleep(0.001)


class Plain:
    def __init__(self, inputs):
        self.inputs = inputs


class Slotted:
    __slots__ = ("inputs",)
    __init__ = Plain.__init__


class Closing(Plain):
    def __del__(self):
        pass


SHAPES = {
    "tuple": lambda inputs: (inputs, 3),
    "array": lambda inputs: {"inputs": inputs.numpy()[1:]},
    "object": Plain,
    "slots": Slotted,
    "finalizer": Closing,
    "deque": lambda inputs: deque([inputs]),
    "long list": lambda inputs: [None] * 70 + [inputs],
    "sparse": lambda inputs: torch.sparse_coo_tensor(
        torch.zeros(1, 4, dtype=int), inputs[:4], (2,), check_invariants=False
    ),
}


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("size", [8, 1 << 15, 1 << 19])
def test_kept_batch_holds_no_shared_memory(name, size):
    before, backups = shared_files(), BatchBackups(torch.device("cpu"))
    kept = [
        backups.keep(SHAPES[name](torch.ones(size).share_memory_()), "train", SHORT_S, False)
        for _ in range(3)
    ]
    wait_for_shared_files(before)
    assert all(kept) == (name != "finalizer")


@pytest.mark.parametrize(("step_seconds", "is_kept"), [(LONG_S, True), (1e-5, False)])
def test_large_shared_field_is_copied_if_the_step_is_long_enough(step_seconds, is_kept):
    images = torch.rand(8, 3, 128, 128).to(memory_format=torch.channels_last).share_memory_()
    kept = BatchBackups(torch.device("cpu")).keep(images, "train", step_seconds, False)
    saved = saved_batch.plain(kept.batch)
    assert torch.equal(saved, images) if is_kept else saved == "<torch.float32 in shared memory>"


@pytest.mark.parametrize("width", [4, 1 << 16])
def test_guarded_loop_holds_none_of_a_loaders_descriptors(width):
    """A short step has stopped copying its batches by the time that the loader starts."""
    model, before = torch.nn.Linear(width, 1), shared_files()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def step(batch):
        model(batch[0]).mean().backward()
        optimizer.step()

    data = torch.utils.data.TensorDataset(torch.ones(1, width).expand(96, -1), torch.arange(96))
    with syncguard.Guard() as guard:
        guarded = guard.wrap(step)
        for _ in range(40):
            guarded(data[:2])
        for batch in torch.utils.data.DataLoader(data, 8, num_workers=1):
            guarded(batch)
            wait_for_shared_files(before + len(batch))


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


def test_dict_that_is_its_own_attributes_stays_so_in_each_copy():
    batch = AttributeDict(inputs=torch.ones(2))
    kept = BatchBackups(torch.device("cpu")).keep(batch, "train", LONG_S, False).batch
    assert kept.inputs is kept["inputs"] is not batch.inputs
    assert syncguard.check(lambda batch: batch.inputs + batch["inputs"], batch).checks == 1
