"""The world outside sees each step once, with no change to the step's code."""

import asyncio
import contextlib
import csv
import functools
import gzip
import io
import json
import logging
import os
import pickle
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from lightning.pytorch.demos.boring_classes import BoringModel
from tqdm import tqdm

import syncguard
from syncguard.reporting import terminal
from tests.harness import GUARDS, QUIET
from tests.variants import full

STEPS = 4


# Each effect is set up in an empty folder. It returns a step, and a way to read what it has done
# besides leaving files there.
def appending(_):
    def step(index):
        with open("rows.txt", "a") as file:
            print(index, file=file)

    return step, list


def making_folders(_):
    def step(index):
        os.makedirs(f"out/{index}")
        Path(f"out/{index}/row.json").write_text(json.dumps(index))
        with open(f"out/{index}/new", "x"), gzip.GzipFile("rows.gz", "ab", mtime=0) as packed:
            packed.write(b"row")

    return step, list


def saving_arrays(_):
    def step(index):
        assert not os.path.exists(f"{index}.pt")
        torch.save(torch.tensor(index), f"{index}.pt")
        np.save(f"{index}.npy", np.arange(index))
        np.savetxt(f"{index}.txt", np.arange(index))
        with open(f"{index}.png", "w+b") as image:
            image.write(b"pixels")

    return step, list


def writing_to_open_files(stack):
    text, raw = stack.enter_context(open("text", "w")), stack.enter_context(open("raw", "wb"))  # noqa: SIM115

    def step(index):
        print(index, file=text, flush=True)
        json.dump(index, text)
        pickle.dump(index, raw)

    return step, list


def reading_an_open_file(stack):
    Path("data").write_bytes(bytes(range(9)))
    file, read = stack.enter_context(open("data", "rb")), []  # noqa: SIM115
    return lambda _: read.append(file.read(1) + Path("data").read_bytes()), lambda: read


def through_fabric(_):
    logger = CSVLogger(".", version=0, flush_logs_every_n_steps=2)
    fabric = Fabric(accelerator="cpu", loggers=logger)
    return lambda index: fabric.log("index", index, step=index), logger.save


def with_progress_bars(stack):
    bar = stack.enter_context(tqdm(total=STEPS))
    return lambda _: (list(tqdm(range(3))), bar.update(), bar.set_postfix(n=1)), lambda: bar.n


def through_pandas(_):
    import pandas

    return lambda index: pandas.DataFrame([index]).to_csv("rows.csv", mode="a"), list


def through_a_csv_writer(stack):
    writer = csv.writer(stack.enter_context(open("rows.csv", "w")))  # noqa: SIM115
    return lambda index: writer.writerow([index]), list


def array_to_an_open_file(stack):
    file = stack.enter_context(open("arrays", "wb"))  # noqa: SIM115
    return lambda index: np.save(file, np.arange(index + 1)), list


def through_a_descriptor(stack):
    stack.callback(os.close, descriptor := os.open("raw", os.O_WRONLY | os.O_CREAT))
    return lambda _: os.write(descriptor, b"."), list


def through_a_raw_file(_):
    def step(index):
        with io.FileIO(f"row{index}", "x") as file:
            file.write(b"row")

    return step, list


def moving_and_removing(_):
    for index in range(STEPS):
        Path(f"in{index}").write_text(str(index))
        Path(f"old{index}").mkdir()
    return lambda index: (shutil.move(f"in{index}", f"out{index}"), os.rmdir(f"old{index}")), list


def with_a_temporary_file(_):
    def step(index):
        with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
            file.write(b"row")
        os.replace(file.name, f"row{index}")

    return step, list


def saving_by_an_imported_name(_, save=torch.save):
    def step(index):
        assert not os.path.exists(f"{index}.pt")
        save(index, f"{index}.pt")

    return step, list


def swallowing_errors(stack):
    stack.callback(os.close, descriptor := os.open("raw", os.O_WRONLY | os.O_CREAT))

    def step(_):
        for _ in range(3):
            try:
                os.write(descriptor, b"try")
            except BaseException:
                os.write(descriptor, b"except") if syncguard.is_replaying() and not _ else None
            finally:
                os.write(descriptor, b"finally")

    return step, list


