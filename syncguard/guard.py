"""The guard for plain loops, and what all guards have in common."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from syncguard.base import stacks
from syncguard.base.control_flow import PlainLoops
from syncguard.base.process import process
from syncguard.detectors import built_in
from syncguard.options import DEFAULT_FOLDER, OnFinding, Options, is_switched_off
from syncguard.pickling import record, version_0_1
from syncguard.report import Report
from syncguard.reporting.ignore import project_rules
from syncguard.reporting.loggers import as_loggers
from syncguard.runtime import checkpoint
from syncguard.runtime.adapter import LoopAdapter, Step
from syncguard.runtime.monitor import Monitor

_P = ParamSpec("_P")
_R = TypeVar("_R")
_RECORD = "_syncguard_record"


class BaseGuard:
    """A `BaseGuard` has what every guard has: the options, the report and the checkpoint state."""

    _not_pickled: tuple[str, ...] = ()
    """A subclass names here the attributes that a copy starts without."""

    def __init__(
        self,
        *,
        every_n_steps: int | None = None,
        budget: float = 0.01,
        on_finding: OnFinding = "warn",
        provoke: bool = True,
        watch: Sequence[Any] = (),
        ignore: Sequence[str] = (),
        dirpath: str | Path | None = None,
        breadcrumbs: bool = True,
        retry_timeout_s: float | None = 120.0,
        hang_timeout_s: float | None = 480.0,
        exclude: Sequence[Any] = (),
        disable: Sequence[str] = (),
    ) -> None:
        """Finds CUDA ordering bugs by replaying steps, and explains crashes and hangs.

        Args:
            every_n_steps: Check every n-th batch. None: a few early checks, then by the budget.
            budget: The share of wall time that checks may take.
            on_finding: Whether a bug gives a warning, stops the run, or raises SyncGuardError.
            provoke: False runs no delayed replay.
            watch: More objects to roll back and compare. What the step reaches is found anyway.
            ignore: Rules for findings to leave out, such as "host-sync:transformers/*".
            dirpath: Where the files go. By default, beside the trainer's logs.
            breadcrumbs: Whether to note the extremes of indices and labels, for crash reports.
            retry_timeout_s: The time limit for retrying a crashed step. None: no retry.
            hang_timeout_s: How long a run may make no progress. None: hangs are not watched.
            exclude: Objects, or their names in messages, that replays may use with no rollback.
            disable: Parts to turn off: "replays", "recordings", "loaders", "host-syncs", "crashes",
                "nondeterminism", "recomputation", "uninitialized", "non-finite", "hangs", "ranks"
                or "journal". With "replays" off, it only watches.
        """
        options = Options(
            every_n_steps,
            budget,
            on_finding,
            provoke,
            watch,
            ignore,
            dirpath,
            breadcrumbs,
            retry_timeout_s,
            hang_timeout_s,
            exclude,
            disable,
        )
        self._monitor = Monitor(options, _callers_line(), built_in)
        if not is_switched_off():  # a bad pyproject.toml must not stop a job whose guard is off
            self._monitor.publisher.reporter.add_rules(project_rules())
        self._announce()

    def __getstate__(self) -> dict[str, Any]:
        """Return what a pickle or a copy holds. A spawned rank gets its guard this way."""
        left_out = ("_monitor", *self._not_pickled)
        attributes = {name: value for name, value in vars(self).items() if name not in left_out}
        return {**attributes, _RECORD: record.record_of(self._monitor)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Become the guard that this version or an earlier one pickled."""
        attributes = dict(state)
        if (stored := attributes.pop(_RECORD, None)) is None:
            stored, attributes = version_0_1.read(state)
        vars(self).update(attributes)
        self._monitor = record.monitor_from(stored)
        self._announce()

    def _announce(self) -> None:
        process.has_guard = True
        process.on_new_guard()

    @property
    def report(self) -> Report:
        """The findings so far, and how much was checked."""
        return self._monitor.publisher.report

    def state_dict(self) -> dict[str, Any]:
        """Plain values only, so a checkpoint that holds them loads without this package."""
        return checkpoint.save(self._monitor)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        checkpoint.load(self._monitor, state_dict)

    def _folder(self, default: Path | None = None) -> Path:
        chosen = self._monitor.options.dirpath
        return Path(chosen).expanduser() if chosen is not None else default or Path(DEFAULT_FOLDER)


def _callers_line() -> str:
    frame = next(stacks.frames(sys._getframe()), None)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


@dataclass
class Call:
    """Calls a step whose arguments, taken together, are the batch."""

    function: Callable[..., Any]
    positional: int
    keywords: tuple[str, ...]

    @classmethod
    def of(
        cls, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Call, Any]:
        values = (*args, *kwargs.values())
        return cls(function, len(args), tuple(kwargs)), values[0] if len(values) == 1 else values

    def __call__(self, batch: Any) -> Any:
        values = (batch,) if self.positional + len(self.keywords) == 1 else batch
        keywords = dict(zip(self.keywords, values[self.positional :], strict=True))
        return self.function(*values[: self.positional], **keywords)


def adapter_for(step: Callable[..., Any], number: int = 0, logger: Any = None) -> LoopAdapter:
    if not callable(step):
        raise TypeError(f"SyncGuard: the step must be callable, but got {type(step).__name__}.")
    stacks.claim(step)
    name = getattr(step, "__qualname__", type(step).__qualname__)
    return LoopAdapter(f"{name}/{number}", step, loggers=as_loggers(logger))


class Guard(BaseGuard):
    """Guards the steps of a plain loop: `step = guard.wrap(step)`.

    Use it in a `with` block, or call `close`, to have the last steps checked for a crash and the
    summary printed. Otherwise that happens when the guard is dropped or Python exits.
    """

    _wrapped = 0
    _not_pickled = ("_wrapped",)

    def wrap(self, step: Callable[_P, _R], logger: Any = None) -> Callable[_P, _R]:
        """`logger` is one or several, such as `fabric.loggers` or `accelerator.trackers`."""
        adapter, count = adapter_for(step, self._wrapped, logger), 0
        if not self._wrapped:
            weakref.finalize(self, _end_quietly, self._monitor, os.getpid())
        self._wrapped += 1
        adapter.plain_loops = loops = PlainLoops()
        self._monitor.prepare()
        folder = self._folder().absolute()

        @functools.wraps(step, updated=())
        def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            nonlocal count
            call, batch = Call.of(step, args, kwargs)
            self._monitor.start_loop(adapter, folder)
            count += 1
            adapter.caller = sys._getframe(1).f_code
            loops.note(sys._getframe(1))
            try:
                return self._monitor.run_step(
                    Step(adapter, call, count - 1, count - 1, count), batch
                )
            except BaseException:
                self._monitor.pause(adapter)
                raise

        return guarded

    def close(self) -> None:
        """End the run. Raises CUDA's error, explained, if one of the last steps crashed."""
        self._monitor.end_loop()

    def __enter__(self) -> Guard:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._monitor.end_loop(error=error)


def _end_quietly(monitor: Monitor, pid: int) -> None:
    if os.getpid() == pid:
        with suppress(Exception):  # a crash has been printed, and there is no caller to raise to
            monitor.end_loop()
