"""The host copy of the weights, from which a retry starts."""

import pytest
import torch

from syncguard.runtime.recent import weight_backup
from syncguard.state import host_memory
from syncguard.state.snapshot import graph_from
from tests.harness import DEVICES

pytestmark = pytest.mark.parametrize("device", DEVICES)


def test_copy_is_refilled_in_place(device):
    base = torch.arange(12.0, device=device)
    tensors = [torch.nn.Parameter(base), base.view(3, 4).T, base[:1].expand(5), base[::2]]
    kept = weight_backup.WeightBackup()
    kept.copy(tensors, 0)
    first = [kept.values_of(each) for each in tensors]
    base.add_(1)
    assert first[0][0] == 0
    with torch.inference_mode():
        kept.copy(tensors, 7)
    for tensor, copy in zip(tensors, first, strict=True):
        assert kept.values_of(tensor) is copy and copy.tolist() == tensor.tolist()
    assert kept.taken_at == 7


def test_refill_takes_finite_tensors_and_passes_over_an_empty_shard(device):
    base = torch.zeros(4, device=device)
    empty, good, bad = tensors = [base[:0], base[:2], base[2:]]
    kept = weight_backup.WeightBackup()
    kept.copy(tensors, 0)
    good.fill_(1)
    bad.fill_(torch.nan)
    kept.refill_finite(tensors, 5)
    assert [kept.values_of(each).tolist() for each in (empty, good, bad)] == [[], [1, 1], [0, 0]]


def test_copy_knows_where_its_weights_are(device):
    kept = weight_backup.WeightBackup()
    kept.refresh(graph_from({"model": torch.nn.Linear(2, 2).to(device)}), 0)
    assert kept.is_of_cpu_weights == (device == "cpu")


def test_tensor_that_is_gone_or_beyond_the_cap_has_no_copy(device, monkeypatch):
    monkeypatch.setattr(weight_backup, "MAX_WEIGHT_BYTES", 100)
    gone, small, large = (torch.ones(size, device=device) for size in (2, 4, 25))
    kept = weight_backup.WeightBackup()
    kept.copy([gone, small], 0)
    kept.copy([large, small], 1)
    assert [kept.values_of(each) is None for each in (gone, small, large)] == [True, False, True]


def test_only_new_copies_need_room(device, monkeypatch):
    old, new = (torch.ones(4, device=device) for _ in range(2))
    kept = weight_backup.WeightBackup()
    kept.copy([old], 0)
    monkeypatch.setattr(host_memory, "has_room", lambda size: not size)
    kept.copy([old], 1)
    assert kept.taken_at == 1
    kept.copy([old, new], 2)
    assert kept.values_of(old) is None and kept.values_of(new) is None


def test_module_whose_name_begins_with_batch_is_kept(device):
    model, kept = torch.nn.Linear(2, 2).to(device), weight_backup.WeightBackup()
    kept.refresh(graph_from({"batch_encoder": model}), 0)
    assert kept.values_of(model.weight) is not None
