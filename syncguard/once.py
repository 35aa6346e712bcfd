"""These functions check one call of any function, and never run it for real."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from syncguard.guard import BaseGuard, Call, adapter_for, documents_options
from syncguard.report import Report
from syncguard.reporting import console
from syncguard.runtime.adapter import Step


@documents_options
def check(step: Callable[..., Any], /, *args: Any, **options: Any) -> Report:
    """Check `step(*args)` once for races, and return the report.

    The call is only replayed, so the model, the optimizer and the arguments end as they began.
    Findings are also printed, and written to `dirpath`.

    Args:
        step: The function to check.
        *args: The arguments to call it with.
        **options: The options of `Guard`, which are listed below.
    """
    guard = BaseGuard(**options)
    return _checked(guard, step, args, guard._folder())


@documents_options
def assert_no_races(step: Callable[..., Any], /, *args: Any, **options: Any) -> Report:
    """Check `step(*args)` once in a test, and return the report if no bug is found.

    The call is only replayed, so it changes nothing. No file is written unless `dirpath` is given,
    and `on_finding` has no effect.

    Args:
        step: The function to check.
        *args: The arguments to call it with.
        **options: The options of `Guard`, which are listed below.

    Raises:
        AssertionError: The step has a bug, or it could not be replayed, or it gave the GPU no work
            on a machine that has one. The message holds the findings or the reason.
    """
    __tracebackhide__ = True
    guard = BaseGuard(**{**options, "on_finding": "warn"})
    guard._monitor.publisher.silent = True
    if not guard._monitor.enabled:
        warnings.warn("SYNCGUARD is off, so assert_no_races has checked nothing.", stacklevel=2)
    report = _checked(guard, step, args, guard._folder() if options.get("dirpath") else None)
    if bugs := [finding for finding in report.findings if not finding.is_advice]:
        raise AssertionError("\n\n".join(map(console.render_finding, bugs)))
    blind = not report.checks or (torch.cuda.is_available() and not report.cuda_checked)
    if report._coverage.stood_down or (blind and guard._monitor.enabled):
        raise AssertionError(console.render_summary(report))
    return report


def _checked(guard: BaseGuard, step: Any, args: tuple[Any, ...], folder: Path | None) -> Report:
    adapter, (call, batch) = adapter_for(step), Call.of(step, args, {})
    guard._monitor.check_only(Step(adapter, call, 0, 0, 0, due=True), batch, folder)
    return guard.report
