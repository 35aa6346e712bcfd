"""SyncGuard beside three other ways to look for the same bugs."""

import contextlib
import faulthandler
import gc
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import syncguard
from benchmarks.timing import MODELS, NEVER, alone, seconds_per_step, training
from tests import gpu_lock
from tests.cases import correct, loaders, races, reported
from tests.harness import GUARDS, bugs, run, seed, until_found

BUGGY = [*races.CASES, *(kind for kind in loaders.CASES if kind.device == "cuda")]
CORRECT = [*BUGGY, *correct.CASES]
COLUMNS = {
    f"Found at 256 rows, of {len(BUGGY)}": [(kind, False, 256) for kind in BUGGY],
    "At 16384 rows": [(kind, False, 16384) for kind in BUGGY],
    f"False alarms, of {len(CORRECT)}": [(kind, True, 256) for kind in CORRECT],
    f"Reported races found, of {len(reported.CASES)}": [(k, False, None) for k in reported.CASES],
    "False alarms on their twins": [(kind, True, None) for kind in reported.CASES],
}
PROGRAMS = [program for programs in COLUMNS.values() for program in programs]
METHODS = ("SyncGuard", "normal against synchronized", "stream sanitizer", "launch blocking")
_STAGES = (
    {"normal": 1, "SyncGuard": 3, "normal against synchronized": 2, "launch blocking": 2},
    {"stream sanitizer": 14},
)
"""How many processes run at once. Each sync waits for its process's turn on the GPU."""
_LONGEST_RUN_S = 90


