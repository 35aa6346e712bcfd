"""Runs a capsule in the retry's process, and writes down where it failed and then why.

The keeper imports it once the process is confined. Each run starts from a fresh load.
"""

from __future__ import annotations

import gc
import json
import math
import os
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from syncguard.base import layers, stacks, torch_private
from syncguard.cuda import cupti, health
from syncguard.cuda.bounds import RULES, Arguments
from syncguard.cuda.kernel_names import Maker, maker_of
from syncguard.cuda.kernel_overrides import Kernel, Overrides
from syncguard.retry import capsule, operands, reducers, saved_batch, tracer
from syncguard.retry.launcher import Culprit
from syncguard.runtime.adapter import loss_in
from syncguard.state import rng

_RUNS_WITHOUT_BLOCKING = 4
_MOST_FIELDS = 4
_SMALL_BYTES = 16 << 20
Result = dict[str, Any]


class _OutOfRange(BaseException):
    """This exception stops the step at a bad argument, and carries a dict that describes it."""


@dataclass
class _Attempt:
    """An attempt runs a capsule on one device, as often as it takes to explain the failure."""

    path: Path
    device: torch.device
    is_blocking: bool
    tell: Callable[[Result], object]
    culprit: Culprit | None = None
    """This is the launch that is known to fault. The first run stops just before it."""
    _tracer: tracer.Tracer | None = None
    _is_in_inspected: bool = False

    def run(self, trace: int | None = None, edit: Callable[[Any], None] | None = None) -> Result:
        """Load the capsule, run one of its steps, and return a dict that describes the outcome.

        `trace` picks a step of `Contents.traces` to search for a NaN, in place of the main step.
        `edit` changes the batch in place first.
        """
        try:
            self._tracer = None
            is_small = self.device.type == "cpu" and self.path.stat().st_size < _SMALL_BYTES
            if gc.isenabled() and not is_small:  # free an earlier run's model, which is slow
                gc.unfreeze()
                gc.collect()
            with tracer.no_loss_scale():
                contents, self._modules = capsule.load(self.path, self.device)
                gc.freeze()
                gc.enable()
                self.phases = [phases for _, phases in contents.traces]
                often_bad = contents.often_bad
                contents = contents if trace is None else contents.traces[trace][0]
                if edit is None:
                    self._fields = [
                        (p, t.cpu().clone()) for p, t in saved_batch.fields(contents.batch)
                    ]
                else:
                    edit(contents.batch)
                if trace is not None:
                    fields = saved_batch.fields(contents.batch)
                    self._tracer = tracer.Tracer(self._modules, fields, often_bad)
                _prepare(contents, self.device)
                # In a first run, loading each kernel waits for the GPU much as blocking does.
                for _ in range(1 if self.is_blocking else _RUNS_WITHOUT_BLOCKING):
                    self._step(contents)
        except _OutOfRange as fault:
            return {"outcome": "failed", **fault.args[0]}
        except tracer.Reached as reached:
            return {"outcome": "passed", "origin": reached.origin, "reached": reached.phase}
        except torch.OutOfMemoryError as error:
            return {"outcome": "no device", "error": _describe(error)}
        except (Exception, SystemExit) as error:
            is_cpu = self.device.type == "cpu"
            crashed = health.crash() is not None or (is_cpu and _is_bounds_error(error))
            failure = {"error": _describe(error), **_place(stacks.of_error(error))}
            if not crashed:
                return {"outcome": "broke", **failure}
            return {"outcome": "failed", **failure, "operands": operands.of_error(error)}
        if (late := health.crash()) is not None:
            return {"outcome": "failed", "error": _describe(late), **_place(())}
        return {"outcome": "passed"}

    @stacks.boundary
    def _step(self, contents: capsule.Contents) -> None:
        with ExitStack() as stack:
            if self.is_blocking:
                stack.callback(Overrides(self._inspect, backend=self.device.type.upper()).close)
            if self.culprit is not None:
                stack.callback(setattr, self, "culprit", None)
                if not stack.enter_context(cupti.before_kernels(self._stop_short)):
                    raise RuntimeError("without CUPTI it cannot stop short of the faulting kernel")
            stack.enter_context(torch.set_grad_enabled(contents.trains))
            if contents.autocast is not None:
                stack.enter_context(torch.autocast(self.device.type, contents.autocast))
            if self._tracer is not None:
                stack.enter_context(self._tracer.tracing())
            try:
                loss = loss_in(contents.run(contents.batch))
            except SystemExit:
                if self._tracer is None or self._tracer.last_number is None:
                    raise
                raise tracer.Reached(self._tracer.last_number) from None
            except Exception as error:
                if self._tracer and self._tracer.last_input and tracer.is_about_non_finite(error):
                    raise tracer.Reached(self._tracer.last_input) from None
                raise
        if self._tracer is not None:
            if isinstance(loss, float) and not math.isfinite(loss):
                raise tracer.Reached(self._tracer.last_read)
            self._tracer.stop_at([loss] if isinstance(loss, torch.Tensor) else [])
            self._tracer.stop_at_weights()

    def _inspect(self, operator: str, args: Arguments, kernel: Kernel) -> Any:
        """Run an operator, or raise `_OutOfRange` if one of its arguments is out of range.

        The test syncs, which costs nothing in a retry.
        """
        rule = RULES[operator]
        for limit in rule.limits(args):
            values = limit.checked()
            is_bad = ~((values >= limit.low) & (values <= limit.high))
            if is_bad.any():
                running = layers.running_module()
                layer = next((n for m, n in self._modules.items() if id(m) == running), "")
                rows, count = tracer.rows_of(is_bad)
                raise _OutOfRange(
                    {"operator": rule.name, "noun": limit.noun, "layer": layer}
                    | {"low": limit.low, "high": limit.high, "bad_value": values[is_bad][0].item()}
                    | {"bad_rows": rows, "row_count": count, **_place(stacks.capture())}
                    | {"is_backward": torch_private.in_backward()}
                    | {"origin": self._tracer and self._tracer.origin_of(limit.values)}
                )
        self._is_in_inspected = True
        try:
            return kernel(*args)
        finally:
            self._is_in_inspected = False

    def _stop_short(self, name: str, grid: int) -> None:
        """Report and exit just before the launch that is known to fault, as none can be refused.

        An operator whose arguments are in range is safe, whatever kernel it uses. A custom kernel
        with a huge tensor also ends the process, since the address that a wrapped offset hits
        differs from process to process.
        """
        is_culprit = self._is_culprit(name, grid)
        if self._is_in_inspected or not (is_culprit or maker_of(name) is Maker.CUSTOM):
            return
        tensors = operands.of_running_call()
        if is_culprit or any(each.is_huge for each in tensors):
            try:
                self.tell({"outcome": "stopped", **_place(stacks.capture()), "operands": tensors})
            finally:
                os._exit(0)

    def _is_culprit(self, name: str, grid: int) -> bool:
        """Return whether a launch may be the one that is known to fault.

        It must have that kernel's name and grid, and not come from another line of the same file.
        """
        if self.culprit is None or (name, grid) != self.culprit[:2]:
            return False
        file, line = stacks.site_of("", stacks.capture()).innermost_line
        return file != self.culprit.file or line == self.culprit.line

    def results(self, only_traces: bool) -> Iterator[Result]:
        """Run the capsule, and yield ever more detailed results in case the time runs out."""
        result = self.run(0 if only_traces else None)
        first, result = result, {name: each for name, each in result.items() if name != "origin"}
        yield result
        bad = result.get("bad_value")
        if bad is not None and math.isfinite(bad):
            yield (result := result | {"fields": self._fields_behind(result)})
            if not result["fields"]:
                yield result | {"rows": self._rows_behind(result, None)}
        elif self.is_blocking and result["outcome"] in ("passed", "failed"):
            may_be_a_nan = only_traces or bad is not None or len(self.phases) > 1
            for origin in self._origins(first if only_traces else None) if may_be_a_nan else ():
                yield result | {"origin": origin}

    def _fields_behind(self, fault: Result) -> list[str]:
        """Return the fields of the batch whose correction takes the fault away."""
        bad, found = fault["bad_value"], []

        def correcting(path: str) -> Callable[[Any], None]:
            def correct(batch: Any) -> None:
                tensor = dict(saved_batch.fields(batch))[path]
                tensor[tensor == bad] = max(fault["low"], 0)

            return correct

        for field in saved_batch.fields_holding(bad, self._fields)[:_MOST_FIELDS]:
            after = self.run(edit=correcting(field.path))
            is_same = (after.get("bad_value"), after.get("stack")) == (bad, fault["stack"])
            if after["outcome"] in ("passed", "failed") and not is_same:
                found.append(field.path)
        return found

    def _rows_behind(self, fault: Result, trace: int | None) -> list[int]:
        """Return the batch's rows that look bad, if the step is sound once they are replaced."""
        count = saved_batch.row_count(self._fields)
        if not count or fault["row_count"] % count:
            return []
        rows = sorted({each * count // fault["row_count"] for each in fault["bad_rows"]})
        good = next((row for row in range(count) if row not in rows), None)
        if good is None or not rows:
            return []

        def replace_rows(batch: Any) -> None:
            for _, tensor in saved_batch.fields(batch):
                if tensor.shape[:1] == (count,):
                    tensor[rows] = tensor[good].clone()

        return rows if self.run(trace, replace_rows) == {"outcome": "passed"} else []

    def _origins(self, first: Result | None) -> Iterator[Result]:
        is_whole = not capsule.read_header(self.path)["zeroed"]  # zeros can make NaNs of their own
        for trace, phases in enumerate(self.phases):
            result = first if first and not trace else self.run(trace)
            origin = result.get("origin")
            if origin is not None and (origin.phase in phases or result.get("reached") in phases):
                found = {**vars(origin), **_place(origin.stack), "trace": trace}
                if is_whole:
                    yield found
                if rows := self._rows_behind(found, trace):
                    yield found | {"rows": rows}
                return


def _prepare(contents: capsule.Contents, device: torch.device) -> None:
    for owner, attributes in contents.attributes:
        vars(owner).update(attributes)
    if contents.generators:
        seed, offset, host_state, python_state, *others = contents.generators
        for generator, state in others:
            rng.set_state(generator, state)
        if host_state is not None:
            torch.set_rng_state(host_state)
        if python_state is not None:
            random.setstate(python_state)
        if device.type == "cuda" and seed is not None:
            torch.cuda.default_generators[0].manual_seed(seed).set_offset(offset)


def _place(stack: stacks.Stack) -> Result:
    return {"stack": stacks.to_rows(stack), "source": stacks.site_of("", stack).source}


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _is_bounds_error(error: BaseException) -> bool:
    """Return whether an error is the CPU's form of a device-side assert on an index.

    A list's IndexError is not one.
    """
    return "out of bounds" in str(error) or "index out of range in self" in str(error)


def main(
    descriptor: int, tell: Callable[[Result], object], device_name: str, mode: str, culprit: str
) -> None:
    """Run a capsule's step in this process, and pass each result to `tell`.

    Args:
        descriptor: The capsule is open under this number.
        tell: It gets results that each say more than the one before.
        device_name: The step runs on this device.
        mode: It is "eager", "compiled" or "trace".
        culprit: This JSON has the fields of a launch to stop short of, or is null.
    """
    path, device = capsule.path_of(descriptor), torch.device(device_name)
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        tell({"outcome": "no device", "error": _describe(error)})
        return
    if mode != "compiled" and capsule.read_header(path)["compiled"]:
        torch.compiler.set_stance("force_eager")
        reducers.compiler = "eager"
    is_blocking = device.type == "cpu" or os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
    fields = json.loads(culprit)
    attempt = _Attempt(path, device, is_blocking, tell, fields and Culprit(*fields))
    for result in attempt.results(only_traces=mode == "trace"):
        tell(result)
