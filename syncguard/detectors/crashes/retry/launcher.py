"""Runs a capsule in child processes until the fault comes back, or the time is up."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from syncguard.detectors.crashes.retry import capsule

# With these set, the child would try to join the job that has just failed.
_JOB_VARIABLES = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("ACCELERATE_", "MASTER_", "TORCHELASTIC_", "SLURM_", "OMPI_", "PMI", "CUDA_LAUNCH_BLOCKING"),
)
# Imports are most of a retry, and collections are a good part of those.
_START = (
    "import gc; gc.disable(); from syncguard.detectors.crashes.retry.worker import main; main()"
)


@dataclass
class Retry:
    """What the attempts to run a crashed step again have shown."""

    tried: list[str] = field(default_factory=list)
    fault: dict[str, Any] | None = None
    """What the child wrote, if the fault came back where its line can be trusted."""
    how: str = ""
    race_likely: bool = False
    passed: bool = False
    """Whether any attempt ran the step to its end."""
    origin: dict[str, Any] | None = None
    """Where a NaN or an infinity began, if that came back."""

    @classmethod
    def unpicklable(cls, cause: Exception) -> Retry:
        return cls([f"no retry ran: the step cannot be pickled ({type(cause).__name__}: {cause})"])


def trace(path: Path, gpu: int | None, timeout_s: float) -> Retry:
    """Look for the origin of a NaN in a capsule's traces."""
    retry, deadline = Retry(), time.monotonic() + timeout_s
    for device in dict.fromkeys((gpu, None)):
        result = _attempt(path, device, True, "trace", deadline - time.monotonic())
        retry.how = f"a retry on the {'CPU' if device is None else 'GPU'}"
        said = (
            "it did not come back"
            if result["outcome"] == "passed"
            else _describe(result, timeout_s)
        )
        retry.tried.append(f"{retry.how}: {said}")
        retry.origin = result.get("origin")
        if result["outcome"] != "no device":
            break
    return retry


def run(path: Path, gpu: int | None, timeout_s: float) -> Retry:
    """Eager code goes first even for a compiled step: it starts sooner, and shows the value."""
    compiled = capsule.read_header(path)["compiled"]
    retry = Retry()
    deadline = time.monotonic() + timeout_s

    def attempt(name: str, gpu: int | None, blocking: bool, mode: str = "eager") -> str:
        result = _attempt(path, gpu, blocking, mode, deadline - time.monotonic())
        retry.tried.append(f"{name}: {_describe(result, timeout_s)}")
        retry.passed |= result["outcome"] == "passed"
        retry.origin = retry.origin or result.get("origin")
        if result["outcome"] == "failed":
            retry.race_likely = not blocking
            if blocking and result["stack"]:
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


def _describe(result: dict[str, Any], timeout_s: float) -> str:
    return {
        "failed": "the fault came back",
        "passed": "the step ran without a fault",
        "timed out": f"ended at the time limit of {timeout_s:g} s",
        "no device": f"could not get the GPU or its memory ({result.get('error')})",
        "broke": f"could not run the step ({result.get('error')})",
    }[result["outcome"]]


def _attempt(path: Path, gpu: int | None, blocking: bool, mode: str, seconds: float) -> Any:
    with tempfile.TemporaryDirectory(prefix="syncguard-") as scratch:
        result, log = Path(scratch, "result.json"), Path(scratch, "log")
        device = "cpu" if gpu is None else "cuda:0"
        with log.open("wb") as output:
            child = subprocess.Popen(
                python_command(_START, path, result, device, mode),
                env=environment(gpu, blocking),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            child.wait(max(seconds, 0.0))
        except subprocess.TimeoutExpired:
            if not result.exists():
                return {"outcome": "timed out"}
        finally:
            _end(child)
        if result.exists():
            return json.loads(result.read_text())
        last = log.read_text(errors="replace").strip().rpartition("\n")[2]
        return {"outcome": "broke", "error": f"exit status {child.returncode}: {last}"}


def _end(child: subprocess.Popen[bytes]) -> None:
    """Whatever the step has started goes with it, such as the compiler's workers."""
    try:
        os.killpg(child.pid, signal.SIGKILL)
    except (AttributeError, OSError):
        child.kill()
    child.wait()


def python_command(code: str, *arguments: object) -> list[str]:
    """The working directory's files must not hide a module. Python 3.10 has no -P for that."""
    safe_path = "import sys; sys.path[:] = filter(None, sys.path)"
    return [sys.executable, "-c", f"{safe_path}; {code}", *map(str, arguments)]


def environment(gpu: int | None, blocking: bool) -> dict[str, str]:
    variables = {k: v for k, v in os.environ.items() if not k.startswith(_JOB_VARIABLES)}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    one = "" if gpu is None else visible.split(",")[gpu] if visible else str(gpu)
    home = str(Path(__file__).parents[4])
    if not home.endswith("-packages"):  # run from a checkout
        paths = [*filter(None, [variables.get("PYTHONPATH")]), home]
        variables["PYTHONPATH"] = os.pathsep.join(paths)
    variables |= {"CUDA_VISIBLE_DEVICES": one, "SYNCGUARD": "off", "WANDB_MODE": "disabled"}
    return variables | ({"CUDA_LAUNCH_BLOCKING": "1"} if blocking else {})
