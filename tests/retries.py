"""Starts a retry quickly, and on a kernel that seems to lack Landlock."""

import errno
import functools
import os
import subprocess
from pathlib import Path

import pytest

from syncguard.retry import capsule, launcher
from syncguard.retry.sandbox import keeper, landlock, seccomp
from syncguard.runtime.recent.weight_backup import WeightBackup
from tests.processes import fork

LANDLOCK, PTRACE = 444, 101
"""The numbers of the system calls."""
each_kernel = pytest.mark.parametrize("lacking", [(), (LANDLOCK,)], ids=["landlock", "ptrace"])


def take_away(calls):
    """From this thread and its descendants, as the filter of an older Docker does."""
    if calls:
        seccomp.install(seccomp.Rule(each, seccomp.FAIL + errno.ENOSYS) for each in calls)
        assert not landlock.is_available()


def _keep(lacking, arguments, variables, streams):
    os.environ.clear()
    os.environ.update(variables)
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND if number else os.O_RDONLY), number)
    take_away(lacking)
    keeper.main(os.getppid(), arguments)


class _ForkedKeeper:
    """The real keeper, in a process that has the libraries imported already."""

    def __init__(self, lacking, arguments, variables, streams):
        paths = [f"/proc/{os.getpid()}/fd/{each.fileno()}" for each in streams]
        self._process = fork(_keep, lacking, arguments, variables, paths)
        self.terminate = self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds):
        self._process.join(seconds)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("keeper", seconds)


@pytest.fixture(autouse=True)
def forked_retries(request, monkeypatch):
    """Applies to a module that imports it, but for its GPU tests and those given `cold=True`."""
    options = getattr(getattr(request.node, "callspec", None), "params", {})
    if not (options.get("cold") or request.node.get_closest_marker("gpu")):
        start = functools.partial(_ForkedKeeper, options.get("lacking", ()))
        monkeypatch.setattr(launcher, "start_keeper", start)


def write_capsule(step, batch):
    """Into a folder of its own, as a crash does."""
    Path("crash-0").mkdir()
    return capsule.write(Path("crash-0"), capsule.Contents(step, batch), WeightBackup())
