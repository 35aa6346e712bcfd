"""The retry changes nothing of the job's, and ends with it."""

import contextlib
import ctypes
import fcntl
import importlib
import multiprocessing
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import syncguard
from syncguard.cli import main
from syncguard.reporting import terminal
from syncguard.retry import launcher
from syncguard.retry.sandbox import keeper
from tests.cases import bad_values, crashes
from tests.harness import GUARDS, bugs, lines_of, marked_lines, run
from tests.processes import forked_python, in_crashing_process, in_new_process
from tests.retries import (
    LANDLOCK,
    PTRACE,
    each_kernel,
    forked_retries,  # noqa: F401
    take_away,
    write_capsule,
)
from tests.variants import full

BAD_IDS = torch.tensor([1, 4])


def files():
    paths = (each for each in Path().rglob("*") if "syncguard_logs" not in each.parts)
    return {
        str(each): (status.st_mode, status.st_mtime_ns, each.is_file() and each.read_bytes())
        for each in paths
        if (status := each.lstat())
    }


def assert_explained_after(effect):
    def step(ids):
        effect()
        return torch.nn.Embedding(4, 2)(ids)

    path = write_capsule(step, BAD_IDS)
    before, retry = files(), launcher.run(path, None, 60)
    assert retry.fault and retry.fault["bad_value"] == 4, retry.tried
    assert files() == before


SETTINGS = """
    import argparse, logging, multiprocessing, os, pathlib, shutil, sqlite3, subprocess, time
    import numpy as np, torch
    from torch.utils.tensorboard import SummaryWriter
    from tests.cases.bad_values import Standardize

    parser = argparse.ArgumentParser()
    parser.add_argument("--out", required=True, type=pathlib.Path)
    OUT = parser.parse_args().out
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    assert not os.listdir(OUT)
    RUN = OUT / str(time.time_ns())
    subprocess.run(f"rm -rf scratch && mkdir -p scratch/{RUN.name}", shell=True, check=True)
    os.makedirs(RUN / "empty")
    os.removedirs(RUN / "empty")
    os.makedirs(RUN)
    shutil.copy2(__file__, RUN)
    assert (RUN / "settings.py").read_text() == pathlib.Path(__file__).read_text()
    LOG, BOARD, LOCK = open(OUT / "log", "w"), SummaryWriter(RUN), multiprocessing.Lock()
    sqlite3.connect(OUT / "db").execute("create table losses (loss)").connection.close()

    class Saving(Standardize):
        def forward(self, images):
            with LOCK:
                torch.save(images, RUN / "new.pt")
            os.replace(RUN / "new.pt", OUT / "last.pt")
            print("saved", file=LOG, flush=True)
            return super().forward(torch.load(OUT / "last.pt"))
"""


