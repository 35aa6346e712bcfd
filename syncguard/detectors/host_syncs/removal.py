"""Removes one line's host syncs from a replay without changing the values that the line gets."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from syncguard.base import stacks, torch_private
from syncguard.base.patching import patched
from syncguard.base.process import is_replaying
from syncguard.cuda import dispatch
from syncguard.findings import Site
from syncguard.replay.recorder import TraceRecorder


class SyncRemoval:
    """A `SyncRemoval` takes one line's waits out of replays, without changing what the line reads.

    The first replay under `applied` saves the values that the line reads from the GPU. Later
    replays get the saved values with no wait.
    """

    def __init__(self, site: Site) -> None:
        self._place = (site.file, site.line)
        self._answers: list[Any] | None = None

    @contextmanager
    def applied(self, _: TraceRecorder) -> Iterator[None]:
        reads = _ValueReads(self._is_here, self._answers)
        with ExitStack() as stack:
            for owner, name in dispatch.EXPLICIT_SYNCS:
                stack.enter_context(patched(owner, name, self._skipping(getattr(owner, name))))
            stack.enter_context(reads)
            yield
        if self._answers is None:
            self._answers = reads.noted

    def _is_here(self) -> bool:
        users = (each for each in stacks.frames() if stacks.is_users(each.f_code.co_filename))
        frame = next(users, None)
        return frame is not None and (frame.f_code.co_filename, frame.f_lineno) == self._place

    def _skipping(self, synchronize: Callable[..., None]) -> Callable[..., None]:
        @torch_private.never_compiled
        def skipping(*args: Any) -> None:
            if self._answers is None or not (is_replaying() and self._is_here()):
                synchronize(*args)

        return skipping


class _ValueReads(torch_private.OperatorMode):
    """This dispatch mode saves the values that one line reads from the GPU, or supplies them.

    Given the values that an earlier replay saved, it returns those and so avoids the sync.
    """

    def __init__(self, is_here: Callable[[], bool], answers: list[Any] | None) -> None:
        super().__init__()
        self._is_here = is_here
        self._answers = None if answers is None else answers[::-1]
        self.noted: list[Any] = []

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (_reads_value(dispatch.name_of(operator), args, kwargs) and self._is_here()):
            return operator(*args, **kwargs)
        if self._answers:
            return _copied(self._answers.pop())
        result = operator(*args, **kwargs)
        self.noted.append(_copied(result))
        return result


def _reads_value(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == "_to_copy":
        to_host = getattr(kwargs.get("device"), "type", None) == "cpu"
        return bool(args[0].is_cuda and to_host and not kwargs.get("non_blocking"))
    return name in ("_local_scalar_dense", "equal") and bool(args[0].is_cuda)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
