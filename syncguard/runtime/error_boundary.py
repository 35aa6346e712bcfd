"""Calls the guard's parts so that one which fails is disabled, and the job carries on."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.base.errors import CannotReplay
from syncguard.cuda import health
from syncguard.findings import SyncGuardError
from syncguard.runtime.account import Meter
from syncguard.runtime.detector import Detector, StepObserver
from syncguard.runtime.publisher import FindingPublisher, reason_of
from syncguard.runtime.run import Run

_IN_EVERY_STEP = ("batch_fetched", "before_step", "step_starts", "after_step")


class ErrorBoundary:
    """An error boundary calls the detectors, and catches the guard's own failures.

    The job's failures pass through it: `UsersError`, a failed GPU and `SyncGuardError`.
    """

    def __init__(self, publisher: FindingPublisher, meter: Meter) -> None:
        self._publisher, self.meter = publisher, meter
        self.run: Run | None = None
        self.disabled: dict[str, str] = {}
        """This maps the name of each part that has failed to the reason."""
        self._detectors: list[Detector] = []
        self._hooks: dict[str, list[tuple[str, Callable[..., Any]]]] = {}
        self._idle: list[StepObserver] = []
        self._has_several_gpus = False

    def use(self, detectors: Iterable[Detector]) -> None:
        self._detectors, self._idle, self._hooks = list(detectors), [], {}

    def find_idle(self) -> None:
        """Ask each observer again whether it is idle, so that its per-step hooks can be skipped."""
        loops = self.run.loops.values() if self.run else ()
        idle = [observer for observer in self.enabled(StepObserver) if observer.is_idle(loops)]
        if idle != self._idle:
            self._idle, self._hooks = idle, {}

    def enabled(self, kind: type[Any]) -> list[Any]:
        """Return the detectors of a class that have not failed."""
        found = (detector for detector in self._detectors if isinstance(detector, kind))
        return [detector for detector in found if detector.name not in self.disabled]

    def notify(
        self, hook: str, *args: Any, on_reply: Callable[[Any], object] | None = None
    ) -> list[Any]:
        """Call a hook of each observer that overrides it, and return the replies that are true.

        `on_reply` gets each reply at once, so that none is lost if a later observer raises.
        """
        replies = []
        for name, method in self._hooks[hook] if hook in self._hooks else self._find(hook):
            try:
                reply = method(*args)
            except (Exception, CannotReplay) as error:
                self.disable(name, error)
                continue
            if reply:
                replies.append(reply if on_reply is None else on_reply(reply))
        return replies

    def _find(self, hook: str) -> list[tuple[str, Callable[..., Any]]]:
        self._has_several_gpus = torch.cuda.device_count() > 1
        default = getattr(StepObserver, hook)
        observers = self.enabled(StepObserver)[:: -1 if hook == "after_step" else 1]
        self._hooks[hook] = [
            (observer.name, self._on_the_steps_gpu(getattr(observer, hook)))
            for observer in observers
            if getattr(type(observer), hook) is not default
            and not (hook in _IN_EVERY_STEP and observer in self._idle)
        ]
        return self._hooks[hook]

    def _on_the_steps_gpu(self, action: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that runs an action with the steps' GPU as the current one."""
        return partial(self._switch_gpu_for, action) if self._has_several_gpus else action

    def _switch_gpu_for(self, action: Callable[..., Any], *args: Any) -> Any:
        stream = self.run.stream if self.run else None
        if stream is None or stream.device_index == torch.cuda.current_device():
            return action(*args)
        with torch.cuda.device(stream.device):
            return action(*args)

    def call(self, part: str, action: Callable[..., Any], *args: Any) -> Any:
        """Run an action on the steps' GPU. If it fails, disable the part and return None."""
        try:
            return self._on_the_steps_gpu(action)(*args)
        except (Exception, CannotReplay) as error:
            self.disable(part, error)
            return None

    def disable(self, part: str, error: BaseException) -> None:
        """Disable a part of the guard that raised `error`, and tell the user.

        A `SyncGuardError`, or an error after the GPU has failed, is the job's and is raised again.
        """
        if isinstance(error, SyncGuardError):
            raise error
        is_cudas = isinstance(error, torch_private.AcceleratorError)
        if self.gpu_has_failed or (is_cudas and health.crash()):
            raise error
        failed = [observer for observer in self.enabled(StepObserver) if observer.name == part]
        self.disabled[part] = self._publisher.report._coverage.stood_down = reason_of(error)
        self._hooks = {}
        self._publisher.tell_failure(f"its {part} are disabled", error)
        for observer in failed:
            with suppress(Exception):
                observer.close(False)

    @property
    def gpu_has_failed(self) -> bool:
        return self.run is not None and health.known_crash(self.run.stream)
