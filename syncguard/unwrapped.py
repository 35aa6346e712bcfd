"""This module guards a loop that has no step function, for `syncguard run` and for Fabric.

An iteration starts at each batch of a DataLoader, or else after each step of an optimizer, or else
where the program leaves a side stream at the line where it first did. Each is marked by an empty
step, so to the detectors all of the program runs between steps, as a callback does. Findings
identify no batch, since the batch that a prefetcher has just fetched is not the one in use.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from syncguard import options
from syncguard.base import stacks, torch_private
from syncguard.base.control_flow import PlainLoops
from syncguard.base.process import has_ranks, process
from syncguard.guard import BaseGuard
from syncguard.runtime.adapter import LoopAdapter, Step

_NO_REPLAYS = "replays, NaNs and a crash's sample, which need the step in a Guard"
_NO_LOOP = (
    "NOTHING WAS CHECKED: the program used no DataLoader, optimizer or side stream on its main "
    "thread, so no loop was found. Wrap its step in a syncguard.Guard."
)


class _UnwrappedLoop(LoopAdapter):
    """An `_UnwrappedLoop` stands for the whole program, whose steps cannot be run again."""

    has_step_function = False

    def __init__(self, loggers: Sequence[object]) -> None:
        super().__init__("loop", loop="train", loggers=loggers)
        self.made: list[weakref.ref[Any]] = []
        """These are the program's optimizers and DDP wrappers."""

    def model_roots(self) -> Mapping[str, object]:
        alive = (made for reference in self.made if (made := reference()) is not None)
        return {f"{type(made).__name__}[{index}]": made for index, made in enumerate(alive)}


class _UnwrappedGuard(BaseGuard):
    """An `_UnwrappedGuard` finds a program's iterations by patching torch.

    A process has at most one, and only until it makes any other guard.
    """

    def __init__(self) -> None:
        flags = options.from_flags()
        flags["retry_timeout_s"] = None
        super().__init__(**flags)
        self._loggers: list[object] = []
        self._adapter = _UnwrappedLoop(self._loggers)
        self._adapter.plain_loops = self._loops = PlainLoops()
        self._dirpath = self._folder().absolute()
        self._pid, self._had_ranks = os.getpid(), False
        self._iterations, self._has_batch, self._is_marking = 0, False, False
        self._follows_streams = True
        """This says whether leaving a side stream marks an iteration. It does until a loader's
        batch or an optimizer's step is seen."""
        self._stream_site: object = None
        self._patches = ExitStack()
        self._monitor.publisher.note_limit(_NO_REPLAYS)
        process.on_new_guard = self._give_way
        self._listen()

    def _announce(self) -> None:
        """Do nothing, since this guard does not count as one that the program has made."""

    def log_to(self, loggers: Sequence[object]) -> None:
        """Send findings to these loggers, even if the run has started before they were known."""
        self._loggers[:] = loggers
        self._monitor.publisher.reporter.use_loggers(loggers)

    def _listen(self) -> None:
        """Patch each call that can start the run, mark an iteration or end the program."""
        self._after(torch_private.LOADER_ASKS[0], "__next__", self._on_batch)
        self._after(torch.optim.Optimizer, "__init__", self._on_made)
        self._after(torch.nn.parallel.DistributedDataParallel, "__init__", self._on_made)
        self._after(torch.cuda.StreamContext, "__exit__", self._on_stream)
        for module in (dist, dist.distributed_c10d) if dist.is_available() else ():
            self._after(module, "init_process_group", self._start)
        self._patches.enter_context(register_optimizer_step_post_hook(self._on_optimizer_step))
        self._excepthook, sys.excepthook = sys.excepthook, self._on_uncaught
        atexit.register(self._at_exit)

    def _after(self, owner: object, name: str, listener: Callable[..., None]) -> None:
        """Call a listener after each call of a method or function, with its first argument.

        The wrapper stays for good, since other patches may have been put on top of it.
        """
        original = getattr(owner, name)

        @functools.wraps(original)
        def listening(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not torch.compiler.is_compiling():
                self._tell(listener, *args[:1])
            return result

        setattr(owner, name, listening)

    @torch_private.never_compiled
    def _tell(self, listener: Callable[..., None], *owner: object) -> None:
        """Call a listener, if this is the program's main thread and no other guard took over."""
        is_main = threading.current_thread() is threading.main_thread()
        if process.has_guard or self._is_marking or not is_main or os.getpid() != self._pid:
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        self._is_marking = True
        try:
            listener(*owner)
        finally:
            self._is_marking = False

    def _start(self, *_: object) -> None:
        if torch.utils.data.get_worker_info() is not None:
            return
        if has_ranks() and not self._had_ranks:  # each rank has files of its own
            self._had_ranks = True
            self._end_unseen()
        self._monitor.start_loop(self._adapter, self._dirpath)

    def _on_made(self, made: object) -> None:
        self._adapter.made = [earlier for earlier in self._adapter.made if earlier() is not None]
        self._adapter.made.append(weakref.ref(made))
        self._start()

    def _mark(self) -> None:
        """Mark the start of an iteration, by running an empty step."""
        self._start()
        self._loops.note(next(stacks.frames(), None))
        number, self._iterations = self._iterations, self._iterations + 1
        self._monitor.run_step(Step(self._adapter, _nothing, number, number, number), None)

    def _on_batch(self, _: object) -> None:
        self._has_batch, self._follows_streams = True, False
        self._mark()

    def _on_optimizer_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._tell(self._after_optimizer_step)

    def _after_optimizer_step(self) -> None:
        had_batch, self._has_batch, self._follows_streams = self._has_batch, False, False
        if not had_batch:
            self._iterations = max(self._iterations, 1)
            self._mark()

    def _on_stream(self, _: object) -> None:
        if not (self._follows_streams and torch.cuda.is_initialized()):
            return
        frame = next(stacks.frames())
        site = (frame.f_code, frame.f_lineno)
        self._stream_site = self._stream_site or site
        if site == self._stream_site and torch.cuda.current_stream() == torch.cuda.default_stream():
            self._mark()

    def _give_way(self) -> None:
        """Stop this automatic guard for good, because the program has made a guard of its own."""
        process.on_new_guard = bool
        self._patches.close()
        self._end_unseen()

    def _end_unseen(self) -> None:
        """End a run that is being replaced, and discard its summary unless it found a bug."""
        publisher = self._monitor.publisher
        publisher.silent = all(finding.is_advice for finding in self.report.findings)
        with suppress(Exception):
            self._monitor.end_loop()
            if publisher.silent:
                publisher.reporter.discard()
        publisher.silent = False

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        with suppress(Exception):
            self._monitor.end_loop(error=error)
        self._excepthook(kind, error, traceback)

    def _at_exit(self) -> None:
        with suppress(Exception):  # a crash has been printed, and there is no caller to raise to
            self._monitor.end_loop()
        if torch.cuda.is_initialized() and not (process.has_guard or self._monitor.loops):
            self._monitor.publisher.tell(_NO_LOOP)


def _nothing(batch: object) -> None:
    pass


_guard: _UnwrappedGuard | None = None


def start(loggers: Sequence[object] = ()) -> None:
    """Guard this process's loop from now on. Calling it again only sets the loggers."""
    global _guard
    if _guard is None and not process.has_guard and options.switch() is not False:
        _guard = _UnwrappedGuard()
    if _guard is not None:
        _guard.log_to(loggers)
