"""A check changes nothing that a step can reach."""

import array
import contextvars
import ctypes
import functools
import hashlib
import io
import itertools
import queue
import random
import sqlite3
import tempfile
import threading
import time
import weakref
from collections import OrderedDict, UserDict, defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, RandomSampler
from torch.utils.tensorboard import SummaryWriter

import syncguard
from syncguard.base.patching import no_collections
from syncguard.state.batch import BatchCopy
from syncguard.state.placement import Placer
from syncguard.state.snapshot import Snapshot, graph_from
from tests.harness import DEVICES, digest, generator_states, seed

WIDTH = 4


class Slotted:
    __slots__ = ("count", "later")


@dataclass
class Stats:
    rows: list = field(default_factory=list)


# Each habit makes some state, and returns a function that uses it and one that reads it.
def counter_in_closure():
    count = 0

    def use(x):
        nonlocal count
        count += 1
        return x * (1 + count / 10)

    return use, lambda: count


def containers():
    held = deque(maxlen=2), defaultdict(list), OrderedDict(a=1, b=2), set(), UserDict(), Stats()

    def use(x):
        held[0].append(x.detach())
        held[1][len(held[3]) % 2].append(x.sum().item())
        held[2].move_to_end(next(iter(held[2])))
        held[3].add(len(held[3]))
        held[4][len(held[4])] = 1
        held[5].rows.insert(0, len(held[3]))
        return x + held[0][0].mean()

    return use, lambda: (list(held[0]), *held[1:3], len(held[3]), dict(held[4]), held[5].rows)


def slots_and_class_attributes():
    class Shared:
        total = 0

    slotted = Slotted()
    slotted.count = 0

    def use(x):
        slotted.count += 1 + hasattr(slotted, "later")
        slotted.later = Shared.total = Shared.total + slotted.count
        return x + Shared.total / 100

    return use, lambda: (slotted.count, Shared.total)


def aliased_strided_views():
    base = torch.zeros(WIDTH, 6)
    column, transposed, shared = base[:, 1], base.T[::2], base.numpy()

    def use(x):
        column.add_(x.detach().mean(0).cpu())
        transposed.add_(1)
        shared[0, 5] += 1
        return x + base.sum().item() / 100

    return use, lambda: (base, column.stride(), transposed.data_ptr() == base.data_ptr())


def views_of_a_flat_parameter():
    """Autograd refuses to describe such views once their base has changed, as under FSDP1."""
    flat = nn.Parameter(torch.ones(2 * WIDTH))
    held = {}

    def use(x):
        held["views"] = flat.split(WIDTH)
        x = x + held["views"][0]
        with torch.no_grad():
            flat.add_(0.5)
        return x

    return use, lambda: flat


def rebound_and_resized():
    grown, swapped = torch.zeros(1), torch.zeros(2)

    def use(x):
        grown.resize_(len(grown) + 1)[-1] = len(grown)
        swapped.data = swapped.data.double() + 1
        return x + grown.sum().item() / 100

    return use, lambda: (grown, swapped)


def every_generator():
    own = torch.Generator().manual_seed(1), random.Random(1), np.random.default_rng(1)
    legacy = np.random.RandomState(1)

    def use(x):
        draws = torch.rand(1, generator=own[0]).item(), own[1].gauss(0, 1), own[2].random()
        return x + sum(draws) + legacy.randn() + random.random() + np.random.rand()

    return use, lambda: (own[0].get_state(), own[1].random(), own[2].random(), legacy.rand())


def buffers_of_bytes():
    raw, numbers, objects = bytearray(1), array.array("d"), np.empty(1, dtype=object)
    objects[0] = []

    def use(x):
        raw[0] += 1
        numbers.append(raw[0])
        objects[0].append(1)
        return x

    return use, lambda: (bytes(raw), list(numbers), objects[0])


def hook_added_in_the_step():
    gain = nn.Parameter(torch.ones(()))

    def use(x):
        gain.register_hook(lambda gradient: gradient * 2)
        return x * gain

    return use, lambda: gain.grad


def history_kept_in_place():
    gain, total = nn.Parameter(torch.ones(())), torch.zeros(())

    def use(x):
        total.add_((gain * x.detach().mean().item()).square())
        return x

    def read():
        return total.detach(), torch.autograd.grad(total, gain)

    return use, read


def sparse_gradients():
    table = nn.Embedding(5, WIDTH, sparse=True)
    return lambda x: x + table(torch.tensor(1)).to(x.device), lambda: table.weight.grad


def cached_draw_behind_a_weak_reference():
    stats = Stats()
    proxy = weakref.proxy(stats)

    @functools.cache
    def projection():
        return torch.randn(WIDTH)

    def use(x, local=threading.local()):  # noqa: B008
        local.calls = getattr(local, "calls", 0) + 1
        proxy.rows.append(local.calls)
        return x + projection().to(x.device)

    return use, lambda: stats.rows


