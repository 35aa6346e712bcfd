"""Real loaders, whose dataset gives each sample its own index as its value."""

import pytest
import torch
from torch.utils import data

from syncguard.runtime.recent.samples import tracker
from tests.harness import digest, generator_states, seed

VALUES = data.TensorDataset(torch.arange(64), torch.zeros(64))
LOADERS = {
    "shuffled": lambda **more: data.DataLoader(VALUES, 8, shuffle=True, **more),
    "distributed": lambda **more: data.DataLoader(
        VALUES, 5, sampler=data.DistributedSampler(VALUES, 3, 1), **more
    ),
    "batch sampler": lambda **more: data.DataLoader(
        VALUES, batch_sampler=data.BatchSampler(data.RandomSampler(VALUES), 7, False), **more
    ),
    "weighted": lambda **more: data.DataLoader(
        VALUES, 8, sampler=data.WeightedRandomSampler([1] * 64, 40), **more
    ),
}


@pytest.fixture(autouse=True)
def _listening(request):
    tracker.join(request)
    yield
    tracker.leave(request)


def ahead(loader):
    """As a prefetcher does."""
    waiting = None
    for batch in loader:
        if waiting is not None:
            yield waiting
        waiting = batch
    yield waiting


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_indices_are_the_batchs_and_nothing_changes(name, workers, request):
    def epochs(claims):
        seed()
        loader, seen = LOADERS[name](**workers), []
        for wrapper in (iter, ahead):
            for batch in wrapper(loader):
                seen.append(batch[0].tolist())
                assert not claims or list(tracker.claim(batch).indices) == seen[-1]
        return seen, digest(generator_states())

    listened = epochs(True)
    tracker.leave(request)
    assert listened == epochs(False)


def test_copied_batch_is_known_unless_the_loader_may_be_ahead():
    for batch in LOADERS["shuffled"]():
        samples = tracker.claim([each.clone() for each in batch])
        assert samples.indices == batch[0].tolist() and not samples.is_in_order
    assert not any(tracker.claim([t.clone() for t in b]) for b in ahead(LOADERS["shuffled"]()))


def test_row_is_a_sample_only_where_the_order_is_known():
    def reversing(items):
        return data.default_collate(items[::-1])

    subset = data.Subset(VALUES, range(10, 30))
    plain, turned = (
        tracker.claim(next(iterator)).evidence([1], 4)
        for iterator in [iter(data.DataLoader(subset, 4, collate_fn=f)) for f in (None, reversing)]
    )
    assert plain["sample"] == "dataset index 1 (under the Subset: 11), in row 1"
    assert turned["dataset_indices"] == [0, 1, 2, 3] and "if row 1 is in" in turned["sample"]


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(12))


@pytest.mark.parametrize("workers", [0, 2])
def test_iterable_dataset_gets_the_batchs_position(workers):
    said = [
        tracker.claim(b).evidence([], 4) for b in data.DataLoader(Stream(), 4, num_workers=workers)
    ]
    assert said[2] == {"sample": "batch 2 of an iterable dataset"}


def test_batches_that_come_out_of_order_get_no_indices():
    loader = LOADERS["shuffled"](num_workers=2, in_order=False)
    assert not any(map(tracker.claim, loader))


class Sorting(data.TensorDataset):
    """It reads a batch's rows in increasing order, as HDF5 requires."""

    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


@pytest.mark.parametrize("kind", [data.TensorDataset, Sorting])
@pytest.mark.parametrize("wrap", [lambda whole: whole, lambda whole: data.Subset(whole, range(8))])
def test_rows_of_a_dataset_that_fetches_whole_batches_may_be_in_any_order(kind, wrap):
    batch = next(iter(data.DataLoader(wrap(kind(torch.arange(8))), 4, shuffle=True)))
    assert tracker.claim(batch).is_in_order == (kind is not Sorting)