class Synchronized(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        torch.cuda.synchronize()
        return result


def _using(method):
    if method == "launch blocking":
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    if method == "stream sanitizer":
        from torch.cuda._sanitizer import cuda_sanitizer  # what TORCH_CUDA_SANITIZER=1 enables

        return cuda_sanitizer
    return Synchronized() if method == "normal against synchronized" else contextlib.nullcontext()


def _guarded_report(kind, fixed, rows):
    """With no `rows` it is a reported race, which has its own loop and gets default options."""
    if rows:
        return until_found("plain", kind(fixed=fixed, rows=rows), stops=True)
    guards = {framework: make() for framework, make in GUARDS.items()}
    kind(guards.get, fixed)
    return max((each.report for each in guards.values()), key=lambda each: each._coverage.steps)


def _unguarded_tensors(kind, fixed, rows, context):
    if not rows:
        with context:
            return kind(lambda framework: None, fixed)
    case, losses = kind(fixed=fixed, rows=rows), []
    case.register_forward_hook(lambda module, args, loss: losses.append(loss.detach()))
    with context:
        run("plain", case, None)
    kept = [each for each in vars(case).values() if isinstance(each, torch.Tensor)]
    return [*losses, *kept, *case.parameters()]


def _outcome(method, *program):
    """Whether the method raised an alarm, or else the values that the run ended with."""
    seed()
    context = _using(method)
    if method == "SyncGuard":
        report = _guarded_report(*program)
        assert bugs(report) or report.checks, "silent, but no step was checked"
        return bool(bugs(report))
    if method == "stream sanitizer":
        context.enable()
        try:
            _unguarded_tensors(*program, contextlib.nullcontext())
        except Exception as error:
            if type(error).__name__ != "CUDASanitizerErrors":
                raise
            return True
        finally:
            context.disable()
        return False
    return [each.double().norm().item() for each in _unguarded_tensors(*program, context)]


def _outcome_in_turn(method, kind, *settings):
    with gpu_lock.holding(exclusive=getattr(kind, "can_fault", False)):
        faulthandler.dump_traceback_later(_LONGEST_RUN_S, exit=True, file=sys.__stderr__)
        try:
            return _outcome(method, kind, *settings)
        finally:
            faulthandler.cancel_dump_traceback_later()


def _until_spoilt(method, programs, path):
    """A crash spoils the process. So do the sanitizer and a library's release, which stay."""
    gc.freeze()
    torch.set_num_threads(2)
    with open(path, "w", buffering=1) as outcomes:
        for program in programs[: 1 if method == "stream sanitizer" else None]:
            gc.collect()  # after a crash, freeing an earlier run's pinned memory would abort
            try:
                print(json.dumps(_outcome_in_turn(method, *program)), file=outcomes)
            except Exception as error:
                reason = f"{type(error).__name__}: {error}".partition("\n")[0]
                print(json.dumps(reason), file=outcomes)
                break
            if program[0] in reported.IN_LIBRARIES:
                break


def _outcomes(method, programs):
    """They come back through a file, because a process can die or hang."""
    outcomes, started = [], time.perf_counter()
    while rest := programs[len(outcomes) :]:
        with tempfile.NamedTemporaryFile("r") as file:
            last = []
            try:
                alone(_until_spoilt, method, rest, file.name)
            except EOFError:
                last = ["the death of its process, or the time limit"]
            outcomes += [*map(json.loads, file), *last]
    seconds = time.perf_counter() - started
    print(f"{method}: {len(programs)} programs in {seconds:.0f} s", file=sys.stderr)
    return dict(zip(programs, outcomes, strict=False))


def _all_outcomes():
    """Other processes on the GPU would bring races out, so their normal runs have it alone."""
    buggy, sound = ([each for each in PROGRAMS if each[1] is fixed] for fixed in (False, True))
    outcomes = {"normal": _outcomes("normal", buggy)} | {method: {} for method in METHODS}
    for stage in _STAGES:
        with ThreadPoolExecutor(sum(stage.values())) as pool:
            parts = []
            for method, shares in stage.items():
                programs = sound if method == "normal" else PROGRAMS
                for first in range(shares):
                    parts.append((method, pool.submit(_outcomes, method, programs[first::shares])))
            for method, part in parts:
                outcomes[method] |= part.result()
    return outcomes


def _is_alarm(outcome, normal):
    """A run that ends in an error has found nothing, unless only the normal one does."""
    if not isinstance(outcome, list):
        return outcome is True
    if not isinstance(normal, list) or len(normal) != len(outcome):
        return True
    return not torch.allclose(torch.tensor(outcome), torch.tensor(normal), rtol=1e-4)


def _step_seconds(methods):
    """The sanitizer slows a process for good, so it comes last."""
    contexts = {method: _using(method) for method in methods if method != "stream sanitizer"}
    jobs, seconds = {name: training(make()) for name, make in MODELS.items()}, {}
    for method in methods:
        if method == "stream sanitizer":
            (sanitizer := _using(method)).enable()
            seconds[method] = [seconds_per_step(*job, 2, warm_up=1) for job in jobs.values()]
            sanitizer.disable()
            continue
        with contexts[method], syncguard.Guard(every_n_steps=NEVER) as guard:
            wrap = guard.wrap if method == "SyncGuard" else lambda step: step
            seconds[method] = [
                seconds_per_step(wrap(s), b, 12, warm_up=4) for s, b in jobs.values()
            ]
    return seconds


def table():
    outcomes = _all_outcomes()
    seconds = alone(_step_seconds, ["normal", *METHODS[:3]]) | alone(_step_seconds, METHODS[3:])
    headings = ["Method", *COLUMNS, *(f"{name} step" for name in MODELS)]
    yield f"| {' | '.join(headings)} |"
    yield "|---" + "|--:" * (len(headings) - 1) + "|"
    alarms = {
        method: {p for p in PROGRAMS if _is_alarm(outcomes[method][p], outcomes["normal"][p])}
        for method in METHODS
    }
    for method in METHODS:
        counts = (str(len(alarms[method].intersection(each))) for each in COLUMNS.values())
        costs = (f"{a / b:.2f}x" for a, b in zip(seconds[method], seconds["normal"], strict=True))
        yield f"| {' | '.join((method, *counts, *costs))} |"
    for method in METHODS:
        for heading, programs in COLUMNS.items():
            wrong = [p[0].__name__ for p in programs if (p in alarms[method]) == p[1]]
            if wrong:
                yield f"{method}, wrong under '{heading}': {', '.join(wrong)}"
    for method, each in outcomes.items():
        for (kind, _, rows), outcome in each.items():
            if isinstance(outcome, str):
                size = f" at {rows} rows" if rows else ""
                yield f"{method}, {kind.__name__}{size}, ended in {outcome}"