@pytest.mark.parametrize(
    ("framework", "lacking", "cold"),
    [("lightning", (), True), ("ignite", (LANDLOCK,), False)],
    ids=["landlock", "ptrace"],
)
def test_effects_of_imports_and_steps_are_held_back(framework, lacking, cold, monkeypatch):
    Path("settings.py").write_text(textwrap.dedent(SETTINGS))
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setattr(sys, "argv", ["train.py", "--out", "out"])
    settings, guard = importlib.import_module("settings"), GUARDS[framework]()
    try:
        Path("out/checkpoint").write_text("weights")
        make = partial(bad_values.Classifier, settings.Saving)
        bad_values.train(framework, guard, "cpu", make, bad_values.black)
    finally:
        del sys.modules["settings"]
        settings.BOARD.close()
        settings.LOG.close()
    (finding,) = bugs(guard.report)
    assert finding.evidence.get("dataset_indices") == [bad_values.BAD], finding
    assert {*os.listdir("out")} == {"checkpoint", "db", "last.pt", "log", settings.RUN.name}
    assert os.listdir("scratch") == [settings.RUN.name] and len(os.listdir(settings.RUN)) == 2
    assert Path("out/log").read_text() == "saved\n" * (bad_values.SIZE // bad_values.ROWS)
    assert torch.load("out/last.pt").any(1).all()


def write_natively():
    libc, own = ctypes.CDLL(None), os.fsencode(tempfile.gettempdir())
    libc.symlink(os.path.abspath(b"out/last.pt"), own + b"/link")
    folder = libc.open(b"out", os.O_RDONLY)
    refused = [
        libc.open(b"out/last.pt", os.O_WRONLY | os.O_APPEND),
        libc.open(b"out/last.pt", os.O_RDONLY | os.O_TRUNC),
        libc.open(own + b"/link", os.O_RDWR),
        libc.openat(folder, b"new", os.O_WRONLY | os.O_CREAT, 0o600),
        libc.unlinkat(folder, b"last.pt", 0),
        libc.truncate(b"out/last.pt", 0),
        libc.rename(b"out/last.pt", own + b"/moved"),
        libc.link(b"out/last.pt", own + b"/linked"),
        libc.symlink(b"last.pt", b"out/best.pt"),
        libc.mkdir(b"out/new", 0o700),
        libc.mkfifo(b"out/pipe", 0o600),
        libc.rmdir(b"out/empty"),
    ]
    assert set(refused) == {-1}, refused
    libc.chmod(b"out/last.pt", 0)
    libc.utime(b"out/last.pt", None)
    subprocess.run("echo x >> out/last.pt; find out -delete", shell=True)


def write_as_compilers_and_cuda_do():
    own = Path(os.environ["TRITON_CACHE_DIR"])
    script = f"mkdir -p {own}/a/b && echo x > {own}/a/b/f && mv {own}/a/b/f {own} 2> /dev/null"
    subprocess.run(script, shell=True, check=True)
    assert (own / "f").read_text() == "x\n"
    Path(f"/proc/self/task/{threading.get_native_id()}/comm").write_text("cuda")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0syncguard-test-{os.getpid()}")
        listener.listen()


@each_kernel
def test_native_code_writes_only_in_the_retrys_own_folder(lacking):
    def effect():
        from concurrent.futures import ThreadPoolExecutor

        write_natively()
        ThreadPoolExecutor().submit(write_as_compilers_and_cuda_do).result()

    Path("out/empty").mkdir(parents=True)
    Path("out/last.pt").write_text("weights")
    assert_explained_after(effect)


@each_kernel
def test_retry_reaches_no_server_and_no_other_process(lacking):
    kinds = [
        (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        (socket.AF_UNIX, socket.SOCK_STREAM, "stream"),
        (socket.AF_UNIX, socket.SOCK_DGRAM, "datagrams"),
    ]
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.socket(family, kind)) for family, kind, _ in kinds]
        for server, (_, kind, address) in zip(servers, kinds, strict=True):
            server.bind(address)
            if kind == socket.SOCK_STREAM:
                server.listen()
        targets = [(each.family, each.type, each.getsockname()) for each in servers]
        other = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        fcntl.flock(stack.enter_context(open("lock", "w")), fcntl.LOCK_EX)

        def effect(pid=other.pid):
            for family, kind, address in targets:
                with pytest.raises(OSError), socket.socket(family, kind) as client:
                    is_stream = kind == socket.SOCK_STREAM
                    client.connect(address) if is_stream else client.sendto(b"loss", address)
            os.kill(pid, signal.SIGKILL)
            with open("lock") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)  # a real one would be refused

        assert_explained_after(effect)
        assert not select.select(servers, [], [], 0)[0] and other.poll() is None


def test_large_file_that_is_opened_for_update_is_read_and_not_copied():
    def effect():
        tokens = np.memmap("../tokens.bin", np.uint8)
        tokens[1] = tokens[0]
        assert tokens[1] == 7 and not list(Path(tempfile.gettempdir()).parent.rglob("tokens.bin"))

    with open("tokens.bin", "wb") as file:
        file.write(b"\7")
        file.truncate(100 << 20)
    os.mkdir("job")
    os.chdir("job")
    assert_explained_after(effect)
    assert np.memmap("../tokens.bin", mode="r")[1] == 0


@pytest.mark.parametrize("lacking", [(LANDLOCK, PTRACE)])
def test_step_is_not_loaded_where_nothing_can_confine_it(lacking):
    retry = launcher.run(write_capsule(Path.touch, Path("ran")), None, 60)
    assert "not run, since this system cannot keep it" in retry.tried[0]
    assert not Path("ran").exists()


def test_replay_command_is_confined_and_says_why_it_waits(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "SILENT_S", 0)
    write_capsule(lambda ids: (torch.save(ids, "last.pt"), torch.ones(4)[ids]), BAD_IDS)
    assert main(["replay", "."]) == 1 and not Path("last.pt").exists()
    assert "Waiting up to 600 s for another process" in capsys.readouterr().err


@pytest.mark.parametrize("cold", [full(True)])
def test_retry_gets_none_of_the_jobs_open_files(cold):
    def effect():
        with contextlib.suppress(OSError):
            os.write(descriptor, b"again")

    with open("log", "wb") as log:
        descriptor = fcntl.fcntl(log, fcntl.F_DUPFD, 200)  # inheritable, as native code leaves it
        try:
            assert_explained_after(effect)
        finally:
            os.close(descriptor)


def processes_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(process / "cwd") == str(folder) and int(process.name) != os.getpid():
                found.append((process / "comm").read_text().strip())
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


