"""Lets a guard that version 0.1.0 pickled load, although some of its modules are gone."""

from __future__ import annotations

import sys
import types
from typing import Any

from syncguard.reporting.ignore import IgnoreRule, Silencer


class _Attributes:
    """Only holds what a stored object held."""


class _StoredMonitor:
    """Becomes a Monitor with the stored one's options, report and checkpoint state."""

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        from syncguard.detectors import built_in
        from syncguard.runtime.monitor import Monitor

        self.__class__ = Monitor
        Monitor.__init__(self, state["options"], state["_name"], built_in)
        self.resumed = state["resumed"]
        self.publisher.report = state["verdicts"].report
        self.publisher.reporter = state["verdicts"].reporter


def register_guard_modules() -> None:
    """A guard in a checkpoint is read by torch's unpickler, which looks in `sys.modules`."""
    modules: dict[str, dict[str, type]] = {
        "syncguard.monitor": {"Monitor": _StoredMonitor},
        "syncguard.verdicts": {"Verdicts": _Attributes},
        "syncguard.silencing": {"Silencer": Silencer, "Rule": IgnoreRule},
        "syncguard.crashes.weights": {"Weights": _Attributes},
    }
    for name, classes in modules.items():
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(classes)
