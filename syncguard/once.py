"""One check of any callable, with no real step."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from syncguard.guard import BaseGuard, Call, adapter_for
from syncguard.report import Report
from syncguard.reporting import console
from syncguard.runtime.adapter import Step


def check(step: Callable[..., Any], /, *args: Any, **options: Any) -> Report:
    """Check `step(*args)` once and change nothing. Takes the options of `Guard`."""
    guard = BaseGuard(**options)
    return _checked(guard, step, args, guard._folder())


def assert_no_races(step: Callable[..., Any], /, *args: Any, **options: Any) -> Report:
    """For tests: fail with the full message if `step(*args)` has a race.

    It also fails if the step could not be checked, unless there is no GPU to check it on.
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
