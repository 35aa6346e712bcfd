"""Calls the guard's parts so that one which fails is disabled, and the job carries on."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch

from syncguard.base import torch_private
from syncguard.base.errors import CannotReplay
from syncguard.cuda import health
from syncguard.findings import SyncGuardError
from syncguard.runtime.detector import Detector, Run, StepObserver
from syncguard.runtime.publisher import FindingPublisher, reason_of


class ErrorBoundary:
    """The job's own failures pass through: UsersError, a failed GPU and SyncGuardError."""

    def __init__(self, publisher: FindingPublisher) -> None:
        self._publisher = publisher
        self.run: Run | None = None
        self.disabled: dict[str, str] = {}
        """The reason, by the name of the part."""
        self._detectors: list[Detector] = []
        self._hooks: dict[str, list[tuple[str, Callable[..., None]]]] = {}
        self._has_several_gpus = False

    def use(self, detectors: Iterable[Detector]) -> None:
        self._detectors = list(detectors)
        self._hooks = {}

    def enabled(self, kind: type[Any]) -> list[Any]:
        found = (each for each in self._detectors if isinstance(each, kind))
        return [each for each in found if each.name not in self.disabled]

    def notify(self, hook: str, *args: Any) -> None:
        """Call that method of each observer that has one of its own."""
        if hook not in self._hooks:
            default = getattr(StepObserver, hook)
            observers = self.enabled(StepObserver)[:: -1 if hook == "after_step" else 1]
            own = (each for each in observers if getattr(type(each), hook) is not default)
            self._hooks[hook] = [(each.name, getattr(each, hook)) for each in own]
            self._has_several_gpus = torch.cuda.device_count() > 1
        for name, method in self._hooks[hook]:
            self.call(name, method, *args)

    def call(self, part: str, action: Callable[..., Any], *args: Any) -> Any:
        """Returns None if the part fails."""
        try:
            if self._has_several_gpus and self.run and self.run.stream is not None:
                with torch.cuda.device(self.run.stream.device):  # it need not be the current one
                    return action(*args)
            return action(*args)
        except SyncGuardError:
            raise
        except (Exception, CannotReplay) as error:
            self.disable(part, error)
            return None

    def disable(self, part: str, error: BaseException) -> None:
        is_cudas = isinstance(error, torch_private.AcceleratorError)
        if self.gpu_has_failed or (is_cudas and health.crash()):
            raise error
        failed = [each for each in self.enabled(StepObserver) if each.name == part]
        self.disabled[part] = self._publisher.report._coverage.stood_down = reason_of(error)
        self._hooks = {}
        self._publisher.tell_failure(f"its {part} are disabled", error)
        for observer in failed:
            with suppress(Exception):
                observer.close(False)

    @property
    def gpu_has_failed(self) -> bool:
        return self.run is not None and health.known_crash(self.run.stream)
