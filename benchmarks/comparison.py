"""Count the bugs that SyncGuard and three other methods find in the programs of `tests/cases`.

This section needs a GPU. It has no deadline, and each program has a time limit of its own.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import io
import json
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import syncguard
from benchmarks.jobs import GPT2, ResNet50
from benchmarks.plan import Plan
from benchmarks.tables import Table
from benchmarks.training import Training, step_function
from benchmarks.workers import Deadline, Figures
from tests import gpu_lock
from tests.cases import correct, loaders, races, reported
from tests.harness import GUARDS, bugs, run, seed, until_found
from tests.processes import in_new_process


class Program(NamedTuple):
    """A `Program` is a case to run. One with no `rows` is a reported race, with its own loop."""

    kind: Any
    is_correct: bool
    rows: int | None

    def __str__(self) -> str:
        return f"{self.kind.__name__}(fixed={self.is_correct}, rows={self.rows})"


Outcome = bool | list[float] | str
"""This is whether a method raised an alarm, or the norms that a run ended with, or its error."""

_PLANTED = [*races.CASES, *(kind for kind in loaders.CASES if kind.device == "cuda")]
_COLUMNS = {
    "Reported races": [Program(kind, False, None) for kind in reported.CASES],
    "Planted bugs at 256 rows": [Program(kind, False, 256) for kind in _PLANTED],
    "At 16384 rows": [Program(kind, False, 16384) for kind in _PLANTED],
    "False alarms": [
        *(Program(kind, True, 256) for kind in (*_PLANTED, *correct.CASES)),
        *(Program(kind, True, None) for kind in reported.CASES),
    ],
}
_PROGRAMS = [program for programs in _COLUMNS.values() for program in programs]
_NORMAL, _GUARD, _SYNCHRONIZED = "Normal", "SyncGuard", "Normal against synchronized"
_SANITIZER, _BLOCKING = "PyTorch's stream sanitizer", "`CUDA_LAUNCH_BLOCKING=1`"
_METHODS = (_GUARD, _SYNCHRONIZED, _SANITIZER, _BLOCKING)
_STAGES = ({_NORMAL: 1, _GUARD: 3, _SYNCHRONIZED: 2, _BLOCKING: 2}, {_SANITIZER: 14})
"""Each stage maps its methods to the number of processes that run them, all at once. Each sync
waits for its process's turn on the GPU."""
_TIMED_JOBS = (ResNet50, GPT2)
_LONGEST_RUN_S = 90


class _Synchronized(TorchDispatchMode):
    """This waits for the GPU after every operator."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        torch.cuda.synchronize()
        return result


@contextlib.contextmanager
def _using(method: str) -> Iterator[None]:
    """Turn a method on. Launch blocking takes effect only if CUDA has not started yet."""
    with contextlib.ExitStack() as stack:
        if method == _BLOCKING:
            os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
        elif method == _SYNCHRONIZED:
            stack.enter_context(_Synchronized())
        elif method == _SANITIZER:
            from torch.cuda._sanitizer import cuda_sanitizer  # as TORCH_CUDA_SANITIZER=1 does

            cuda_sanitizer.enable()
            stack.callback(cuda_sanitizer.disable)
        yield


def _quietly(function: Callable[..., Any], *args: Any) -> Any:
    logging.disable(logging.WARNING)
    with contextlib.redirect_stderr(io.StringIO()):
        return function(*args)


def _guarded_report(program: Program) -> syncguard.Report:
    """Return the report on a program. A reported race gets default options."""
    if program.rows:
        case = program.kind(fixed=program.is_correct, rows=program.rows)
        return until_found("plain", case, stops=True)
    guards = {framework: make_guard() for framework, make_guard in GUARDS.items()}
    program.kind(guards.get, program.is_correct)
    reports = [guard.report for guard in guards.values()]
    return max(reports, key=lambda report: report._coverage.steps)


def _unguarded_tensors(program: Program) -> list[torch.Tensor]:
    """Run a program, and return its losses, the tensors that it kept and its weights."""
    if not program.rows:
        return program.kind(lambda framework: None, program.is_correct)
    case, losses = program.kind(fixed=program.is_correct, rows=program.rows), []
    case.register_forward_hook(lambda module, args, loss: losses.append(loss.detach()))
    run("plain", case, None)
    kept = [value for value in vars(case).values() if isinstance(value, torch.Tensor)]
    return [*losses, *kept, *case.parameters()]


def _outcome(method: str, program: Program) -> Outcome:
    seed()
    if method == _GUARD:
        report = _guarded_report(program)
        assert bugs(report) or report.checks, "silent, but no step was checked"
        return bool(bugs(report))
    try:
        with _using(method):
            tensors = _unguarded_tensors(program)
    except Exception as error:
        if type(error).__name__ != "CUDASanitizerErrors":
            raise
        return True
    return False if method == _SANITIZER else [one.double().norm().item() for one in tensors]


def _outcome_in_turn(method: str, program: Program) -> Outcome:
    """Run a program under the GPU's lock, and end the process if it takes too long."""
    with gpu_lock.holding(exclusive=getattr(program.kind, "can_fault", False)):
        faulthandler.dump_traceback_later(_LONGEST_RUN_S, exit=True, file=sys.__stderr__)
        try:
            return _outcome(method, program)
        finally:
            faulthandler.cancel_dump_traceback_later()


