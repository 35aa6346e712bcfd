"""Runs a capsule in child processes until the fault comes back, or the time is up."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from syncguard.cuda import neighbours
from syncguard.reporting import terminal
from syncguard.retry import capsule, turns

# With these set, the child would try to join the job that has just failed.
_JOB_VARIABLES = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("ACCELERATE_", "MASTER_", "TORCHELASTIC_", "SLURM_", "OMPI_", "PMI", "CUDA_LAUNCH_BLOCKING"),
)
# Inductor's pool of compilers needs /dev/shm, and the Hub is out of reach.
_CONFINED = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "HF_HUB_OFFLINE": "1"}
# The sandbox is imported under a name of its own, since importing `syncguard` imports torch.
_START = (
    "sys.modules['_syncguard_sandbox'] = package = type(sys)('_syncguard_sandbox'); "
    "package.__path__ = [sys.argv[1]]; from _syncguard_sandbox import keeper; "
    "keeper.detach(); keeper.main(int(sys.argv[2]), sys.argv[3:])"
)
_LOOKS_EVERY_S, _CLEARING_UP_S = 0.05, 10.0
_NO_TURN = "no retry ran: another job's retry on this host did not end within the time limit"
_LAST_OUTPUT_BYTES = 4096


class Culprit(NamedTuple):
    """A `Culprit` is a launch that is known to fault."""

    name: str
    grid: int
    file: str
    line: int


class Known(NamedTuple):
    """`Known` holds the kernel that faulted in the job, and whether its bad value was recorded.

    A retry can then stop before it faults the GPU a second time.
    """

    kernel: Culprit | None = None
    has_bad_value: bool = False
    """This is true if a breadcrumb recorded the bad value, so an eager retry will stop at it."""


_NOTHING_KNOWN = Known()


class TimeLimit:
    """A retry's attempts share one time limit, which any thread may cut short."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._ends_at = seconds, time.monotonic() + seconds

    def notice(self, purpose: str) -> str:
        """Return a message that says how long a retry may take, and that it looks for `purpose`."""
        left = max(0.0, self._ends_at - time.monotonic())
        return (
            f"Waiting up to {left:.0f} s for another process to run the step again, "
            f"to find {purpose}."
        )

    def cancel(self) -> None:
        self._ends_at = 0.0

    def has_time(self) -> bool:
        return time.monotonic() < self._ends_at


@dataclass
class Retry:
    """A `Retry` holds the outcomes of the attempts to run a failed step in another process."""

    tried: list[str] = field(default_factory=list)
    fault: dict[str, Any] | None = None
    """This is the child process's result, if the fault came back in a run with blocking launches,
    whose stack can be trusted."""
    how: str = ""
    at_the_culprit: dict[str, Any] | None = None
    """This is the child's result, if it stopped short of the kernel that is known to fault."""
    race_likely: bool = False
    passed: bool = False
    """This is true if any attempt ran the step to its end."""
    origin: dict[str, Any] | None = None
    """This describes the origin of a NaN or an infinity, if the retry reproduced one."""

    @classmethod
    def unpicklable(cls, cause: Exception) -> Retry:
        return cls([f"no retry ran: the step cannot be pickled ({type(cause).__name__}: {cause})"])


def trace(path: Path, gpu: int | None, limit: TimeLimit) -> Retry:
    """Look for the origin of a NaN in a capsule's traces."""
    retry = Retry()
    for device in dict.fromkeys((gpu, None)):
        result = _attempt(path, device, True, "trace", limit)
        retry.how = f"a retry on the {'CPU' if device is None else 'GPU'}"
        said = "it did not come back" if result["outcome"] == "passed" else _describe(result, limit)
        retry.tried.append(f"{retry.how}: {said}")
        retry.origin = result.get("origin")
        if result["outcome"] != "no device":
            break
    return retry


def run(path: Path, gpu: int | None, timeout_s: float, known: Known = _NOTHING_KNOWN) -> Retry:
    """Retry a capsule's step to find the line that fails, and tell the user if the wait is long."""
    limit, is_located = TimeLimit(timeout_s), known != _NOTHING_KNOWN
    purpose = "what the failed kernel was given" if is_located else "the line where the GPU failed"
    with terminal.announcing(limit.notice(purpose)):
        if gpu is None:
            return _run(path, gpu, limit, known)
        with turns.turn(limit.has_time) as is_ours:
            return _run(path, gpu, limit, known) if is_ours else Retry([_NO_TURN])


