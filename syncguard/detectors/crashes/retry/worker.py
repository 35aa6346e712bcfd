"""The retry's process: runs a capsule once and writes down where it failed.

Its arguments are CAPSULE RESULT DEVICE eager|compiled.
"""

from __future__ import annotations

import gc
import json
import os
import random
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from syncguard.base import stacks
from syncguard.cuda import health
from syncguard.cuda.bounds import RULES, Arguments
from syncguard.cuda.kernel_overrides import Kernel, Overrides
from syncguard.detectors.crashes.retry import capsule, reducers
from syncguard.findings import Frame

_RUNS_WITHOUT_BLOCKING = 4


class _OutOfRange(BaseException):
    """Stops the step at a bad argument. It carries a dict that describes the fault."""


def _inspect(operator: str, args: Arguments, kernel: Kernel) -> Any:
    """Here a sync costs nothing, so every call is looked at."""
    rule = RULES[operator]
    for limit in rule.limits(args):
        values = limit.checked()
        outside = values[~((values >= limit.low) & (values <= limit.high))]
        if len(outside):
            range_ = {"low": limit.low, "high": limit.high, "bad_value": outside[0].item()}
            stack = [(each.file, each.line, each.function) for each in stacks.capture()]
            raise _OutOfRange({"operator": rule.name, "noun": limit.noun, "stack": stack, **range_})
    return kernel(*args)


def _prepare(contents: capsule.Contents, device: torch.device) -> None:
    for owner, attributes in contents.attributes:
        vars(owner).update(attributes)
    if contents.generators:
        seed, offset, host_state, python_state = contents.generators
        if host_state is not None:
            torch.set_rng_state(host_state)
        if python_state is not None:
            random.setstate(python_state)
        if device.type == "cuda":
            torch.cuda.default_generators[0].manual_seed(seed).set_offset(offset)


@stacks.boundary
def _run(contents: capsule.Contents, device: torch.device, inspects: bool) -> None:
    with ExitStack() as stack:
        if inspects:
            stack.callback(Overrides(_inspect, backend=device.type.upper()).close)
        stack.enter_context(torch.set_grad_enabled(contents.trains))
        if contents.autocast is not None:
            stack.enter_context(torch.autocast(device.type, contents.autocast))
        contents.run(contents.batch)


def _stack_of(error: BaseException) -> list[tuple[str, int, str]]:
    frames = traceback.walk_tb(error.__traceback__)
    places = [(each.f_code.co_filename, line, each.f_code.co_name) for each, line in frames]
    return [place for place in reversed(places) if not stacks.is_guard(place[0])]


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def attempt(path: Path, device: torch.device, compiled: bool) -> dict[str, Any]:
    blocking = device.type == "cpu" or os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        return {"outcome": "no device", "error": _describe(error)}
    try:
        if not compiled and capsule.read_header(path)["compiled"]:
            torch.compiler.set_stance("force_eager")
            reducers.compiler = "eager"
        contents = capsule.load(path, device)
        gc.freeze()
        gc.enable()
        _prepare(contents, device)
        # In a first run, loading each kernel waits for the GPU much as launch blocking does.
        for _ in range(1 if blocking else _RUNS_WITHOUT_BLOCKING):
            _run(contents, device, inspects=blocking)
    except _OutOfRange as fault:
        return {"outcome": "failed", **fault.args[0]}
    except torch.OutOfMemoryError as error:
        return {"outcome": "no device", "error": _describe(error)}
    except Exception as error:
        crashed = health.crash() is not None or (device.type == "cpu" and _is_bounds_error(error))
        outcome = "failed" if crashed else "broke"
        return {"outcome": outcome, "error": _describe(error), "stack": _stack_of(error)}
    if (late := health.crash()) is not None:
        return {"outcome": "failed", "error": _describe(late), "stack": []}
    return {"outcome": "passed"}


def _is_bounds_error(error: Exception) -> bool:
    """What the CPU raises where the GPU asserts. A Python list's IndexError is not one."""
    return "out of bounds" in str(error) or "index out of range in self" in str(error)


def main() -> None:
    path, result, device, mode = sys.argv[1:]
    found = attempt(Path(path), torch.device(device), mode == "compiled")
    found["source"] = stacks.site_of("", [Frame(*each) for each in found.get("stack", ())]).source
    Path(result).write_text(json.dumps(found))
    os._exit(0)  # tearing down a dead CUDA context can abort or hang