def in_a_gradient_hook(stack):
    stack.callback(os.close, descriptor := os.open("raw", os.O_WRONLY | os.O_CREAT))
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(lambda gradient: gradient * os.write(descriptor, b"."))
    return lambda _: weight.sum().backward(), list


def into_sqlite(stack):
    database = stack.enter_context(contextlib.closing(sqlite3.connect(":memory:")))
    database.execute("create table rows (number)")

    def step(index):
        with database:
            database.execute("insert into rows values (?)", [index])

    return step, lambda: database.execute("select * from rows").fetchall()


def into_hdf5(stack):
    import h5py

    file = stack.enter_context(h5py.File("rows.h5", "w", driver="core", backing_store=False))
    rows = file.create_dataset("rows", data=np.zeros(1))

    def step(index):
        rows[0] += 1
        file[str(index)] = index

    return step, lambda: (list(file), rows[0])


def into_a_mapped_file(_):
    rows = np.memmap("rows", "f4", "w+", shape=1)
    return lambda _: torch.from_numpy(rows).add_(1), rows.flush


def over_a_socket(stack):
    ours, theirs = map(stack.enter_context, socket.socketpair())
    return lambda index: ours.sendall(bytes([index])), lambda: theirs.recv(99)


def in_a_store(_):
    store = torch.distributed.HashStore()
    return lambda _: store.add("rows", 1), lambda: store.get("rows")


def in_a_child_process(_):
    command = [sys.executable, "-S", "-c", "open('rows', 'a').write('.')"]
    return lambda _: subprocess.run(command, check=True), list


def in_the_environment(stack):
    os.environ["SYNCGUARD_TEST_ROWS"] = ""
    stack.callback(os.environ.pop, "SYNCGUARD_TEST_ROWS")

    def step(_):
        os.environ["SYNCGUARD_TEST_ROWS"] += "."

    return step, lambda: os.environ["SYNCGUARD_TEST_ROWS"]


def with_a_new_log_file(stack):
    logger = logging.Logger("rows")
    stack.callback(lambda: logger.handlers[0].close())

    def step(index):
        if not logger.handlers:
            logger.addHandler(logging.FileHandler("rows.log"))
        logger.warning("%d", index)

    return step, list


def from_a_finalizer(_):
    class Span:
        ended = 0

        def __del__(self):
            Span.ended += 1
            with open("spans", "a") as file:
                file.write(".")

    latest = {}
    return lambda _: latest.update(span=Span()), lambda: (latest.clear(), Span.ended)


def through_a_call_that_c_makes(_):
    for index in range(STEPS):
        Path(f"old{index}").touch()
    return lambda index: list(map(os.remove, [f"old{index}"])), list


def through_a_kept_method(stack):
    write = stack.enter_context(open("rows", "w")).write  # noqa: SIM115
    return lambda index: list(map(write, str(index))), list


def by_adding_a_finalizer(_):
    held, ended = [type("Resource", (), {})()], []
    return lambda _: weakref.finalize(held[0], ended.append, 1), lambda: (held.clear(), ended)


HELD_BACK = [
    from_a_finalizer,
    appending,
    making_folders,
    saving_arrays,
    writing_to_open_files,
    reading_an_open_file,
    through_fabric,
    through_pandas,
    with_progress_bars,
]
GIVEN_UP = [
    through_a_call_that_c_makes,
    through_a_kept_method,
    by_adding_a_finalizer,
    through_a_csv_writer,
    array_to_an_open_file,
    through_a_descriptor,
    through_a_raw_file,
    moving_and_removing,
    with_a_temporary_file,
    saving_by_an_imported_name,
    swallowing_errors,
    in_a_gradient_hook,
    into_sqlite,
    into_hdf5,
    into_a_mapped_file,
    over_a_socket,
    in_a_store,
    in_a_child_process,
    in_the_environment,
    with_a_new_log_file,
]


def each(effects):
    return pytest.mark.parametrize("effect", effects, ids=lambda effect: effect.__name__)