def _run(path: Path, gpu: int | None, limit: TimeLimit, known: Known) -> Retry:
    """Try each way to bring the fault back.

    Eager code goes first, since it starts sooner and shows the value.
    """
    compiled, retry = capsule.read_header(path)["compiled"], Retry()

    def attempt(name: str, gpu: int | None, blocking: bool, mode: str = "eager") -> str:
        stops_short = blocking and (known.kernel or (known.has_bad_value and mode == "eager"))
        if gpu is not None and not stops_short and neighbours.are_computing(gpu):
            retry.tried.append(f"{name}: not run, since other processes compute on that GPU")
            return "no device"
        culprit = known.kernel if blocking and gpu is not None else None
        result = _attempt(path, gpu, blocking, mode, limit, culprit)
        retry.tried.append(f"{name}: {_describe(result, limit)}")
        retry.passed |= result["outcome"] == "passed"
        retry.origin = retry.origin or result.get("origin")
        if result["outcome"] == "stopped":
            retry.at_the_culprit = result
        if result["outcome"] == "failed":
            retry.race_likely = not blocking
            if blocking and (result["stack"] or (known.kernel and result.get("is_backward"))):
                retry.fault, retry.how = result, name
        return str(result["outcome"])

    outcome = "no device"
    if gpu is not None:
        outcome = attempt("a retry with CUDA_LAUNCH_BLOCKING=1", gpu, True)
    if outcome == "no device":
        attempt("a retry on the CPU", None, True)
    if outcome == "no device" or retry.origin:
        return retry
    if outcome == "passed" and compiled:
        outcome = attempt("a compiled retry with CUDA_LAUNCH_BLOCKING=1", gpu, True, "compiled")
    if outcome == "passed":
        attempt("a retry without launch blocking", gpu, False, "compiled" if compiled else "eager")
    return retry


def _describe(result: dict[str, Any], limit: TimeLimit) -> str:
    error = result.get("error")
    return {
        "failed": "the fault came back",
        "stopped": "it stopped short of the fault",
        "passed": "the step ran without a fault",
        "timed out": f"ended at the time limit of {limit.seconds:g} s",
        "unconfined": f"not run, since this system cannot keep it from the job's files ({error})",
        "no device": f"could not get the GPU or its memory ({error})",
        "broke": f"could not run the step ({error})",
    }[result["outcome"]]


def _attempt(
    path: Path,
    gpu: int | None,
    blocking: bool,
    mode: str,
    limit: TimeLimit,
    culprit: Culprit | None = None,
) -> Any:
    arguments = "cpu" if gpu is None else "cuda:0", mode, json.dumps(culprit)
    with (
        path.open("rb") as source,
        tempfile.TemporaryFile() as results,
        tempfile.TemporaryFile() as output,
    ):
        variables = environment(gpu, blocking) | _CONFINED
        keeper = start_keeper(arguments, variables, (source, results, output))
        try:
            while keeper.poll() is None and limit.has_time():
                with suppress(subprocess.TimeoutExpired):
                    keeper.wait(_LOOKS_EVERY_S)
            status = keeper.poll()
        finally:
            _end(keeper)
        results.seek(0)
        for line in reversed(results.readlines()):
            if line.startswith(b'{"outcome"') and line.endswith(b"\n"):
                return json.loads(line)
        if status is None:
            return {"outcome": "timed out"}
        output.seek(max(0, output.seek(0, os.SEEK_END) - _LAST_OUTPUT_BYTES))
        last = output.read().decode(errors="replace").strip().rpartition("\n")[2]
        return {"outcome": "broke", "error": f"exit status {status}: {last}"}


def start_keeper(
    arguments: Sequence[str], variables: dict[str, str], streams: Sequence[IO[bytes]]
) -> subprocess.Popen[bytes]:
    """Start the process that runs one attempt.

    With these options `Popen` uses `posix_spawn`. Otherwise it would wait for a pipe to close,
    which a loader's worker keeps open if another thread forks it at that moment.
    """
    command = python_command(_START, Path(__file__).with_name("sandbox"), os.getpid(), *arguments)
    stdin, stdout, stderr = streams
    return subprocess.Popen(
        command, env=variables, stdin=stdin, stdout=stdout, stderr=stderr, close_fds=False
    )


def _end(keeper: subprocess.Popen[bytes]) -> None:
    """Terminate a keeper process, and wait up to `_CLEARING_UP_S` seconds for it to exit.

    The signal is repeated, since a keeper that is just starting may still ignore it.
    """
    gives_up_at = time.monotonic() + _CLEARING_UP_S
    while keeper.poll() is None and time.monotonic() < gives_up_at:
        keeper.terminate()
        with suppress(subprocess.TimeoutExpired):
            keeper.wait(_LOOKS_EVERY_S)


def python_command(code: str, *arguments: object) -> list[str]:
    """Return a command that runs Python code without the working directory on `sys.path`.

    Python 3.10 has no -P for that.
    """
    safe_path = "import sys; sys.path[:] = filter(None, sys.path)"
    return [sys.executable, "-c", f"{safe_path}; {code}", *map(str, arguments)]


def environment(gpu: int | None, blocking: bool) -> dict[str, str]:
    variables = {k: v for k, v in os.environ.items() if not k.startswith(_JOB_VARIABLES)}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    one = "" if gpu is None else visible.split(",")[gpu] if visible else str(gpu)
    home = str(Path(__file__).parents[2])
    if not home.endswith("-packages"):  # run from a checkout
        paths = [*filter(None, [variables.get("PYTHONPATH")]), home]
        variables["PYTHONPATH"] = os.pathsep.join(paths)
    variables |= {"CUDA_VISIBLE_DEVICES": one, "SYNCGUARD": "off", "WANDB_MODE": "disabled"}
    return variables | ({"CUDA_LAUNCH_BLOCKING": "1"} if blocking else {})
