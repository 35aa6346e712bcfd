"""Run the sections one after another, each within its share of the time.

A section is a module with `measure(plan, deadline)`, which yields each case's name and raw figures,
and `TABLES`, which judge and show them. This module imports them, and torch, only when it is run.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import platform
import re
import subprocess
import sys
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from benchmarks.tables import Result
from benchmarks.workers import Deadline, Figures, Link, WorkerError, forked

if TYPE_CHECKING:
    from benchmarks.plan import Plan

ROOT = Path(__file__).parents[1]

START_UP_S = 40
ALLOWANCES_S = {
    "checks": 130,
    "searches": 50,
    "scaling": 35,
    "host-syncs": 15,
    "overhead": 255,
    "crashes": 45,
}
"""This maps each section to its seconds, in the order in which they run. With the start-up they add
up to 9 minutes 30 seconds. Time that a section leaves goes to the later ones. `overhead` comes
late, since more time makes it more exact, and `crashes` comes last, since it faults the GPU."""
BESIDE, _BESIDE_S = "journal", 400
"""This section runs beside the others, for at most so long."""
UNTIMED = "comparison"
"""This section takes many minutes and downloads old releases, so it runs only when it is named."""
SECTIONS = (*ALLOWANCES_S, BESIDE, UNTIMED)

_SLOW_IMPORTS = (
    "torch._inductor.compile_fx",
    "torchvision",
    "transformers.models.gpt2.modeling_gpt2",
)
_LIBRARIES = ("torch", "lightning", "ignite", "transformers", "torchvision")


class UsageError(Exception):
    """The run cannot start as it was asked to."""


def section(name: str) -> ModuleType:
    return importlib.import_module(f"benchmarks.{name.replace('-', '_')}")


def _build_recorder() -> None:
    """Build the C extension. Without it nothing is recorded, and the guard would seem cheaper."""
    subprocess.run([sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"], cwd=ROOT)
    if not any(ROOT.glob("syncguard/**/*.so")):
        raise UsageError("the recorder could not be built. It needs setuptools and a C compiler.")


def _import_everything(device: str) -> None:
    """Import here what would otherwise be imported by every worker, and leave CUDA unstarted."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or a look for GPUs spoils CUDA in forks
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool would import torch in timed turns
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    os.environ.pop("SYNCGUARD", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or a crash's retry compiles torch again
    sys.dont_write_bytecode = False
    if device == "cuda":
        _build_recorder()
    gc.disable()  # collections are a good part of the time that imports take
    importlib.import_module("benchmarks.training")
    for name in _SLOW_IMPORTS:
        with contextlib.suppress(ImportError):  # only the jobs that need it fail
            importlib.import_module(name)
    gc.enable()


def _describe_machine(device: str, link: Link) -> dict[str, Any]:
    import torch

    import syncguard

    processors = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    hardware = f"{len(os.sched_getaffinity(0))} cores ({(processors or [platform.machine()])[0]})"
    if device == "cuda":
        hardware = f"one {torch.cuda.get_device_name()} and {hardware}"
    versions = {"SyncGuard": syncguard.__version__, "Python": platform.python_version()}
    versions |= {name: sys.modules[name].__version__ for name in _LIBRARIES if name in sys.modules}
    return {"device": device, "hardware": hardware, "versions": versions}


def _machine(device: str, deadline: Deadline) -> dict[str, Any]:
    """Return the device, the hardware and the versions, as a forked worker sees them.

    Asking a worker also shows at once whether a fork can use the device.
    """
    with forked([partial(_describe_machine, device)]) as (worker,):
        try:
            return worker.receive(deadline)
        except WorkerError as error:
            raise UsageError(
                f"{error.figures['details']}\nA worker cannot use the device {device!r}. "
                "Without an NVIDIA GPU, pass --device cpu."
            ) from None


def _plan(device: str, jobs: Sequence[str] | None, most_rounds: int) -> Plan:
    from benchmarks.jobs import JOBS
    from benchmarks.plan import Plan

    if unknown := [name for name in jobs or () if name not in JOBS]:
        raise UsageError(f"--jobs takes {', '.join(JOBS)}, but got {', '.join(unknown)}")
    return Plan(device, [job for name, job in JOBS.items() if name in (jobs or JOBS)], most_rounds)


def _cases(name: str, plan: Plan, deadline: Deadline, link: Link | None = None) -> Figures:
    """Return a section's figures, and its time. An error keeps the cases that came before it."""
    cases, started = {}, time.monotonic()
    try:
        for case, figures in section(name).measure(plan, deadline):
            cases[case] = figures
            print(f"{name}, after {time.monotonic() - started:.0f} s: {case}", file=sys.stderr)
    except Exception:
        cases["The section itself"] = WorkerError("failed", traceback.format_exc()).figures
    return {"cases": cases, "seconds": time.monotonic() - started}


def _timed_sections(
    names: Iterable[str], plan: Plan, end: Deadline
) -> Iterator[tuple[str, Figures]]:
    waiting = {name: seconds for name, seconds in ALLOWANCES_S.items() if name in names}
    for name, seconds in list(waiting.items()):
        yield name, _cases(name, plan, end.share(seconds / sum(waiting.values())))
        del waiting[name]


def _all_sections(
    names: Sequence[str], plan: Plan, end: Deadline, end_beside: Deadline
) -> Iterator[tuple[str, Figures]]:
    with forked([partial(_cases, BESIDE, plan, end_beside)] * (BESIDE in names)) as beside:
        yield from _timed_sections(names, plan, end)
        for worker in beside:
            try:
                yield BESIDE, worker.receive(end_beside)
            except WorkerError as error:
                yield BESIDE, {"cases": {"The section itself": error.figures}, "seconds": 0.0}


def measure(
    names: Sequence[str],
    device: str,
    jobs: Sequence[str] | None,
    minutes: float | None,
    most_rounds: int,
) -> Iterator[tuple[str, Result]]:
    """Yield each section's result as soon as it is there.

    Args:
        names: The sections to run. If there are none, all those with a time allowance.
        device: "cuda" or "cpu".
        jobs: The jobs to train, or None for all.
        minutes: The time that the run may take, or None for the sum of its allowances.
        most_rounds: The most rounds that a comparison by turns may take.
    """
    from tests import gpu_lock

    names = names or [*ALLOWANCES_S, BESIDE]
    if UNTIMED in names and device != "cuda":
        raise UsageError(f"the section `{UNTIMED}` needs a GPU")
    in_turn_s = sum(seconds for name, seconds in ALLOWANCES_S.items() if name in names)
    total_s = START_UP_S + max(in_turn_s, _BESIDE_S * (BESIDE in names))
    stretch = 60 * minutes / total_s if minutes else 1

    with gpu_lock.holding(exclusive=True) if device == "cuda" else contextlib.nullcontext():
        end = Deadline.after(stretch * (START_UP_S + in_turn_s))
        end_beside = Deadline.after(stretch * min(total_s, START_UP_S + _BESIDE_S))
        _import_everything(device)
        plan = _plan(device, jobs, most_rounds)
        common = {
            "machine": _machine(device, Deadline.after(START_UP_S)),
            "has_every_job": not jobs,
        }
        for name, measured in _all_sections(names, plan, end, end_beside):
            yield name, common | measured
    if UNTIMED in names:  # its processes take the lock themselves
        yield UNTIMED, common | _cases(UNTIMED, plan, Deadline.after(0))
