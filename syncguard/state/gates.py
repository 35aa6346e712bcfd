"""Defers handling objects that are large or cannot be saved, until the step is seen to use them.

A *gate* is an edge of the object graph whose use can be observed in a replay: reading an attribute,
loading a global or a closure's variable, or referring to an attribute of a module or a trainer. An
object is *parked* if every way to it leads through a gate that is still shut.

A parked object is saved as soon as a function whose bytecode refers to its gate is called. An
*obstacle* cannot be saved. It stops the replay only when the instruction that loads it is about to
run, since the step may well not get there.

Each value behind a gate starts a *region*, which also has the objects between it and the next
gates.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from syncguard.base import torch_private
from syncguard.base.patching import patched
from syncguard.base.process import is_replaying
from syncguard.state.containers import MISSING
from syncguard.state.obstacles import Obstacle

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class AttributeGate(NamedTuple):
    """This gate opens when the step reads an attribute that holds one particular value."""

    owner: type
    name: str
    value_id: int


class CallGate(NamedTuple):
    """This gate opens when the step calls the function whose code object has the id `code_id`."""

    code_id: int


class LoadGate(NamedTuple):
    """This gate opens when a function loads a global or a variable of its closure."""

    code_id: int
    name: str


Gate = AttributeGate | CallGate | LoadGate | str
"""A `Gate` is an edge of the object graph whose use a replay can observe. One that is a string
opens when the step's code uses an attribute of that name."""
Way = Gate | int | None
"""A `Way` says how a value is reached: through a gate, from inside the region with this id, or, if
it is None, with no gate in between."""


class Gates:
    """`Gates` tracks which objects are parked, and the gates that would release them."""

    def __init__(self) -> None:
        self._region_of: dict[int, int] = {}
        self._ways_into: dict[int, list[Way]] = {}
        self._parked: dict[int, list[tuple[str, Any]]] = defaultdict(list)
        self._obstacles: dict[int, list[Obstacle]] = defaultdict(list)
        self._opened: set[Hashable] = set()
        self._named: set[Hashable] = set()
        self._open_kinds: tuple[type, ...] = ()
        self._order: dict[int, int] = {}
        """This numbers the regions that have had a parked value or an obstacle, so that `release`
        always goes through them in one order."""
        self._stale: set[int] = set()
        """These are the regions whose gates or contents have changed since `release` last checked
        them."""
        self._dependents: dict[Way, set[int]] = defaultdict(set)
        """This maps each gate and each region to the regions behind it that `release` has
        checked."""
        self._keeps_shut: dict[int, set[Gate]] = {}
        """This maps each region to the gates that its parked values or obstacles keep shut."""
        self._reasons_to_shut: Counter[Gate] = Counter()
        self._shut_attributes: Counter[tuple[type, str]] = Counter()
        self.shut: set[Gate] = set()
        """These are the gates that have a parked value or an obstacle behind them."""
        self.met: list[Obstacle] = []
        """These are the obstacles whose gates have opened."""

    def enter(self, value: object, way: Way) -> int | None:
        """Assign a newly found value to a region, and return its id, or None if it is ungated."""
        if way is None:
            return None
        if isinstance(way, int):
            region = way
        else:
            region = id(value)
            self._ways_into[region] = [way]
        self._region_of[id(value)] = region
        return region

    def add_way(self, value: object, way: Way) -> None:
        """Record another gate or region that leads to a value which was already found."""
        if (region := self._region_of.get(id(value))) is not None and way != region:
            self._ways_into[region].append(way)
            self._mark_stale([region])

    def park(self, region: int, path: str, value: object) -> None:
        self._parked[region].append((path, value))
        self._order.setdefault(region, len(self._order))
        self._stale.add(region)

    def bar(self, region: int, obstacle: Obstacle) -> None:
        self._obstacles[region].append(obstacle)
        self._order.setdefault(region, len(self._order))
        self._stale.add(region)

    @property
    def parked(self) -> list[object]:
        return [value for entries in self._parked.values() for _, value in entries]

    @property
    def obstacles_ahead(self) -> list[Obstacle]:
        return [each for obstacles in self._obstacles.values() for each in obstacles]

    def name(self, gates: Collection[Gate]) -> None:
        """Mark gates that a starting function refers to, so their parked values get released."""
        self._named.update(gates)
        self._mark_stale(gates)

    def open(self, gates: Collection[Gate]) -> None:
        self._opened.update(gates)
        self._mark_stale(gates)

    def is_open(self, gate: Gate) -> bool:
        return gate in self._opened

    def open_all(self, *kinds: type) -> None:
        """Count all gates of some kinds as open, for code whose use of them cannot be observed."""
        if new := tuple(kind for kind in kinds if kind not in self._open_kinds):
            self._open_kinds += new
            self._stale.update(self._order)

    def _mark_stale(self, ways: Iterable[Way]) -> None:
        for way in self._dependents.keys() & ways:
            self._stale |= self._dependents.pop(way)

    def release(self, wanted: Callable[[Any], bool] | None = None) -> list[tuple[str, Any]]:
        """Unpark and return the values that are now reachable, and those that `wanted` accepts."""
        stale, self._stale = self._stale.union(self._parked if wanted else ()), set()
        released: list[tuple[str, Any]] = []
        for region in sorted(stale, key=self._order.__getitem__):
            gates = self._gates_of(region)
            released += self._review_parked(region, gates, wanted)
            self._review_obstacles(region, gates)
            if region in self._parked:
                self._keep_shut(region, set(filter(None, gates)))
            else:
                self._keep_shut(region, _visible(gates) if region in self._obstacles else set())
        return released

    def _review_parked(
        self, region: int, gates: list[Gate | None], wanted: Callable[[Any], bool] | None
    ) -> list[tuple[str, Any]]:
        """Remove and return a region's parked values that are now reachable or are wanted."""
        if region not in self._parked:
            return []
        if not (self._named.isdisjoint(gates) and all(map(self._is_shut, gates))):
            return self._parked.pop(region)
        if wanted is None:
            return []
        entries = self._parked[region]
        self._parked[region] = [(path, value) for path, value in entries if not wanted(value)]
        return [(path, value) for path, value in entries if wanted(value)]

    def _review_obstacles(self, region: int, gates: list[Gate | None]) -> None:
        """Move a region's obstacles to `met` if one of its gates is open or cannot be observed.

        A gate stays shut for good once it has stopped a replay, for the step's `finally` blocks.
        """
        if region not in self._obstacles:
            return
        # Compiled code loads its globals unseen, but it leaves unknown code for Python to call.
        is_code = all(obstacle.is_code for obstacle in self._obstacles[region])
        assumed = tuple(kind for kind in self._open_kinds if kind is AttributeGate or not is_code)
        if any(not _can_see(g) or g in self._opened or isinstance(g, assumed) for g in gates):
            self.met += self._obstacles.pop(region)
            self._count_reasons(_visible(gates), 1)

    def _keep_shut(self, region: int, gates: set[Gate]) -> None:
        self._count_reasons(gates, 1)
        self._count_reasons(self._keeps_shut.get(region, ()), -1)
        self._keeps_shut[region] = gates

    def _count_reasons(self, gates: Iterable[Gate], change: int) -> None:
        """Add `change` to each gate's count of reasons to stay shut, and update `shut` to match."""
        for gate in gates:
            self._reasons_to_shut[gate] += change
            (self.shut.add if self._reasons_to_shut[gate] else self.shut.discard)(gate)
            if isinstance(gate, AttributeGate):
                self._shut_attributes[gate.owner, gate.name] += change

    def _gates_of(self, region: int) -> list[Gate | None]:
        """Return the gates that lead to a region.

        The region is also noted as a dependent of each gate and each region on the way.
        """
        gates: list[Gate | None] = []
        pending, seen = [region], {region}
        while pending:
            for way in self._ways_into[pending.pop()]:
                if not isinstance(way, int):
                    gates.append(way)
                elif way not in seen:
                    seen.add(way)
                    pending.append(way)
        for way in (*gates, *seen):
            self._dependents[way].add(region)
        return gates

    def _is_shut(self, gate: Gate | None) -> bool:
        return (
            _can_see(gate) and gate not in self._opened and not isinstance(gate, self._open_kinds)
        )

    def intercepting_attributes(self, on_read: Callable[[AttributeGate], None]) -> ExitStack:
        """Call `on_read` when a replay reads a shut attribute, until the returned stack closes."""
        stack = ExitStack()
        for owner, name in +self._shut_attributes:
            stack.enter_context(patched(owner, name, _GatedAttribute(owner, name, self, on_read)))
        return stack


