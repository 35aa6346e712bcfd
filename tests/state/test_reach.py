"""What the step touches is restored or stops the check. What it does not touch does neither."""

import functools
import hashlib
import importlib
import itertools
import sys
import tracemalloc
from dataclasses import dataclass
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from ignite.engine import Engine
from lightning.pytorch.demos.boring_classes import BoringModel
from torch import nn
from torch.utils.data import DataLoader

import syncguard
from syncguard.base import stacks
from syncguard.state import host_memory
from syncguard.state.gates import Gates
from syncguard.state.snapshot import graph_from
from tests.harness import GUARDS, QUIET


@dataclass
class Sample:
    visits: int = 0


class Holder(nn.Module):
    def __init__(self, extra, use=lambda self: None):
        super().__init__()
        self.extra, self.use = extra, use

    def forward(self):
        self.use(self)

    def never_called(self):
        return next(self.extra)


def frame():
    import pandas

    return pandas.DataFrame({"seen": [0.0]})


UNSAVEABLE = [itertools.count, hashlib.md5, lambda: iter(DataLoader([1]))]
LARGE = [
    lambda: [Sample() for _ in range(1000)],
    lambda: {index: [index] for index in range(1000)},
    lambda: np.zeros(1 << 20),
    lambda: {"nested": (torch.zeros(1 << 20),)},
    frame,
]


@pytest.mark.parametrize("make", [*UNSAVEABLE, *LARGE])
def test_attribute_that_the_step_never_reads_is_not_walked(make):
    holder = Holder(make())
    walk, bare = graph_from({"step": holder}), graph_from({"step": Holder(None)})
    assert len(walk.holders) < len(bare.holders) + 50 and not (walk.tensors or walk.arrays)
    assert syncguard.check(holder).checks == 1
    assert "extra" not in vars(Holder)


def test_global_of_a_function_that_never_runs_and_an_unused_lazy_module_stop_no_check():
    counter = itertools.count()
    model = nn.ModuleDict({"used": nn.ReLU(), "unused": nn.LazyLinear(2)})

    def rarely():
        return next(counter)

    def step(rare):
        return rarely() if rare else model["used"](torch.ones(1))

    assert syncguard.check(step, False).checks == 1
    assert "an iterator" in next(iter(syncguard.check(step, True).skipped))
    assert next(counter) == 0


def visit(samples):
    samples[500].visits += 1


@pytest.mark.parametrize(
    "use",
    [
        lambda self: visit(self.extra),
        lambda self: visit(getattr(self, "".join(["ex", "tra"]))),
        lambda self: visit(vars(self)["extra"]),
        lambda self: visit(self.alias["samples"]),
    ],
)
def test_large_attribute_is_saved_just_before_the_step_reads_it(use):
    holder = Holder(LARGE[0](), use)
    holder.alias = {"samples": holder.extra}
    assert syncguard.check(holder).checks == 1
    assert holder.extra[500].visits == 0


def test_tensor_that_is_saved_late_is_restored_under_its_changed_alias():
    def use(self):
        self.first.add_(1)
        self.extra.add_(1)

    holder = Holder(torch.zeros(1 << 20), use)
    holder.first = holder.extra[:1]
    assert syncguard.check(holder).checks == 1
    assert not holder.extra.any()


def test_skip_names_the_attribute_and_exclude_is_the_way_out(capsys):
    holder = Holder(itertools.count(), Holder.never_called)
    assert syncguard.check(holder).checks == 0
    assert (
        "(step.extra). If a replay does it no harm, pass exclude=['step.extra']."
        in capsys.readouterr().err
    )
    for exclude in ("step.extra", holder.extra):
        assert syncguard.check(holder, exclude=[exclude]).checks == 1
    assert next(holder.extra) > 0


def test_excluded_module_is_not_saved():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    roots = {"model": model, "parameters": list(model.parameters())}
    names = [path for path, _ in graph_from(roots, exclude=[model[0]]).tensors]
    assert names == ["model.1.weight", "model.1.bias"]


def test_watch_reaches_through_large_attributes():
    holder = Holder(torch.zeros(1 << 20))
    assert [path for path, _ in graph_from({}, watch=[holder]).tensors] == ["watch[0].extra"]


class Curriculum(torch.utils.data.Dataset):
    level = 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.ones(32)


@pytest.mark.parametrize("framework", ["lightning", "ignite"])
def test_dataset_that_the_step_reaches_through_its_trainer_is_restored(framework):
    class Raising(BoringModel):
        def training_step(self, batch, batch_idx):
            self.trainer.train_dataloader.dataset.level += 1
            return super().training_step(batch, batch_idx)

    def step(engine, batch):
        engine.state.dataloader.dataset.level += 1

    loader, guard = DataLoader(Curriculum()), GUARDS[framework](every_n_steps=1)
    if framework == "lightning":
        trainer = pl.Trainer(
            accelerator="cpu", max_epochs=1, limit_val_batches=0, callbacks=guard, **QUIET
        )
        trainer.fit(Raising(), loader)
    else:
        guard.attach(engine := Engine(step))
        engine.run(loader)
    assert loader.dataset.level == guard.report.checks == 6


def test_length_of_a_loader_does_not_touch_its_data():
    loader = DataLoader([itertools.count() for _ in range(1000)])
    assert syncguard.check(lambda: len(loader)).checks == 1


