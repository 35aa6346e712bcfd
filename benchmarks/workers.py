"""Run each measurement in a forked process that has a deadline.

The parent imports the libraries once and never starts CUDA, so a fork is ready at once. A worker
that fails, dies or hangs loses only its own result.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

Figures = dict[str, Any]
"""These are the raw numbers of one case, as JSON can hold them."""

_FORK = multiprocessing.get_context("fork")
_CONSOLE = "console.txt"
_CONSOLE_CHARS = 3000
_EXIT_S = 5


@dataclass(frozen=True)
class Deadline:
    """A `Deadline` is a moment on the monotonic clock, which all processes of a host share."""

    at: float

    @classmethod
    def after(cls, seconds: float) -> Deadline:
        return cls(time.monotonic() + seconds)

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.at - time.monotonic())

    def share(self, fraction: float) -> Deadline:
        """Return the moment at which this fraction of the time left will have passed."""
        return Deadline.after(fraction * self.seconds_left)

    def limit_for_one_of(self, cases: int) -> Deadline:
        """Return the moment at which the next of so many cases is killed.

        A slow case may take up to three even shares, but leaves the others half of theirs.
        """
        return self.share(min(3 / cases, (1 + 1 / cases) / 2))


class WorkerError(Exception):
    """A worker has failed, died or run out of time."""

    def __init__(self, reason: str, details: str) -> None:
        super().__init__(reason, details)
        self.figures: Figures = {"failure": reason, "details": details}


class Link:
    """A `Link` is a worker's line to the parent."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def pause(self, message: Any = None) -> Any:
        """Send a message to the parent, wait for its next order, and return that."""
        self._pipe.send(message)
        return self._pipe.recv()

    def console(self) -> str:
        """Return all that this worker has printed."""
        sys.stderr.flush()
        return Path(_CONSOLE).read_text(errors="replace")


class Worker:
    """A `Worker` runs `function(link)` in a folder of its own. The result is its last message."""

    def __init__(self, function: Callable[[Link], Any]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="benchmark-", ignore_cleanup_errors=True)
        self._console = Path(self._folder.name, _CONSOLE)
        self._console.touch()
        self._pipe, theirs = _FORK.Pipe()
        self._process = _FORK.Process(target=self._serve, args=(function, theirs))
        self._process.start()
        os.setpgid(self._process.pid, self._process.pid)  # so that `kill` reaches a retry too
        theirs.close()
        self._is_killed = False

    def _serve(self, function: Callable[[Link], Any], pipe: Connection) -> None:
        self._pipe.close()
        os.chdir(self._folder.name)
        console = os.open(_CONSOLE, os.O_WRONLY | os.O_APPEND)
        for descriptor in (1, 2):
            os.dup2(console, descriptor)
        try:
            pipe.send(function(Link(pipe)))
        except Exception:
            pipe.send(self._error("failed", traceback.format_exc()))

    def send(self, order: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` reports the worker's death
            self._pipe.send(order)

    def receive(self, deadline: Deadline) -> Any:
        """Return the worker's next message, or raise `WorkerError` if none comes in time."""
        if not self._pipe.poll(deadline.seconds_left):
            raise self._error("ran out of time")
        try:
            message = self._pipe.recv()
        except (EOFError, ConnectionResetError):
            raise self._error("died") from None
        if isinstance(message, WorkerError):
            raise message
        return message

    def ask(self, order: Any, deadline: Deadline) -> Any:
        self.send(order)
        return self.receive(deadline)

    def _error(self, reason: str, trace: str = "") -> WorkerError:
        printed = self._console.read_text(errors="replace")
        return WorkerError(reason, printed[-_CONSOLE_CHARS:] + trace[-_CONSOLE_CHARS:])

    def kill(self) -> None:
        """Kill the worker and its children, without waiting for them."""
        if not self._is_killed:
            self._is_killed = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        """Kill the worker, and wait until it has given the GPU back."""
        self.kill()
        self._process.join(_EXIT_S)
        self._pipe.close()
        self._folder.cleanup()


@contextlib.contextmanager
def forked(functions: Iterable[Callable[[Link], Any]]) -> Iterator[list[Worker]]:
    """Start a worker for each function, and end them all on the way out."""
    workers: list[Worker] = []
    try:
        workers.extend(map(Worker, functions))
        yield workers
    finally:
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.close()


def one_at_a_time(
    cases: Mapping[str, Callable[[Link], Figures]], deadline: Deadline
) -> Iterator[tuple[str, Figures]]:
    """Let the cases warm up together, then give each the machine to itself, and yield its figures.

    A case calls `link.pause()` once it is warm, and gets the end of its even share of the time.
    """
    with forked(cases.values()) as workers:
        warm, warm_by = [], deadline.share(2 / 3)
        for name, worker in zip(cases, workers, strict=True):
            try:
                worker.receive(warm_by)
                warm.append((name, worker))
            except WorkerError as error:
                worker.close()
                yield name, error.figures
        for index, (name, worker) in enumerate(warm):
            left = len(warm) - index
            try:
                figures = worker.ask(deadline.share(1 / left), deadline.limit_for_one_of(left))
            except WorkerError as error:
                figures = error.figures
            worker.close()
            yield name, figures
