"""Runs between a job and its retry, to confine the retry and to clear up after it.

It gets the capsule as its standard input, and the file for results as its standard output. Neither
needs a name, so neither can be left behind. SIGTERM ends the retry, and so does the job's death.
"""

from __future__ import annotations

import fcntl
import gc
import glob
import importlib
import json
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

from . import landlock, libc, overlay, seccomp, stand_ins, supervisor

_PREFIX = "syncguard-retry-"
_WORKER = "syncguard.retry.worker"
_DEVICES = ("null", "zero", "full", "random", "urandom", "nvidia*", "dri", "dxg", "kfd")
# Compilers write natively, or hand their files to native code, so they get real folders.
_CACHES = (
    *("TMPDIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUPY_CACHE_DIR"),
    *("CUDA_CACHE_PATH", "PYTORCH_KERNEL_CACHE_PATH"),
)
# A scheduler may send these to every process of a job.
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_HANDLED = (*_ENDING, signal.SIGALRM)
_SET_DEATH_SIGNAL, _ADOPT_ORPHANS = 1, 36
_LOOKS_EVERY_S, _STALE_S = 0.05, 60


def detach() -> None:
    """Close the files and sockets inherited from the job, and start a new session.

    Signals to the job's process group then miss this process.
    """
    os.setsid()
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)


def main(job: int, arguments: Sequence[str]) -> NoReturn:
    """Run the worker with `arguments`, for as long as `job` is this process's parent."""
    signal.pthread_sigmask(signal.SIG_SETMASK, _HANDLED)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with suppress(OSError):
        libc.prctl(_ADOPT_ORPHANS, 1)
    devices = [
        path for name in _DEVICES for path in glob.glob(f"/dev/{name}") if os.path.exists(path)
    ]
    with _own_folder() as folder:
        if not (child := os.fork()):
            _work(folder, devices, arguments)
        with _ending_with(job, child):
            code = os.waitstatus_to_exitcode(supervisor.wait(child, folder, devices))
    os._exit(code if code >= 0 else 128 - code)


@contextmanager
def _own_folder() -> Iterator[str]:
    _sweep()
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as folder:
        with suppress(OSError):
            _lock(os.open(folder, os.O_RDONLY))
        yield os.path.realpath(folder)


def _sweep() -> None:
    """Remove the folders of keepers that were killed together with their jobs."""
    for folder in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), f"{_PREFIX}*")):
        with suppress(OSError):
            if time.time() - os.stat(folder).st_mtime > _STALE_S:
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                try:
                    _lock(descriptor)
                    shutil.rmtree(folder)
                finally:
                    os.close(descriptor)


def _lock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def _ending_with(job: int, child: int) -> Iterator[None]:
    """Kill the child's process group on a signal, on the job's death, and when the block ends.

    The job's death is polled for. A pipe from the job would be kept open by its loader's workers.
    """

    def end(number: int = signal.SIGTERM, _: object = None) -> None:
        if number != signal.SIGALRM or os.getppid() != job:
            with suppress(OSError):
                os.killpg(child, signal.SIGKILL)

    with suppress(OSError):  # whichever of the two runs first makes the group
        os.setpgid(child, child)
    for number in _HANDLED:
        signal.signal(number, end)
    signal.setitimer(signal.ITIMER_REAL, _LOOKS_EVERY_S, _LOOKS_EVERY_S)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        yield
    finally:
        end()
        with suppress(ChildProcessError):
            while True:
                os.waitpid(-1, supervisor.ALL_THREADS)


def _work(folder: str, devices: list[str], arguments: Sequence[str]) -> NoReturn:
    """Confine this forked process, run the retry's worker in it, and exit.

    Nothing of the step is loaded unless the kernel confines the process.
    """
    try:
        capsule, results = os.dup(0), open(os.dup(1), "w", buffering=1)  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        try:
            _confine(folder, devices)
        except OSError as error:
            print(json.dumps({"outcome": "unconfined", "error": error.strerror}), file=results)
            os._exit(0)
        for name in _CACHES:
            os.environ[name] = tempfile.mkdtemp(dir=folder, prefix="")
        tempfile.tempdir = None
        files = overlay.Overlay(os.path.join(folder, "held"), [folder, *devices])
        stand_ins.install(files)
        gc.disable()  # imports are most of a retry, and collections are a good part of those
        worker = importlib.import_module(_WORKER)
        worker.main(capsule, lambda result: print(json.dumps(result), file=results), *arguments)
        os._exit(0)  # tearing down a dead CUDA context can abort or hang
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(1)


def _confine(folder: str, devices: list[str]) -> None:
    os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    libc.prctl(_SET_DEATH_SIGNAL, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # if memory runs out, the kernel ends this process and not the job
    if landlock.is_available():
        seccomp.install(seccomp.isolation())
        landlock.restrict(folder, [*devices, "/proc/self"])  # where CUDA names its threads
    else:
        seccomp.install([*seccomp.isolation(), *supervisor.submit()])