def set_that_is_popped():
    left = set(range(0, 2000, 7))
    for each in range(0, 1000, 21):
        left.discard(each)

    def use(x):
        left.update(range(3000 + len(left), 3100 + len(left)))
        return x + left.pop() / 1000

    return use, lambda: list(left)


def context_variable_and_text():
    variable, text, count = (
        contextvars.ContextVar("count", default=0),
        io.StringIO(),
        ctypes.c_int(),
    )

    def use(x):
        variable.set(variable.get() + 1)
        print(variable.get(), file=text)
        count.value += 1
        return x

    return use, lambda: (variable.get(), text.getvalue(), count.value)


def packed_tensors():
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    quantized = torch.quantize_per_tensor(torch.ones(1), 0.1, 0, torch.qint8)
    rows, pairs = torch.eye(5).to_sparse_csr(), torch.eye(5).to_sparse()

    def use(x):
        nested.mul_(2)
        scale = quantized.q_scale() * 1.1
        quantized.copy_(
            torch.quantize_per_tensor(quantized.dequantize() * 2, scale, 0, torch.qint8)
        )
        rows.add_(torch.eye(5).roll(rows.values().numel() // 5, 0).to_sparse_csr())
        pairs.values().add_(1)
        return x

    return use, lambda: (nested.unbind(), quantized.dequantize(), rows.to_dense(), pairs)


def parametrized_in_the_step():
    layer, calls = nn.Linear(WIDTH, WIDTH), []

    def use(x):
        calls.append(1)
        if len(calls) == 2:
            nn.utils.parametrizations.spectral_norm(layer)
        if len(calls) == 3:
            nn.utils.parametrize.register_parametrization(layer, "bias", nn.Tanh())
        if len(calls) == 4:
            nn.utils.parametrize.remove_parametrizations(layer, "weight")
        return layer(x)

    return use, layer.state_dict


def sampler_with_a_generator():
    rows = range(99)
    sampler = RandomSampler(rows, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(rows, sampler=sampler)
    return lambda x: x + next(iter(loader)) / 99, sampler.generator.get_state


def switch_that_stays_flipped():
    torch.backends.cudnn.benchmark, seen = False, []

    def use(x):
        seen.append(torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = not seen[-1]
        return x

    return use, lambda: seen


def rows_in_a_file():
    path = Path(tempfile.mkdtemp(dir="."), "rows")

    def use(x):
        with path.open("a") as file:
            print(x.sum().item(), file=file)
        return x

    return use, path.read_text


def thread_that_fills_a_buffer():
    rows = []
    thread = threading.Thread(
        target=lambda: [(time.sleep(0.002), rows.append(n)) for n in range(40)]
    )
    thread.start()
    return lambda x: x + 0 * len(rows), lambda: (thread.join(), rows)


def masked_array():
    values = np.ma.masked_array(np.arange(9.0), np.zeros(9, bool))

    def use(x):
        values[values.argmax()] = np.ma.masked
        return x

    return use, values.count


def frame_that_gains_columns():
    import pandas

    frame = pandas.DataFrame({"seen": [0.0, 0.0], "name": ["cat", "dog"]})

    def use(x):
        frame.loc[frame["name"] == "cat", "seen"] += 1
        frame[f"column {frame.shape[1]}"] = frame["seen"] * 2
        frame.loc[len(frame)] = frame.loc[0]
        return x

    return use, frame.to_dict


def bounded_cache_of_masks():
    mask, calls = functools.lru_cache(2)(lambda size: torch.ones(size)), []
    return lambda x: (calls.append(1), x + mask(len(calls)).add_(1).sum())[1], lambda: mask(4)


def attributes_of_subclasses():
    kinds = (random.Random, bytearray, tuple)
    counting = [type("Counting", (kind,), {"calls": 0})() for kind in kinds]

    def use(x):
        for each in counting:
            each.calls += 1
        return x

    return use, lambda: [each.calls for each in counting]


# With these, a step cannot be replayed.
def set_with_gaps():
    window = set(range(0, 400, 8))
    window -= set(range(0, 300, 8))

    def use(x):
        nonlocal window
        window |= {max(window) + 8}
        return x

    return use, lambda: list(window)


def spawned_generators():
    parent = np.random.default_rng(0)
    return lambda x: x + parent.spawn(1)[0].random(), parent.random


def numbering_of_names():
    numbers = defaultdict(itertools.count().__next__)
    return lambda x: x + numbers[len(numbers)], lambda: dict(numbers)


def running_hash():
    running = hashlib.md5()
    return lambda x: (running.update(b"row"), x)[1], running.hexdigest


def bounded_cache_of_draws():
    draw, calls = functools.lru_cache(2)(lambda _: torch.randn(WIDTH)), []
    return lambda x: (calls.append(1), x + draw(len(calls) // 2))[1], lambda: draw(1)


def rows_in_a_database():
    database = sqlite3.connect(":memory:")
    database.execute("create table rows (total)")

    def use(x):
        database.execute("insert into rows values (?)", [x.sum().item()])
        return x

    return use, lambda: database.execute("select * from rows").fetchall()


def worker_that_answers():
    questions, answers = queue.Queue(), queue.Queue()
    thread = threading.Thread(target=lambda: [answers.put(n + questions.get()) for n in range(4)])
    thread.start()
    return lambda x: (questions.put(1), x + answers.get())[1], thread.join


UNREPLAYABLE = [
    set_that_is_popped,
    set_with_gaps,
    spawned_generators,
    numbering_of_names,
    running_hash,
    bounded_cache_of_draws,
    rows_in_a_database,
    worker_that_answers,
]
HABITS = [
    masked_array,
    frame_that_gains_columns,
    bounded_cache_of_masks,
    attributes_of_subclasses,
    context_variable_and_text,
    packed_tensors,
    parametrized_in_the_step,
    sampler_with_a_generator,
    switch_that_stays_flipped,
    rows_in_a_file,
    thread_that_fills_a_buffer,
    counter_in_closure,
    containers,
    slots_and_class_attributes,
    aliased_strided_views,
    views_of_a_flat_parameter,
    rebound_and_resized,
    every_generator,
    buffers_of_bytes,
    hook_added_in_the_step,
    history_kept_in_place,
    sparse_gradients,
    cached_draw_behind_a_weak_reference,
]
LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.Dropout(0.2),
    lambda: nn.RReLU(),
    lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    lambda: torch.jit.script(nn.BatchNorm1d(WIDTH)),
]
OPTIMIZERS = [
    functools.partial(torch.optim.SGD, momentum=0.9),
    torch.optim.Adam,
    torch.optim.RMSprop,
    functools.partial(torch.optim.AdamW, foreach=True),
]


def train(layers, make_optimizer, habits, accumulate, to_none, guard, device="cpu"):
    seed()
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *(layer() for layer in layers)).to(device)
    optimizer = make_optimizer(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    made = [habit() for habit in habits]

    def step(batch, index):
        features = model(batch["inputs"].mul_(0.5))
        for use, _ in made:
            features = use(features)
        loss = features.square().mean()
        loss.backward()
        if index % accumulate == accumulate - 1:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad(set_to_none=to_none)
        return loss.detach()

    step, data = guard.wrap(step) if guard else step, torch.randn(4, 5, WIDTH)
    losses = [step({"inputs": data[i].to(device)}, index=i) for i in range(4)]
    states = model.state_dict(), optimizer.state_dict(), scheduler.state_dict()
    gradients = [each.grad for each in model.parameters()]
    return digest(
        (losses, data, states, gradients, [read() for _, read in made], generator_states())
    )


@settings(max_examples=20, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    layers=st.lists(st.sampled_from(LAYERS), max_size=3),
    make_optimizer=st.sampled_from(OPTIMIZERS),
    habits=st.lists(st.sampled_from(HABITS + UNREPLAYABLE), max_size=4),
    accumulate=st.integers(1, 3),
    to_none=st.booleans(),
)
def test_generated_job_is_unchanged(layers, make_optimizer, habits, accumulate, to_none):
    job = (layers, make_optimizer, habits, accumulate, to_none)
    with syncguard.Guard(every_n_steps=1) as guard:
        assert train(*job, guard) == train(*job, None)
    assert guard.report.checks + sum(guard.report.skipped.values()) == 4
    assert guard.report.checks == 4 or set(habits) & set(UNREPLAYABLE)


@pytest.mark.parametrize("habit", UNREPLAYABLE)
def test_habit_that_cannot_be_rolled_back_is_not_replayed(habit):
    with syncguard.Guard(every_n_steps=1) as guard:
        job = ([], torch.optim.Adam, [habit], 1, True)
        assert train(*job, guard) == train(*job, None)
    assert guard.report.skipped and not guard.report._coverage.stood_down


@pytest.mark.parametrize("habit", HABITS)
def test_each_habit_is_rolled_back(habit):
    with syncguard.Guard(every_n_steps=1) as guard:
        job = ([], torch.optim.Adam, [habit], 1, True)
        assert train(*job, guard) == train(*job, None)
    assert guard.report.checks == 4


@pytest.mark.parametrize("device", DEVICES)
def test_replay_gets_a_private_batch_with_the_same_layout(device):
    base, seen = torch.arange(24.0, device=device).view(4, 6), {}

    def step(batch):
        wide, narrow = batch["wide"], batch["narrow"]
        wide.zero_()
        if narrow.any() or wide.stride() != (1, 6) or narrow.data_ptr() == base[:, 2].data_ptr():
            raise AssertionError
        seen["reached"] = True

    report = syncguard.check(step, UserDict(wide=base.T, narrow=base[:, 2]))
    assert (report.checks, seen) == (1, {})
    assert base.flatten().tolist() == list(range(24))


def test_model_and_optimizer_may_be_arguments():
    model = nn.Linear(2, 1)
    optimizer, before = torch.optim.Adam(model.parameters()), digest(model.state_dict())

    def step(model, optimizer, batch):
        model(batch).sum().backward()
        optimizer.step()
        assert optimizer.state[model.weight]["step"] == 1

    assert syncguard.check(step, model, optimizer, torch.ones(2)).checks == 1
    assert digest(model.state_dict()) == before and not optimizer.state


def test_watch_adds_what_the_step_reaches_by_other_ways():
    kept = torch.zeros(1)
    address = kept.data_ptr()

    def step():
        ctypes.c_float.from_address(address).value += 1

    assert syncguard.check(step, watch=[kept]).checks == 1
    assert kept.item() == 0


def test_replays_free_what_they_make_at_once():
    """With collections off, a cycle in the guard would keep every replay's gradients."""
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()

    with syncguard.Guard(every_n_steps=1) as guard, no_collections():
        step = guard.wrap(step)
        step()
        first = weakref.ref(model.weight.grad.untyped_storage())
        step()
        assert first() is None and guard.report.checks == 2


def test_skipped_check_keeps_nothing_alive():
    held = [Stats()]
    reference = weakref.ref(held[0])
    with syncguard.Guard(every_n_steps=1) as guard, no_collections():
        guard.wrap(lambda: (held.clear(), Path().touch()))()
        assert reference() is None and guard.report.skipped


def test_check_keeps_no_batch_alive():
    with syncguard.Guard(every_n_steps=1) as guard, no_collections():
        batch = torch.ones(2)
        guard.wrap(torch.neg)(batch)
        reference = weakref.ref(batch)
        del batch
        assert reference() is None and guard.report.checks == 1


def reaching(thing, use):
    return lambda: use(thing)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (itertools.count, "an iterator"),
        (lambda: (n for n in range(9)), "an iterator"),
        (lambda: iter(DataLoader(range(9))), "an iterator"),
    ],
)
def test_step_that_reaches_an_iterator_is_skipped_before_it_runs(make, reason):
    iterator = make()
    report = syncguard.check(reaching(iterator, next))
    assert report.checks == 0 and reason in next(iter(report.skipped))
    assert next(iterator) == 0


def test_lazy_module_is_checked_once_it_is_built():
    model = nn.LazyLinear(2)
    with syncguard.Guard(every_n_steps=1) as guard:
        step = guard.wrap(model)
        step(torch.ones(3))
        step(torch.ones(3))
    assert guard.report.checks == 1 and "a lazy module" in next(iter(guard.report.skipped))


def test_replays_neither_fill_nor_drain_a_queue():
    items = queue.Queue()
    assert syncguard.check(lambda: items.put(1)).checks == 1
    assert items.empty()
    items.put(2)
    assert "takes from a queue" in next(iter(syncguard.check(lambda: items.get()).skipped))
    assert "takes from a queue" in next(iter(syncguard.check(items.get).skipped))
    assert items.get_nowait() == 2


def test_replays_write_nothing_to_a_cached_writer(tmp_path, capsys):
    writer = SummaryWriter(tmp_path / "board")
    writer.flush()
    size = sum(path.stat().st_size for path in (tmp_path / "board").iterdir())

    def step(add_text=writer.add_text):
        writer.add_scalar("loss", 1.0)
        add_text("note", "bound before the check")
        print("noise")

    assert syncguard.check(step).checks == 1
    writer.close()
    assert sum(path.stat().st_size for path in (tmp_path / "board").iterdir()) == size
    assert capsys.readouterr().out == ""


def test_is_replaying_tells_replays_from_real_steps():
    calls = []
    with syncguard.Guard(every_n_steps=2, exclude=[calls]) as guard:
        step = guard.wrap(lambda: calls.append("r" if syncguard.is_replaying() else "R"))
        step(), step()
    assert "".join(calls) == "RrrR"


def test_python_state_is_restored_alone_as_it_must_be_once_cuda_has_failed():
    state = {"losses": [1.0], "total": torch.zeros(1)}
    snapshot = Snapshot(graph_from({}, watch=[state]), BatchCopy(()), Placer())
    state["losses"].append(2.0)
    state["total"] += 1
    snapshot.restore_python()
    snapshot.close()
    assert state == {"losses": [1.0], "total": 1}
