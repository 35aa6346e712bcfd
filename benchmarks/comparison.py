"""SyncGuard beside three other ways to look for the same bugs."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import syncguard
from benchmarks.timing import MODELS, alone, seconds_per_step, training
from tests.cases import correct, loaders, races
from tests.harness import bugs, guarded, run, seed

BUGGY = [*races.CASES, *(kind for kind in loaders.CASES if kind.device == "cuda")]
PROGRAMS = [
    *((kind, False) for kind in BUGGY),
    *((kind, True) for kind in BUGGY),
    *((kind, True) for kind in correct.CASES),
]
METHODS = ("SyncGuard", "normal against synchronized", "stream sanitizer", "launch blocking")
_SHARES = 3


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
        from torch.cuda._sanitizer import CUDASanitizer

        return CUDASanitizer()
    return Synchronized() if method == "normal against synchronized" else contextlib.nullcontext()


def _outcome(method, kind, fixed):
    """Whether the method raised an alarm, or else the values that the run ended with."""
    seed()
    if method == "SyncGuard":
        return bool(bugs(guarded("plain", kind(fixed=fixed))))
    context, case, losses = _using(method), kind(fixed=fixed), []
    case.register_forward_hook(lambda module, args, loss: losses.append(loss.detach()))
    if method == "stream sanitizer":
        context.enable()
        try:
            run("plain", case, None, steps=8)
        except Exception as error:
            return type(error).__name__ == "CUDASanitizerErrors"
        finally:
            context.disable()
        return False
    with context:
        run("plain", case, None, steps=8)
    kept = [each for each in vars(case).values() if isinstance(each, torch.Tensor)]
    return [each.double().norm().item() for each in (*losses, *kept, *case.parameters())]


def _outcomes(method, programs):
    return [_outcome(method, *program) for program in programs]


def _all_outcomes(pool, method):
    """The sanitizer's state outlives an error, so it gets a process for each program."""
    shares = len(PROGRAMS) if method == "stream sanitizer" else _SHARES
    parts = [pool.submit(alone, _outcomes, method, PROGRAMS[i::shares]) for i in range(shares)]
    return lambda: [parts[i % shares].result()[i // shares] for i in range(len(PROGRAMS))]


def _differ(one, other):
    return not torch.allclose(torch.tensor(one), torch.tensor(other), rtol=1e-4)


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
        with contexts[method], syncguard.Guard(every_n_steps=10**9) as guard:
            wrap = guard.wrap if method == "SyncGuard" else lambda step: step
            seconds[method] = [
                seconds_per_step(wrap(s), b, 12, warm_up=4) for s, b in jobs.values()
            ]
    return seconds


def table():
    with ThreadPoolExecutor(12) as pool:
        pending = {method: _all_outcomes(pool, method) for method in ("normal", *METHODS)}
        outcomes = {method: collect() for method, collect in pending.items()}
    seconds = alone(_step_seconds, ["normal", *METHODS[:3]]) | alone(_step_seconds, METHODS[3:])
    yield (
        f"| Method | Found, of {len(BUGGY)} | False alarms, of {len(PROGRAMS) - len(BUGGY)} | "
        + (" | ".join(f"{name} step" for name in MODELS) + " |")
    )
    yield "|---|--:|--:|--:|--:|"
    for method in METHODS:
        alarms = [
            each if isinstance(each, bool) else _differ(each, normal)
            for each, normal in zip(outcomes[method], outcomes["normal"], strict=True)
        ]
        costs = (f"{a / b:.2f}x" for a, b in zip(seconds[method], seconds["normal"], strict=True))
        found, false = sum(alarms[: len(BUGGY)]), sum(alarms[len(BUGGY) :])
        yield f"| {method} | {found} | {false} | {' | '.join(costs)} |"
