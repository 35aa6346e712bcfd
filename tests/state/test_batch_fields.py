"""A batch's fields have the same paths wherever the guard names them."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from syncguard.cuda.readings import Readings
from syncguard.retry import saved_batch
from syncguard.runtime import digests


@dataclass
class Pair:
    image: np.ndarray
    label: int


def test_paths_are_the_same_in_the_journal_and_before_and_after_saving():
    batch = {"ids": [torch.ones(2)], 3.5: Pair(np.ones(2), 1), "names": [*"abcdefghij"]}
    paths = ["batch['ids'][0]", "batch['3.5']['image']"]
    assert [*dict(saved_batch.fields(batch))] == paths
    assert [*dict(saved_batch.fields(saved_batch.plain(batch)))] == paths
    assert [*digests.of_batch(batch, Readings())] == [*paths, "batch['names']"]


def test_objects_that_refer_to_one_another_are_walked_once():
    nodes = [SimpleNamespace(values=torch.ones(1)) for _ in range(12)]
    for node in nodes:
        node.others = [other for other in nodes if other is not node]
    for batch in (nodes, saved_batch.plain(nodes)):
        assert len([*saved_batch.fields(batch)]) == len(nodes)