def _run_while_usable(method: str, programs: Sequence[Program], path: str) -> None:
    """Run programs and write their outcomes to a file, until one leaves the process unusable.

    A crash does that. So do the sanitizer and a library's old release, which cannot be unloaded.
    """
    gc.freeze()
    torch.set_num_threads(2)
    with open(path, "w", buffering=1) as outcomes:
        for program in programs:
            gc.collect()  # after a crash, freeing an earlier run's pinned memory would abort
            try:
                print(json.dumps(_outcome_in_turn(method, program)), file=outcomes)
            except Exception as error:
                reason = f"{type(error).__name__}: {error}".partition("\n")[0]
                print(json.dumps(reason), file=outcomes)
                break
            if method == _SANITIZER or program.kind in reported.IN_LIBRARIES:
                break


def _outcomes(method: str, programs: Sequence[Program]) -> dict[Program, Outcome]:
    """Return each program's outcome. They come through a file, as a process can die or hang."""
    outcomes: list[Outcome] = []
    while rest := programs[len(outcomes) :]:
        with tempfile.NamedTemporaryFile("r") as file:
            last = []
            try:
                in_new_process(_quietly, _run_while_usable, method, rest, file.name)
            except EOFError:
                last = ["the death of its process, or the time limit"]
            outcomes += [*map(json.loads, file), *last]
    return dict(zip(programs, outcomes, strict=False))


def _all_outcomes() -> dict[str, dict[Program, Outcome]]:
    """Return the outcomes by method.

    Other processes on the GPU would bring races out, so the bugs' normal runs have it alone.
    """
    buggy = [program for program in _PROGRAMS if not program.is_correct]
    sound = [program for program in _PROGRAMS if program.is_correct]
    outcomes = {_NORMAL: _outcomes(_NORMAL, buggy)} | {method: {} for method in _METHODS}
    for stage in _STAGES:
        with ThreadPoolExecutor(sum(stage.values())) as pool:
            parts = []
            for method, shares in stage.items():
                programs = sound if method == _NORMAL else _PROGRAMS
                for first in range(shares):
                    parts.append((method, pool.submit(_outcomes, method, programs[first::shares])))
            for method, part in parts:
                outcomes[method] |= part.result()
    return outcomes


def _is_alarm(outcome: Outcome, normal: Outcome) -> bool:
    """Return whether a method raised an alarm, or ended otherwise than the normal run.

    A run that ends in an error has found nothing, unless only the normal one does.
    """
    if not isinstance(outcome, list):
        return outcome is True
    if not isinstance(normal, list) or len(normal) != len(outcome):
        return True
    return not torch.allclose(torch.tensor(outcome), torch.tensor(normal), rtol=1e-4)


def _step_seconds(method: str, device: str) -> list[float]:
    """Return the mean time of a step under a method, for each of the timed jobs."""
    seconds, steps = [], 2 if method == _SANITIZER else 12
    with gpu_lock.holding(exclusive=True), _using(method):
        for job in _TIMED_JOBS:
            training = Training(job, device)
            step, times = step_function(training.job), []
            for _ in ("warm-up", "timed"):
                for _ in range(steps):
                    step(training.batches[0])
                times.append(training.clock())
            seconds.append((times[1] - times[0]) / steps)
    return seconds


def measure(plan: Plan, deadline: Deadline) -> Iterator[tuple[str, Figures]]:
    """Yield each method's figures. The guard's time is left to `overhead`, which is more exact."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(scratch)
        seconds = {
            method: in_new_process(_quietly, _step_seconds, method, plan.device)
            for method in (_NORMAL, _SYNCHRONIZED, _SANITIZER, _BLOCKING)
        }
        outcomes = _all_outcomes()
    for method in _METHODS:
        ours, normal = outcomes[method], outcomes[_NORMAL]
        alarms = {
            heading: {str(program): _is_alarm(ours[program], normal[program]) for program in column}
            for heading, column in _COLUMNS.items()
        }
        errors = {str(program): end for program, end in ours.items() if isinstance(end, str)}
        times = {"step_seconds": seconds.get(method), "normal_step_seconds": seconds[_NORMAL]}
        yield method, {"alarms": alarms, "errors": errors, **times}


def _cells(name: str, figures: Figures) -> list[str]:
    counts = [f"{sum(alarms.values())} of {len(alarms)}" for alarms in figures["alarms"].values()]
    if figures["step_seconds"] is None:
        return counts + [""] * len(_TIMED_JOBS)
    pairs = zip(figures["step_seconds"], figures["normal_step_seconds"], strict=True)
    return counts + [f"{seconds / normal:.1f}x" for seconds, normal in pairs]


TABLES = (Table(("Method", *_COLUMNS, *(f"{job.title} step" for job in _TIMED_JOBS)), _cells),)