def _can_see(gate: Gate | None) -> bool:
    return (
        _can_intercept(gate.owner, gate.name)
        if isinstance(gate, AttributeGate)
        else gate is not None
    )


def _visible(gates: list[Gate | None]) -> set[Gate]:
    return {gate for gate in gates if gate is not None and _can_see(gate)}


def _on_class(owner: type, name: str) -> Any:
    found = next((vars(base)[name] for base in owner.__mro__ if name in vars(base)), MISSING)
    return found.default if isinstance(found, _GatedAttribute) else found


def _can_intercept(owner: type, name: str) -> bool:
    """Return whether a descriptor on a class would see every read of an instance attribute.

    Torch reads the tables of modules and optimizers straight from their `__dict__`.
    """
    return (
        owner.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        and _on_class(owner, "__getattribute__") is object.__getattribute__
        and not hasattr(type(_on_class(owner, name)), "__get__")
        and not issubclass(owner, torch.optim.Optimizer)
        and not (issubclass(owner, torch.nn.Module) and name in torch_private.MODULE_FIELDS)
    )


class _GatedAttribute:
    """This descriptor reports reads of an instance attribute, and otherwise acts like it."""

    def __init__(
        self, owner: type, name: str, gates: Gates, on_read: Callable[[AttributeGate], None]
    ) -> None:
        self.default = _on_class(owner, name)
        self._name, self._gates, self._on_read = name, gates, on_read

    @torch_private.never_compiled
    def __get__(self, instance: object, _: type | None = None) -> Any:
        value = self.default if instance is None else vars(instance).get(self._name, self.default)
        if value is MISSING:
            raise AttributeError(self._name)
        gate = AttributeGate(type(instance), self._name, id(value))
        if gate in self._gates.shut and is_replaying():
            self._on_read(gate)
        return value

    @torch_private.never_compiled
    def __set__(self, instance: object, value: object) -> None:
        vars(instance)[self._name] = value

    def __delete__(self, instance: object) -> None:
        if vars(instance).pop(self._name, MISSING) is MISSING:
            raise AttributeError(self._name)
