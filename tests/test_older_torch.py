"""Runs other tests again, with the code that is meant for torch 2.6 forced on."""

import sys
from pathlib import Path

import pytest

from tests.harness import call, python

FORCED = {"SYNCGUARD_TEST_OLDER_TORCH": "1"}


def passes(marks, *selections):
    chosen = " or ".join(f"({Path(file).name} and ({name}))" for file, name in selections)
    paths = [Path(__file__).parent / file for file, _ in selections]
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, "-k", chosen, *paths]
    done = call(*command, **FORCED)
    assert done.returncode == 0 and " skipped" not in done.stdout.splitlines()[-1], done.stdout


def test_the_older_ways_are_taken():
    code = """
        import tests
        from syncguard.base import torch_private as p
        from syncguard.cuda.kernel_overrides import _way_of
        print(p.HAS_GET_KERNEL, p._SKIPS_CALLEES, type(_way_of(("embedding", "CUDA"))).__name__)
    """
    assert python(code, **FORCED).stdout == "False False _Preceding\n"


def test_on_the_cpu():
    passes(
        "not gpu",
        ("detectors/test_retry.py", "defuses or stay"),
        ("replay/test_threads.py", "test"),
        ("test_libraries.py", "Compiled"),
    )


RACES = {
    "planted": ("detectors/test_races.py", "found_every_time and ignite and 256"),
    "twins": ("detectors/test_races.py", "twin and ignite and 256"),
    "callback": ("detectors/test_watching.py", "average_in_a_callback"),
    "compiled": ("test_libraries.py", "Compiled and ignite"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", RACES)
def test_races(name):
    passes("gpu and not alone", RACES[name])


@pytest.mark.gpu
@pytest.mark.stalls
def test_crashes():
    passes(
        "gpu",
        ("replay/test_clamps.py", "in_a_replay or survives"),
        ("detectors/test_crashes.py", "first_crash and LabelOutOfRange and ignite"),
    )
