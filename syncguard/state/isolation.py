"""Keeps a replay from being heard outside: what cannot be undone is held back."""

from __future__ import annotations

import functools
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch

from syncguard import torch_private
from syncguard.patching import patched, warnings_ignored
from syncguard.replaying import caused_by_replay, replaying
from syncguard.state.snapshot import CannotReplay, Snapshot

_WRITING = ("add_", "log", "_log", "alert", "save", "update", "set_", "write", "refresh", "watch")
_ALWAYS_MUTED = (
    ("torch.utils.tensorboard.writer", "SummaryWriter"),
    ("torch.utils.tensorboard.writer", "FileWriter"),
    ("tensorboardX.writer", "SummaryWriter"),
    ("wandb.sdk.wandb_run", "Run"),
)
_DEFERRED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
Logged = dict[str, list[Any]]


@contextmanager
def isolated(snapshot: Snapshot, loggers: Iterable[object]) -> Iterator[Logged]:
    """Run one replay. Yields what it gives straight to loggers, which is compared and not sent."""
    logged: Logged = {}
    with ExitStack() as stack:
        for name in ("stdout", "stderr"):
            stack.enter_context(patched(sys, name, _MutedStream(getattr(sys, name))))
        stack.enter_context(patched(logging.Logger, "handle", _muted(logging.Logger.handle)))
        for owner, name in _logger_methods([*loggers, *snapshot.walk.loggers]):
            record = logged.setdefault(name, []).append
            stack.enter_context(patched(owner, name, _muted(getattr(owner, name), record)))
        for path, queue in snapshot.walk.queues:
            stack.enter_context(patched(queue, "put", _muted(queue.put)))
            stack.enter_context(patched(queue, "get", _refused(queue.get, path)))
        if nodes := snapshot.earlier_nodes:
            for name in ("backward", "grad"):
                sparing = _sparing(getattr(torch.autograd, name), nodes)
                stack.enter_context(patched(torch.autograd, name, sparing))
        for module in filter(_has_cudnn_dropout, snapshot.walk.modules):
            stack.enter_context(patched(module, "dropout", 0.0))
        stack.enter_context(warnings_ignored())
        stack.enter_context(replaying())
        yield logged


class _MutedStream:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return len(text) if caused_by_replay() else int(self._stream.write(text) or 0)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _muted(function: Callable[..., Any], record: Callable[[Any], None] | None = None) -> Any:
    @functools.wraps(function)
    def muted(*args: Any, **kwargs: Any) -> Any:
        if not caused_by_replay():
            return function(*args, **kwargs)
        if record is not None:
            record((args, kwargs))
        return None

    return muted


def _refused(get: Callable[..., Any], path: str) -> Any:
    def refused(*args: Any, **kwargs: Any) -> Any:
        if caused_by_replay():
            raise CannotReplay(f"the step takes from a queue, which cannot be rewound ({path})")
        return get(*args, **kwargs)

    return refused


def _logger_methods(loggers: list[object]) -> list[tuple[Any, str]]:
    """Classes are patched, not instances, to reach the writers that libraries have cached."""
    kinds: set[Any] = {type(logger) for logger in loggers}
    for logger in loggers:
        for name in ("_experiment", "experiment", "_mlflow_client"):
            writer = getattr(logger, "__dict__", {}).get(name)
            if hasattr(writer, "__dict__"):
                kinds.add(type(writer))
    kinds |= {getattr(sys.modules[m], name) for m, name in _ALWAYS_MUTED if m in sys.modules}
    methods = [(kind, name) for kind in kinds for name in _writing_methods(kind)]
    if "wandb.sdk.wandb_run" in sys.modules:  # these are bound to the run when it starts
        wandb = sys.modules["wandb"]
        methods += [(wandb, name) for name in ("log", "alert", "save") if hasattr(wandb, name)]
    return methods


@functools.lru_cache(maxsize=256)
def _writing_methods(kind: type) -> list[str]:
    members = {name: each for base in kind.__mro__[::-1] for name, each in vars(base).items()}
    functions = (name for name, each in members.items() if isinstance(each, FunctionType))
    return [name for name in functions if name.startswith(_WRITING)]


def _sparing(differentiate: Callable[..., Any], earlier: set[Any]) -> Any:
    """Keep the graph when a backward pass enters a part of it that the real step will need."""

    def sparing(*args: Any, **kwargs: Any) -> Any:
        roots = torch_private.tensors_in(args[:1], kwargs.get("tensors"), kwargs.get("outputs"))
        if caused_by_replay() and _reaches([root.grad_fn for root in roots], earlier):
            position = 2 if differentiate.__name__ == "backward" else 3
            if len(args) > position:
                args = (*args[:position], True, *args[position + 1 :])
            else:
                kwargs["retain_graph"] = True
        return differentiate(*args, **kwargs)

    return sparing


def _reaches(pending: list[Any], targets: set[Any]) -> bool:
    seen = {None}
    while pending:
        if (node := pending.pop()) in targets:
            return True
        if node not in seen:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return False


def _has_cudnn_dropout(module: torch.nn.Module) -> bool:
    """cuDNN keeps that dropout's state where it cannot be saved, so replays go without."""
    is_rnn = isinstance(module, torch.nn.RNNBase)
    return is_rnn and bool(module.dropout) and next(module.parameters()).is_cuda


class DeferredSignals:
    """Holds signals back until the state is real again. A second Ctrl-C is not held back."""

    def __init__(self, around_handlers: Callable[[], AbstractContextManager[object]]) -> None:
        self._around_handlers = around_handlers
        self.pending: list[int] = []
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> DeferredSignals:
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in _DEFERRED if hasattr(signal, name)):
                if callable(signal.getsignal(number)):
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self.pending and caused_by_replay():
            self.pending.remove(number)
            raise KeyboardInterrupt
        if number not in self.pending:
            self.pending.append(number)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        for number in self.pending:
            with self._around_handlers():
                self._handlers[number](number, sys._getframe(1))
