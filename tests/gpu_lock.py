"""A pytest plugin that keeps every other GPU test off the GPU while one test may fault it.

A GPU has become unusable during six device-side asserts at once. So tests marked `gpu` share a lock
with all others on this host, and those also marked `stalls` or `alone` hold it by themselves. A
test that faults the GPU without the `stalls` mark fails, and ends the run.
"""

import contextlib
import fcntl
import os
import re
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

UNMARKED = (
    "This test {}, but is not marked `stalls`, so other tests may be using the GPU meanwhile. "
    "Mark it with @pytest.mark.gpu and @pytest.mark.stalls."
)
FAULT = re.compile(
    r"device-side assert triggered|illegal memory access|misaligned address|launch failure"
)
_ANSWER_WITHIN_S = 60
_running = None
faults = []
"""Where the running test was seen to fault the GPU."""


@contextlib.contextmanager
def _locked(name, mode):
    """A folder serves as the lock, since every user of the host can open one."""
    (folder := Path(tempfile.gettempdir(), f"syncguard-tests-{name}")).mkdir(exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may keep the descriptor open
        os.close(descriptor)


@contextlib.contextmanager
def holding(exclusive):
    """Whoever waits for the GPU holds the queue, so that newer sharers cannot starve it."""
    with contextlib.ExitStack() as held:
        with _locked("queue", fcntl.LOCK_EX):
            held.enter_context(_locked("gpu", fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH))
        yield


def require():
    """Fails the running test before it faults the GPU, unless it has the right to."""
    if _running is not None and not _running.get_closest_marker("stalls"):
        pytest.fail(UNMARKED.format("is about to fault the GPU"), pytrace=False)


def context_has_failed():
    """After a fault, every CUDA call of that process raises."""
    torch = sys.modules.get("torch")
    try:
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.default_stream().query()
    except RuntimeError:
        return True
    return False


def _gpu_answers():
    def compute():
        with contextlib.suppress(RuntimeError):
            answers.append(torch.ones(1, device="cuda").item())

    torch, answers = sys.modules.get("torch"), []
    if torch is None or not torch.cuda.is_available():
        return True
    (thread := threading.Thread(target=compute, daemon=True)).start()
    thread.join(_ANSWER_WITHIN_S)
    return bool(answers)


def pytest_addoption(parser):
    parser.addoption("--after", type=int, metavar="PID", help="run no test until this process ends")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtestloop(session):
    """A later pass of `scripts/gpu-tests` does its imports while an earlier one has the GPU."""
    while (pid := session.config.getoption("after")) and Path(f"/proc/{pid}").exists():
        time.sleep(0.2)
    return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """This goes first, so that the wait for the lock does not count towards a test's timeout."""
    global _running
    marks = {mark.name for mark in item.iter_markers()}
    is_exclusive = bool(marks & {"stalls", "alone"})
    with holding(is_exclusive) if is_exclusive or "gpu" in marks else contextlib.nullcontext():
        _running = item
        faults.clear()
        result = yield
        if "stalls" in marks and not _gpu_answers():
            item.session.shouldfail = f"The GPU has not answered since {item.nodeid}."
    return result


@pytest.fixture(autouse=True)
def _no_fault_without_the_lock(request, tmp_path):
    yield
    if not request.node.get_closest_marker("gpu") or request.node.get_closest_marker("stalls"):
        return
    if context_has_failed():
        faults.append("its own process")
    for path in tmp_path.rglob("findings-*.jsonl"):
        if b'"device-assert"' in path.read_bytes():
            faults.append(f"the process that wrote {path.name}")
    if faults:
        request.session.shouldfail = f"{request.node.nodeid} faulted the GPU without its lock."
        pytest.fail(UNMARKED.format(f"faulted the GPU in {faults[0]}"), pytrace=False)