LIBRARY = """
import torch
from . import counters
STEPS, SEEN = 0, []
class Base(torch.nn.Module):
    calls = 0
    def forward(self, amount):
        type(self).calls += amount
        return count(amount)
def count(amount):
    global STEPS
    STEPS += amount
    SEEN.append(amount)
    counters.total = getattr(counters, "total", 0) + amount
"""


@pytest.mark.parametrize("way", ["subclass", "partial", "helper"])
def test_globals_of_an_installed_package_are_restored(way, monkeypatch):
    (home := Path("site-packages", name := f"lab_{way}").absolute()).mkdir(parents=True)
    (home / "__init__.py").write_text(LIBRARY)
    (home / "counters.py").touch()
    monkeypatch.syspath_prepend(home.parent)
    lab = importlib.import_module(name)
    model = type("Experiment", (lab.Base,), {})()
    steps = {
        "subclass": lambda: model(1),
        "partial": functools.partial(lab.count, 1),
        "helper": lambda: lab.count(1),
    }
    with syncguard.Guard(every_n_steps=1) as guard:
        step = guard.wrap(steps[way])
        step(), step()
    assert guard.report.checks == lab.STEPS == len(lab.SEEN) == lab.counters.total == 2
    assert model.calls == 2 * (way == "subclass")
    del sys.modules[name]


def test_library_is_known_by_its_record_whatever_its_folder_is_called():
    (record := Path("deps/lab-1.0.dist-info/RECORD").absolute()).parent.mkdir(parents=True)
    record.write_text("lab/models.py,,\nsingle.py,,\nlab-1.0.dist-info/RECORD,,\n")
    names = ("lab/models.py", "single.py", "train.py")
    assert [stacks.library_of(str(record.parents[1] / each)) for each in names] == [
        "lab",
        "single",
        "",
    ]


def test_tables_that_the_step_reads_stop_nothing():
    import datasets
    import pyarrow

    rows = datasets.Dataset(pyarrow.table({"text": ["a", "b"]}), fingerprint="rows")
    labels = frame()
    report = syncguard.check(lambda: (rows[1]["text"], rows[:2], labels.iloc[0]["seen"]))
    assert (report.checks, report.skipped) == (1, {})


def test_what_a_replay_puts_in_a_closure_is_not_taken_for_state():
    def step():
        numbers = iter(range(3))
        return (lambda: next(numbers))()

    assert syncguard.check(step).checks == 1


def test_numpy_buffer_costs_one_copy():
    buffer = np.ones((64, 1 << 18), np.float32)
    syncguard.check(lambda: torch.ones(1))
    tracemalloc.start()
    report = syncguard.check(lambda: buffer[3].fill(0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.checks == 1 and buffer.all() and buffer.nbytes < peak < 1.3 * buffer.nbytes


def test_snapshot_without_room_names_its_largest_part(monkeypatch, capsys):
    monkeypatch.setattr(host_memory, "free_bytes", lambda root: [3 << 20])
    buffer = np.ones(2 << 20, np.uint8)
    assert "no room" in next(iter(syncguard.check(lambda: buffer.sum()).skipped))
    assert "exclude=['buffer']" in capsys.readouterr().err
    assert syncguard.check(lambda: buffer.sum(), exclude=["buffer"]).checks == 1


@pytest.mark.parametrize(
    ("group", "mount", "limit", "used"),
    [
        ("0::/job/task", "sys/fs/cgroup", "memory.max", "anon 100\nshmem 20\nfile 999"),
        (
            "4:cpu,memory:/job/task",
            "sys/fs/cgroup/memory",
            "memory.limit_in_bytes",
            "total_rss 100\ntotal_shmem 20",
        ),
    ],
)
def test_limit_of_an_enclosing_cgroup_counts(group, mount, limit, used):
    texts = {
        "proc/meminfo": "MemAvailable: 5 kB\nHugePages_Total: 0",
        "proc/self/cgroup": group,
        f"{mount}/job/{limit}": "1000",
        f"{mount}/job/memory.stat": used,
        f"{mount}/job/task/{limit}": "max",
        f"{mount}/job/task/memory.stat": used,
    }
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert list(host_memory.free_bytes(Path())) == [5120, 880]


class Tabled(nn.Identity):
    def __init__(self):
        super().__init__()
        self.table = list(range(300))

    def forward(self, values):
        self.table[0] += 1
        return values


def test_each_of_many_parked_tables_is_reviewed_only_when_its_gate_opens(monkeypatch):
    reviews, gates_of = [], Gates._gates_of
    monkeypatch.setattr(Gates, "_gates_of", lambda *args: reviews.append(0) or gates_of(*args))
    model = nn.Sequential(*(Tabled() for _ in range(50)))
    assert syncguard.check(model, torch.ones(1)).checks == 1
    assert [layer.table[0] for layer in model] == [0] * 50 and 100 <= len(reviews) < 200


def test_paths_into_a_long_chain_stay_short():
    chain = Holder(torch.ones(1))
    for _ in range(2000):
        chain = Holder(chain)
    ((path, _),) = graph_from({"step": chain}).tensors
    assert path.startswith("step.extra") and len(path) < 500
