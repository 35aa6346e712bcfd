"""Saves and loads the guard's part of a checkpoint: its measured noise, totals and epochs' orders.

Findings are left out on purpose. After a resume, a bug that is still there is reported again, and
one that has been fixed is not.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from syncguard.runtime.monitor import Monitor

FORMAT = 1


def save(monitor: Monitor) -> dict[str, Any]:
    """Return the guard's state as plain values."""
    report, earlier = monitor.publisher.report, monitor.resumed
    noise = {name: dict(levels) for name, levels in earlier.get("noise", {}).items()}
    epochs = {name: dict(orders) for name, orders in earlier.get("epochs", {}).items()}
    for name, loop in monitor.loops.items():
        noise[name] = dict(loop.noise.levels)
        epochs |= {name: dict(loop.epoch_orders)} if loop.epoch_orders else {}
    return {
        "format": FORMAT,
        "checks": earlier.get("checks", 0) + report.checks,
        "findings": earlier.get("findings", 0) + len(report.findings),
        "noise": noise,
        **({"epochs": epochs} if epochs else {}),
    }


def load(monitor: Monitor, state: Mapping[str, Any]) -> None:
    """Restore a monitor's state from the output of `save`.

    Raise `ValueError` if that state is damaged or has a newer format.
    """
    found = state.get("format") if isinstance(state, Mapping) else None
    if found != FORMAT:
        raise ValueError(
            f"SyncGuard: this state has format {found!r}, and this version reads format {FORMAT}. "
            "Upgrade syncguard, or remove the guard's entry from the checkpoint."
        )
    try:
        noise = {
            str(loop): {str(name): float(level) for name, level in levels.items()}
            for loop, levels in state["noise"].items()
        }
        epochs = {
            str(loop): {int(step): int(digest) for step, digest in orders.items()}
            for loop, orders in state.get("epochs", {}).items()
        }
        checks, findings = int(state["checks"]), int(state["findings"])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"SyncGuard: the guard's saved state is damaged ({error!r}).") from error
    report = monitor.publisher.report
    checks, findings = checks - report.checks, findings - len(report.findings)
    monitor.resumed = {"checks": checks, "findings": findings, "noise": noise, "epochs": epochs}
    for name, loop in monitor.loops.items():
        loop.noise.levels = dict(noise.get(name, {}))
        loop.epoch_orders = dict(epochs.get(name, {}))
