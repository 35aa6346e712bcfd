"""A capsule holds the step, its weights and its batch, and not the data set."""

import os
import pickle

import numpy as np
import pytest
import torch

from syncguard.retry import capsule, saved_batch
from tests.retries import write_capsule

SIZE = 4 << 20


@pytest.fixture(autouse=True)
def _small_cap(monkeypatch):
    monkeypatch.setattr(capsule, "MAX_OTHER_BYTES", SIZE // 2)
    monkeypatch.setattr("sys.argv", ["train.py"])  # which loading sets


def reloaded(reached, batch=None):
    path = write_capsule(reached, batch)
    contents, _ = capsule.load(path, torch.device("cpu"))
    return contents, path.stat().st_size, capsule.read_header(path)["zeroed"]


VIEWS = {
    "memmap": lambda: np.memmap("tokens", np.int32, "r"),
    "reversed slice": lambda: np.asarray(np.memmap("tokens", np.int32, offset=8192))[:9:-2],
    "from_numpy": lambda: torch.from_numpy(np.memmap("tokens", np.int32))[5:],
    "from_file": lambda: torch.from_file("tokens", True, SIZE // 4).view(1024, -1).T,
}


@pytest.mark.parametrize("name", VIEWS)
def test_mapped_file_is_named_and_not_copied(name):
    np.arange(SIZE // 4, dtype=np.int32).tofile("tokens")
    contents, size, zeroed = reloaded(tokens := VIEWS[name]())
    assert type(contents.run) is type(tokens) and (contents.run == tokens).all()
    assert size < 1 << 16 and not zeroed


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_data_set_in_memory_becomes_zeros_and_its_batch_stays(ones):
    data = ones(SIZE)
    contents, size, zeroed = reloaded(data, data[:8])
    assert contents.run.shape == data.shape and not contents.run.any() and contents.batch.all()
    assert size < 1 << 16 and zeroed == 1


def test_weights_and_batches_do_not_count_towards_the_cap():
    model, batch = torch.nn.Linear(1024, 1024), {"x": torch.rand(SIZE), "y": np.ones(SIZE, "u1")}
    contents, _, zeroed = reloaded(model, batch)
    assert torch.equal(contents.run.weight, model.weight) and not zeroed
    assert torch.equal(contents.batch["x"], batch["x"]) and contents.batch["y"].all()


def test_capsule_beyond_its_cap_is_refused_and_leaves_no_file():
    with pytest.raises(pickle.PicklingError, match="over 2 MiB besides its weights"):
        write_capsule([str(each) * 1000 for each in range(2000)], None)
    assert not os.listdir("crash-0")


def test_mapped_file_that_a_step_is_given_is_not_saved_as_its_batch():
    tokens = np.memmap("tokens", np.uint8, "w+", shape=32 << 20)
    whole, part = saved_batch.plain((tokens, tokens[:4]))
    assert whole == "<memmap of shape (33554432,)>" and part.tolist() == [0] * 4
