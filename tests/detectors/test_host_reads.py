"""Reads of a download that call no operator: `tolist()`, pickling, `torch.save` and NumPy."""

import contextlib
import copy
import io
import pickle
import sys

import lightning.pytorch as pl
import numpy as np
import pytest
import torch

import lightning_syncguard
from syncguard.cuda.driver_calls import Kind
from syncguard.detectors.recordings import host_reads, view_uses
from tests.cases.base import Loader
from tests.cases.outside_the_step import Pinned, fit
from tests.harness import Module, bugs, lines_of, marked_lines
from tests.variants import each

READS = {
    "tolist": lambda host: host.tolist(),
    "pickle": lambda host: pickle.dumps({"loss": host}),
    "torch.save": lambda host: torch.save({"loss": host}, io.BytesIO()),
    "numpy": lambda host: float(host.numpy().sum()),
    "asarray": lambda host: float(np.asarray(host).sum()),
}


@pytest.fixture
def noted(monkeypatch):
    """What the wrapped methods would tell the recorder of, were their tensors pinned."""
    kinds = []
    monkeypatch.setattr(
        host_reads,
        "note",
        lambda tensor, kind, is_sure=True: (
            torch.is_tensor(tensor) and kinds.append((kind, is_sure))
        ),
    )
    with contextlib.closing(host_reads.HostReads()):
        yield kinds


@pytest.mark.parametrize("name", READS)
def test_each_way_to_read_is_noted_once(noted, name):
    READS[name](torch.ones(3))
    assert noted == [(Kind.HOST_VIEW if name in ("numpy", "asarray") else Kind.HOST_READ, True)]


def test_shallow_copy_is_no_read(noted):
    assert copy.copy(torch.ones(3)).shape == (3,) and not noted


def test_methods_give_what_they_gave_and_are_put_back():
    class Table(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return handled[function]

    handled, before = {torch.Tensor.tolist: "its own"}, dict(vars(torch.Tensor))
    ones, first, second = torch.ones(2), host_reads.HostReads(), host_reads.HostReads()
    first.close()
    assert pickle.loads(pickle.dumps(ones)).tolist() == ones.numpy(force=True).tolist() == [1, 1]
    assert Table(2).tolist() == "its own"
    assert pickle.loads(pickle.dumps(torch.Tensor.tolist))(ones) == [1, 1]
    second.close()
    assert vars(torch.Tensor) == before


def in_a_chain(make, logs):
    make().real  # noqa: B018


def on_every_path(make, logs):
    view = make() if logs is not None else None
    if logs:
        print(end="")
    return view.real


def through_a_helper(make, logs):
    view = (lambda: make())()
    for _ in range(2):
        logs = not logs
    return abs(view)


def only_when_logging(make, logs):
    view = make()
    if logs:
        return view.real


def only_in_some_turns(make, logs):
    for number in range(2):
        view = make()
        if number == logs:
            abs(view)


def only_for_its_shape(make, logs):
    view = make()
    return view.shape


@pytest.mark.parametrize(
    ("function", "is_sure"),
    [
        *((each, True) for each in (in_a_chain, on_every_path, through_a_helper)),
        *((each, False) for each in (only_when_logging, only_in_some_turns, only_for_its_shape)),
    ],
)
def test_view_counts_as_read_only_if_every_path_uses_it(function, is_sure):
    answers = set()

    def make():
        answers.add(view_uses.is_sure_to_use(sys._getframe(1)))
        return np.ones(1)

    for _ in range(100):  # the interpreter specializes code that runs often
        function(make, False)
    assert answers == {is_sure}


def hook_reads(read, fixed):
    class Note(pl.Callback):
        def on_train_batch_end(self, trainer, module, output, *_):
            host = output["loss"].detach().to("cpu", non_blocking=True)  # culprit
            early_view = host.numpy() if fixed else None
            if fixed:
                torch.cuda.current_stream().synchronize()
                float(early_view)
            read(host)  # culprit

    case, guard = Pinned(), lightning_syncguard.SyncGuard()
    fit(guard, Module(case), Loader(case, 8), [Note()])
    return guard.report


@pytest.mark.gpu
@each("name", READS, quick=("tolist", "torch.save", "numpy"))
def test_early_read_in_a_hook_is_located(name):
    (finding,) = bugs(hook_reads(READS[name], fixed=False))
    assert finding.kind == "early-host-read" and marked_lines(hook_reads) <= lines_of(finding)
    twin = hook_reads(READS[name], fixed=True)
    assert not bugs(twin) and twin._coverage.watched and not twin._coverage.suspects
