"""The lock that keeps GPU tests apart, tried on a suite of its own with a lock of its own."""

import sys
from pathlib import Path

import pytest
import torch

from tests import gpu_lock
from tests.processes import call, in_crashing_process

SUITE = """
import pathlib, time, pytest
from tests import gpu_lock

def work():
    started = time.time()
    time.sleep(0.2)
    return started, time.time()

@pytest.mark.gpu
@pytest.mark.parametrize("name", [
    pytest.param(f"{kind}{turn}", marks=[getattr(pytest.mark, kind)])
    for turn in range(2) for kind in ("gpu", "gpu", "gpu", "stalls", "alone")
])
def test_timed(name):
    with open("spans", "a") as file:
        print(name, *work(), file=file)

@pytest.mark.gpu
def test_about_to_fault():
    gpu_lock.require()
    pathlib.Path("faulted").touch()

@pytest.mark.gpu
def test_has_faulted(tmp_path):
    (tmp_path / "findings-rank0.jsonl").write_text('{"kind": "device-assert"}')

@pytest.mark.gpu
def test_after_it():
    pathlib.Path("went on").touch()
"""


def suite(*options):
    Path("test_suite.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-p", "tests.gpu_lock", "-p", "xdist", *options]
    return call(*command, TMPDIR=str(Path().absolute()), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def test_only_tests_that_cannot_fault_run_side_by_side():
    assert suite("-n3", "--maxschedchunk=1", "-k", "timed").returncode == 0
    spans = [line.split() for line in Path("spans").read_text().splitlines()]
    overlapping = {
        one[0][:-1]
        for one in spans
        for other in spans
        if one is not other and float(one[1]) < float(other[2]) and float(other[1]) < float(one[2])
    }
    assert len(spans) == 10 and overlapping == {"gpu"}


def test_fault_without_the_mark_fails_says_why_and_ends_the_run():
    printed = suite("-k", "not timed").stdout
    assert "is about to fault the GPU, but is not marked `stalls`" in printed
    assert "faulted the GPU in the process that wrote findings-rank0.jsonl, but" in printed
    assert not Path("faulted").exists() and not Path("went on").exists()


def index_past_the_end():
    with pytest.raises(RuntimeError, match=gpu_lock.FAULT):
        torch.ones(2, device="cuda")[torch.tensor([2], device="cuda")].item()


@pytest.mark.gpu
@pytest.mark.stalls
def test_fault_in_a_process_with_no_guard_is_noticed():
    in_crashing_process(index_past_the_end)
    assert gpu_lock.faults == ["a forked process"]
