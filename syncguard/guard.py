"""This module defines the guard for plain loops, and what all guards have in common."""

from __future__ import annotations

import functools
import inspect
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
_Documented = TypeVar("_Documented")
_RECORD = "_syncguard_record"


class BaseGuard:
    """A `BaseGuard` has what every guard has: the options, the report and the checkpoint state."""

    _not_pickled: tuple[str, ...] = ()
    """These are the names of the attributes that a subclass leaves out of pickles and copies."""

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
        """Make a guard. A bad value raises ValueError.

        Now and then the guard *checks* a step. It saves the state, *replays* the step a few times
        with and without CUDA syncs, compares the results, and restores the state. The real step
        then runs as it would have.

        Args:
            every_n_steps: Check every n-th batch. With None, a few early batches are checked, and
                later ones as `budget` allows.
            budget: The share of wall time that the guard may take, above 0 and up to 1.
            on_finding: What a bug leads to. "warn" prints it, "stop" also ends the run cleanly
                where the framework can and otherwise raises, and "raise" raises
                `syncguard.SyncGuardError`. NaNs, hangs and mismatched ranks are only reported.
            provoke: Whether replays may delay a stream or poison new memory, so that a latent bug
                shows. Real steps are never provoked.
            watch: A list of more objects to restore and compare. Whatever the step can reach is
                found without it.
            ignore: A list of rules for findings to leave out, each written "kind",
                "kind:file-pattern" or "kind:file-pattern::function". Each finding prints its own.
            dirpath: The local folder for the findings and other files. With None, they go beside
                the trainer's logs, or to `syncguard_logs`.
            breadcrumbs: Whether to record the smallest and largest index or label that operators
                get, so that the report of a device-side assert can name the bad value.
            retry_timeout_s: The time limit, in seconds, for running a step again in another
                process to explain its crash or its NaN. None turns that off.
            hang_timeout_s: After this many seconds with no progress, a hang is reported and the
                job keeps running. None turns that off.
            exclude: A list of objects that replays may use without restoring them. An object can
                also be given by its name in a message, such as "self.cache". A package's name
                lets its native code run in replays.
            disable: A list of parts to turn off: "replays", "recordings", "loaders", "host-syncs",
                "nondeterminism", "recomputation", "uninitialized", "crashes", "non-finite",
                "hangs", "ranks" and "journal". With "replays" off, no step runs twice in this
                process.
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
        """Return the guard's state for a pickle or a copy, with a record in place of its monitor.

        A spawned rank gets its guard this way.
        """
        left_out = ("_monitor", *self._not_pickled)
        attributes = {name: value for name, value in vars(self).items() if name not in left_out}
        return {**attributes, _RECORD: record.record_of(self._monitor)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the guard from the state that this release or an earlier one pickled."""
        attributes = dict(state)
        if (stored := attributes.pop(_RECORD, None)) is None:
            stored, attributes = version_0_1.read(state)
        vars(self).update(attributes)
        self._monitor = record.monitor_from(stored)
        self._announce()

    def _announce(self) -> None:
        """Record that the program has its own guard, and stop the one from `syncguard run`."""
        process.has_guard = True
        process.on_new_guard()

    @property
    def report(self) -> Report:
        """Return the findings so far, and how much was checked. Printing it shows them all."""
        return self._monitor.publisher.report

    def state_dict(self) -> dict[str, Any]:
        """Return the guard's part of a checkpoint: its totals, and what it has measured.

        It holds plain values only, so the checkpoint loads without this package. It holds no
        findings, so a bug that is still there after a resume is reported again.
        """
        return checkpoint.save(self._monitor)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Carry on from a checkpoint. A damaged or newer state raises ValueError.

        Args:
            state_dict: What `state_dict` returned.
        """
        checkpoint.load(self._monitor, state_dict)

    def _folder(self, default: Path | None = None) -> Path:
        """Return the results folder: `dirpath`, else `default`, else `syncguard_logs`."""
        chosen = self._monitor.options.dirpath
        return Path(chosen).expanduser() if chosen is not None else default or Path(DEFAULT_FOLDER)


def documents_options(public: _Documented) -> _Documented:
    """Add the list of a guard's options to the docstring of a class or function that takes them.

    The list is then written once, and still comes first in each `help()`.
    """
    if public.__doc__ and BaseGuard.__init__.__doc__:  # `python -OO` drops both
        _, _, options = inspect.cleandoc(BaseGuard.__init__.__doc__).partition("\n\n")
        if not isinstance(public, type):
            options = options.replace("Args:", "Keyword Args:")
        public.__doc__ = f"{inspect.cleandoc(public.__doc__)}\n\n{options}"
    return public


def _callers_line() -> str:
    """Return the "file:line" that creates the guard, as a name that is equal on every rank."""
    frame = next(stacks.frames(sys._getframe()), None)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


@dataclass
class Call:
    """A `Call` adapts a step function with any arguments to take them as a single batch.

    Stored capsules hold the names of this class and of its fields.
    """

    function: Callable[..., Any]
    positional: int
    keywords: tuple[str, ...]

    @classmethod
    def of(
        cls, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Call, Any]:
        """Return the call and its batch, which is the only argument or a tuple of them all."""
        values = (*args, *kwargs.values())
        return cls(function, len(args), tuple(kwargs)), values[0] if len(values) == 1 else values

    def __call__(self, batch: Any) -> Any:
        values = (batch,) if self.positional + len(self.keywords) == 1 else batch
        keywords = dict(zip(self.keywords, values[self.positional :], strict=True))
        return self.function(*values[: self.positional], **keywords)


def adapter_for(step: Callable[..., Any], number: int = 0, logger: Any = None) -> LoopAdapter:
    """Return the adapter for a plain step. `number` tells apart steps that have the same name."""
    if not callable(step):
        raise TypeError(f"SyncGuard: the step must be callable, but got {type(step).__name__}.")
    stacks.claim(step)
    name = getattr(step, "__qualname__", type(step).__qualname__)
    return LoopAdapter(f"{name}/{number}", step, loggers=as_loggers(logger))


@documents_options
class Guard(BaseGuard):
    """Find CUDA races, and explain crashes, NaNs and hangs, in a plain PyTorch loop.

    Wrap the function that runs one step, and call the wrapper in its place. The loop's results do
    not change. Findings are printed, written to `dirpath`, and kept in `report`.

    Use the guard in a `with` block, or call `close`, to have a crash in the last steps explained
    and the summary printed. Otherwise that happens when the guard is dropped or Python exits.

    Example:
        with syncguard.Guard() as guard:
            step = guard.wrap(train_step)
            for batch in loader:
                step(batch)
        print(guard.report)
    """

    _wrapped = 0
    _not_pickled = ("_wrapped",)

    def wrap(self, step: Callable[_P, _R], logger: Any = None) -> Callable[_P, _R]:
        """Return a function that runs a step under this guard, with the same arguments and result.

        Args:
            step: A function that runs one whole iteration, with any backward pass and update. Its
                arguments are taken to be the batch.
            logger: A logger that also gets the findings, or a list of them. It may be a
                `SummaryWriter`, a W&B run, a logger of Lightning, Fabric or Ignite, or a tracker
                of Accelerate.
        """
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
        """End the run and print the summary. Explain and raise a CUDA error of the last steps."""
        self._monitor.end_loop()

    def __enter__(self) -> Guard:
        """Return this guard."""
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """End the run. If a CUDA error is ending the block, explain it and let it pass."""
        self._monitor.end_loop(error=error)


def _end_quietly(monitor: Monitor, pid: int) -> None:
    """End the run of a guard that was never closed. Do nothing in a fork of the process `pid`."""
    if os.getpid() == pid:
        with suppress(Exception):  # a crash has been printed, and there is no caller to raise to
            monitor.end_loop()
