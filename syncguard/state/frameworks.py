"""Lists each framework's packages and classes for the core, by name and without importing them.

A plain `Guard` can reach a Fabric or an Engine with no adapter loaded, so the built-in frameworks
are known from the start.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from syncguard.base import stacks


@dataclass(frozen=True)
class FrameworkProfile:
    """A `FrameworkProfile` names a framework's packages, and its classes by their dotted names."""

    packages: tuple[str, ...] = ()
    """These are the framework's packages. Their frames do not count as the user's, and their
    globals are not rolled back."""
    root_types: tuple[str, ...] = ()
    """These are the classes of trainers and engines. Only the attributes that the step's code
    refers to are followed."""
    part_types: tuple[str, ...] = ()
    """These are the classes of a trainer's or an engine's parts, treated like `root_types`."""
    logger_types: tuple[str, ...] = ()
    """These are the logger classes, whose writing methods are muted in replays."""
    opaque_types: tuple[str, ...] = ()
    """Objects of these classes are never saved and never looked into."""


def _under(packages: tuple[str, ...], *names: str) -> tuple[str, ...]:
    return tuple(f"{package}.{name}" for package in packages for name in names)


_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_FABRICS = ("lightning.fabric", "lightning_fabric")
LIGHTNING = FrameworkProfile(
    ("lightning", "lightning_fabric", "pytorch_lightning"),
    (*_under(_TRAINERS, "trainer.trainer.Trainer"), *_under(_FABRICS, "fabric.Fabric")),
    _under(_TRAINERS, "loops.loop._Loop", "strategies.strategy.Strategy"),
    _under(_FABRICS, "loggers.logger.Logger", "loggers.csv_logs._ExperimentWriter"),
    _under(_TRAINERS, "profilers.profiler.Profiler"),
)
IGNITE = FrameworkProfile(
    ("ignite",),
    ("ignite.engine.engine.Engine",),
    logger_types=("ignite.handlers.base_logger.BaseLogger",),
)
_known: list[FrameworkProfile] = []
on_change: list[Callable[[], None]] = [stacks.is_users.cache_clear]


def register(profile: FrameworkProfile) -> None:
    """Make a framework known to every guard of the process."""
    if profile not in _known:
        _known.append(profile)
        stacks.FRAMEWORKS.update(profile.packages)
        for forget in on_change:
            forget()


def named(field: str) -> list[str]:
    """Return the dotted names listed in one field, such as `root_types`, of all known profiles."""
    return [name for profile in _known for name in getattr(profile, field)]


register(LIGHTNING)
register(IGNITE)
