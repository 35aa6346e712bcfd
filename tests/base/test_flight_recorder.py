"""Torch's Flight Recorder is on under every supported torch, and its entries are read rightly."""

import os

import torch

from syncguard.base import torch_private


def test_it_is_turned_on_where_torch_leaves_it_off_and_the_user_has_not_chosen(monkeypatch):
    variable = torch_private.FLIGHT_RECORDER_VARIABLE
    assert os.environ.get(variable) == ("2000" if torch.__version__ < "2.11" else None)
    monkeypatch.setenv(variable, "0")
    torch_private.turn_on_flight_recorder()
    assert os.environ[variable] == "0" and torch_private.nccl_history() is None


def entry(number, operator, is_done):
    names = {"process_group": ("0", "default"), "profiling_name": f"nccl:{operator}"}
    rest = {"input_sizes": [], "input_dtypes": [], "frames": [], "time_created_ns": 0}
    state = {"retired": is_done, "state": "scheduled", "is_p2p": False}
    return {"collective_seq_id": number, **names, **rest, **state}


def test_entry_inside_a_coalesced_launch_ends_with_that_launch():
    entries = [
        entry(1, "broadcast", False),
        entry(1, "coalesced", True),
        entry(2, "barrier", False),
    ]
    records = torch_private.records_in("nccl", entries)
    assert [(each.number, each.is_done) for each in records] == [(1, True), (2, False)]