def outcome(effect, guard, happens=lambda index: True):
    with pytest.MonkeyPatch.context() as patches:
        patches.chdir(tempfile.mkdtemp(dir="."))
        with contextlib.ExitStack() as stack:
            inner, read = effect(stack)

            def step(index):
                if happens(index):
                    inner(index)

            run = guard.wrap(step) if guard else step
            for index in range(STEPS):
                run(index)
            rest = read()
        return rest, {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def report_of(effect, happens=lambda index: True):
    with syncguard.Guard(every_n_steps=1, dirpath=Path("guard").absolute()) as guard:
        assert outcome(effect, guard, happens) == outcome(effect, None, happens)
    assert not guard.report._coverage.stood_down
    return guard.report


@each(HELD_BACK)
def test_effect_is_held_back_and_the_step_is_checked(effect):
    assert report_of(effect).skipped == {}


@each(GIVEN_UP)
def test_replay_is_given_up_before_an_effect_that_first_happens_in_a_checked_step(effect):
    report = report_of(effect, lambda index: index >= 2)
    assert report.checks == (3 if effect is with_a_new_log_file else 2)
    assert all("test_effects.py:" in reason or "(file" in reason for reason in report.skipped)


@pytest.mark.parametrize("effect", [through_a_descriptor, *map(full, GIVEN_UP)])
def test_step_that_guards_its_effects_is_checked(effect):
    assert report_of(effect, lambda _: not syncguard.is_replaying()).checks == STEPS


def test_first_skip_of_a_reason_is_printed_with_its_line_and_the_way_out(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "SILENT_S", 600)  # a busy host makes any check slow
    with syncguard.Guard(every_n_steps=1) as guard:
        step = guard.wrap(lambda: os.utime("."))
        step()
        line, printed = sys._getframe().f_lineno - 2, capsys.readouterr().err
        step()
        assert not capsys.readouterr().err
    assert f"(test_effects.py:{line}). Put it behind `if not syncguard.is_replaying():`" in printed


def test_predictions_are_written_once():
    class Writer(BoringModel):
        def predict_step(self, batch, batch_idx):
            os.makedirs(f"out/{batch_idx}")
            with open("predictions.csv", "a") as file:
                csv.writer(file).writerow([batch_idx])

    guard = GUARDS["lightning"](every_n_steps=1)
    pl.Trainer(accelerator="cpu", limit_predict_batches=5, callbacks=guard, **QUIET).predict(
        Writer()
    )
    assert Path("predictions.csv").read_text().split() == list("01234")
    assert guard.report.checks == 5


REGISTERS = "import registry, os\nregistry.LOSSES['new'] = 1\nos.mkdir('cache')"


@pytest.mark.parametrize(
    ("folder", "first"),
    [("site-packages", "step"), ("project", "step"), ("site-packages", "check")],
)
def test_module_is_imported_once_and_stays_registered(folder, first, monkeypatch):
    (home := Path(folder).absolute()).mkdir()
    (home / "registry.py").write_text("LOSSES = {}")
    (home / "fresh.py").write_text(REGISTERS)
    monkeypatch.syspath_prepend(home)
    import registry

    def step():
        registry.LOSSES["calls"] = registry.LOSSES.get("calls", 0) + 1
        import fresh  # noqa: F401

    with syncguard.Guard(every_n_steps=1) as guard:
        assert first == "step" or syncguard.check(step).checks
        step = guard.wrap(step)
        step(), step()
    del sys.modules["fresh"], sys.modules["registry"]
    assert registry.LOSSES == {"new": 1, "calls": 2}
    assert guard.report.checks == 1 + (first == "check")


def test_messages_that_are_said_once_are_neither_lost_nor_repeated(caplog):
    logger, calls = logging.getLogger("job"), []
    warning_once = functools.cache(logger.warning)  # as in transformers, and out of reach

    def step():
        calls.append(1)
        logger.warning("step %d", len(calls))
        if len(calls) >= 2:
            warning_once("careful")

    with syncguard.Guard(every_n_steps=1, exclude=[warning_once]) as guard:
        step = guard.wrap(step)
        step(), step(), step()
    assert sorted(caplog.messages) == ["careful", "step 1", "step 2", "step 3"]
    assert guard.report.checks == 3


def test_reason_says_what_the_step_really_does():
    async def reward():
        return 1

    report = syncguard.check(lambda: asyncio.run(reward()))
    assert "runs an asyncio event loop" in next(iter(report.skipped))


@pytest.mark.full
def test_colormap_draws_no_figure():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    assert syncguard.check(lambda: pyplot.get_cmap("viridis")(np.zeros(3))).checks == 1
    assert "draws a figure" in next(iter(syncguard.check(lambda: pyplot.figure()).skipped))