KILLED_JOB = """
    import os, signal, subprocess, time, torch, syncguard
    from tests.detectors.test_retry_sandbox import processes_in, wait_until
    os.chdir("job")
    model, job = torch.nn.Linear(4, 1), os.getpid()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x):
        if os.getpid() != job:
            subprocess.run(["sleep", "600"], start_new_session=True)
        model(x.log()).sum().backward()
        optimizer.step()

    guarded = syncguard.Guard().wrap(step)
    for number in range(12):
        guarded(torch.ones(4) * (-1 if number == 10 else 1))
    wait_until(lambda: "sleep" in processes_in(os.getcwd()))
    assert os.listdir(os.environ["TMPDIR"])
    os.kill(job, signal.SIGKILL)
"""


@pytest.mark.parametrize("calls", [(), full((LANDLOCK,))], ids=["landlock", "ptrace"])
def test_processes_and_files_end_with_a_killed_job(calls, tmp_path):
    for name in ("job", "tmp"):
        Path(name).mkdir()
    Path("train.py").write_text(textwrap.dedent(KILLED_JOB))
    done = forked_python("train.py", before=partial(take_away, calls), TMPDIR=str(tmp_path / "tmp"))
    assert done.returncode == -signal.SIGKILL, done.stderr
    wait_until(lambda: not processes_in(tmp_path / "job") and not os.listdir("tmp"))


def test_folder_of_a_killed_keeper_goes_with_the_next_retry(tmp_path, monkeypatch):
    for name in ("abandoned", "running"):
        os.makedirs(f"tmp/syncguard-retry-{name}/held")
        os.utime(f"tmp/syncguard-retry-{name}", (0, 0))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    running = os.open("tmp/syncguard-retry-running", os.O_RDONLY)
    fcntl.flock(running, fcntl.LOCK_EX)
    keeper._sweep()
    os.close(running)
    assert os.listdir("tmp") == ["syncguard-retry-running"]


def preempted():
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)


def interrupted():
    raise KeyboardInterrupt


def failed():
    raise ValueError("the loss is not finite")


def ended_by(end, inside=False, hangs=False):
    """Returns the findings of a loop that calls `end` at its first bad loss, as DETR's does."""
    model, job = torch.nn.Linear(4, 1), os.getpid()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x):
        if hangs and os.getpid() != job:
            time.sleep(600)
        loss = model(x.log()).sum()
        if inside and not loss.isfinite():
            end()
        loss.backward()
        optimizer.step()
        return loss.item()

    with pytest.raises((SystemExit, KeyboardInterrupt, ValueError)), syncguard.Guard() as guard:
        guarded = guard.wrap(step)
        for number in range(12):
            if not np.isfinite(guarded(torch.ones(4) * (-1 if number == 10 else 1))):
                end()
    assert not multiprocessing.active_children() and not guard.report._coverage.stood_down
    return bugs(guard.report)


@pytest.mark.parametrize(
    ("end", "inside"),
    [(partial(sys.exit, 1), False), (partial(sys.exit, 1), True), (failed, False)],
    ids=["exit", "exit in the step", "exception"],
)
def test_job_that_stops_at_a_nan_gets_its_finding(end, inside, capsys, monkeypatch):
    monkeypatch.setattr(terminal, "SILENT_S", 0)
    (finding,) = ended_by(end, inside)
    assert (finding.step, finding.sites[0].operation) == (10, "log")
    assert capsys.readouterr().err.count("to find where a NaN or an infinity began") == 1


@pytest.mark.parametrize("end", [interrupted, preempted])
def test_job_that_is_ended_from_outside_does_not_wait(end):
    assert not ended_by(end, hangs=True)


def use_the_gpus_compilers(values):
    import cupy

    assert int((cupy.arange(4) * 2).sum()) == 12
    on_gpu = values.pin_memory().cuda(non_blocking=True)
    assert torch.compile(lambda x: x.sin() + 1)(on_gpu).isfinite().all()
    assert (on_gpu[None] @ on_gpu[:, None]).item() == 4


def attempts_on_the_gpu(calls):
    take_away(calls)
    limit = launcher.TimeLimit(240)
    path = write_capsule(use_the_gpus_compilers, torch.ones(4))
    return launcher._attempt(path, 0, True, "compiled", limit)


@pytest.mark.gpu
@each_kernel
def test_cuda_triton_and_cupy_work_in_the_sandbox(lacking):
    pytest.importorskip("cupy")
    assert in_new_process(attempts_on_the_gpu, lacking) == {"outcome": "passed"}


def crash_without_landlock():
    take_away([LANDLOCK])
    guard = GUARDS["ignite"](breadcrumbs=False)
    with pytest.raises(RuntimeError):
        run("ignite", crashes.LabelOutOfRange(), guard)
    return bugs(guard.report)


@pytest.mark.gpu
@pytest.mark.stalls
@pytest.mark.full
def test_crash_is_explained_without_landlock():
    (finding,) = in_crashing_process(crash_without_landlock)
    assert finding.evidence["found_by"].endswith("a retry with CUDA_LAUNCH_BLOCKING=1"), finding
    assert marked_lines(crashes.LabelOutOfRange) & lines_of(finding)
