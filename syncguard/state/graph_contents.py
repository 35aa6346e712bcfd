"""Stores the objects that a walk of the object graph has found, and those still to be visited.

The visitors fill these in, and `object_graph.py` runs the visitors.
"""

from __future__ import annotations

import functools
import re
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from syncguard.base.errors import CannotReplay
from syncguard.state import containers, natives, stop_types
from syncguard.state.containers import PLAIN, Binding, StateHolder, item_name
from syncguard.state.gates import AttributeGate, Gates, Way
from syncguard.state.natives import Native
from syncguard.state.obstacles import Obstacle, obstacle_of, refusal_for
from syncguard.state.shared_memory import SharedMappings


class GraphContents:
    """`GraphContents` holds the objects reached from some roots, sorted by how they are saved.

    Args:
        known: An earlier graph, whose objects are skipped. With it, plain values are kept too.
        stop_at_types: Objects of these types are not looked into.
        data_only: Whether to leave out code, and to park nothing.
        exclude: The objects to leave alone, and paths such as "self.cache".
        parks_tensors: Whether a large tensor may be parked behind a gate.
    """

    def __init__(
        self,
        *,
        known: GraphContents | None = None,
        stop_at_types: tuple[type, ...] = (),
        data_only: bool = False,
        exclude: Sequence[object] = (),
        parks_tensors: bool = True,
    ) -> None:
        self.data_only, self._stop_at_types = data_only, stop_at_types
        self.parks_tensors = parks_tensors
        self.keeps_plain = known is not None
        self.gates = Gates()
        self.roots: list[tuple[str, Any]] = []
        self.holders: list[StateHolder] = []
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self.arrays: list[tuple[str, np.ndarray]] = []
        self.plain: list[tuple[str, Any]] = []
        self.modules: list[torch.nn.Module] = []
        self.layers: dict[int, str] = {}
        """This maps each `nn.Module`'s id to its name."""
        self.optimizers: list[torch.optim.Optimizer] = []
        self.generators: list[Any] = []
        """These random generators are the step's own, and not the global ones."""
        self.streams: dict[int, str] = {}
        self.loggers: list[object] = []
        self.locks: list[tuple[str, Any]] = []
        self.collectives: list[tuple[str, Any]] = []
        self.signals: list[object] = []
        self.outside: list[object] = []
        """These are the objects that were found, but are neither saved nor copied with a batch."""
        self.paths: dict[int, str] = {}
        """This has the path of each queue and each file, by its id."""
        self.rewound_files: set[int] = set()
        self.shields: list[Callable[[], AbstractContextManager[object]]] = []
        """These functions return contexts that each replay enters, so that it cannot change state
        that is not saved."""
        self.sets: dict[int, containers.SavedSet] = {}
        self.kept_caches: set[int] = set()
        """This has the code id of each function whose `lru_cache` keeps a replay's entries. Those
        are a library's caches, and the user's that are bounded and not empty."""
        self.libraries: set[str] = set()
        """These are the packages that the user's code refers to, or whose objects the walk
        found."""
        self.shared_mappings = SharedMappings()
        self.getters: dict[int, str] = {}
        """This has the path of each property of a trainer or an engine, by the id of its code."""
        self.functions: set[int] = set()
        """This has the id of each function's code whose closure has been followed."""
        self.compiled = self.maps_files = False
        self.excluded: dict[int, object] = dict(known.excluded) if known else {}
        self._excluded_names = tuple(each for each in exclude if isinstance(each, str))
        self._seen: dict[int, object] = {}
        self._known = known._seen if known else {}
        self.tensor_names: dict[int, str] = dict(known.tensor_names) if known else {}
        # Not a method: a cycle through the graph would keep a replay's gradients alive.
        self._item_name = functools.partial(_item_name, self.tensor_names)
        self._pending: deque[tuple[str, Any, Way]] = deque()
        self.way: Way = None
        """This is the gate or the region that leads to the value being visited, or None. The
        objects inside that value inherit it."""
        self._empties = containers.SavedEmptyDicts()
        self._attributes: set[str] = set()
        self._stored: set[str] = set()
        self._by_name: list[tuple[str, dict[str, Any], set[str]]] = []
        self._bound: dict[tuple[int, str], Any] = {}
        self._new_names = False
        for each in exclude:
            if not isinstance(each, str):
                self._exclude(each)

    def _exclude(self, value: object) -> None:
        is_module = isinstance(value, torch.nn.Module)
        parts = (*value.modules(), *value.parameters(), *value.buffers()) if is_module else ()  # type: ignore[attr-defined]
        for each in (value, *parts):
            self._seen[id(each)] = self.excluded[id(each)] = each

    def parks(self, path: str, value: object) -> bool:
        """Park the value being visited if it lies behind a gate, and return whether it does."""
        if isinstance(self.way, int):
            self.gates.park(self.way, path, value)
        return self.way is not None

    def refuse(self, path: str, value: object, what: str, way_out: str = "") -> None:
        """Make the value being visited an obstacle to replays, unless `exclude=` has its path."""
        if (name := re.sub(r"\[-?\d+\]", "[*]", path)) in self._excluded_names:
            self._exclude(value)
        else:
            self.bar(Obstacle(f"reaches {what}", name, way_out=way_out))

    def refuse_code(self, native: Native) -> None:
        """Make the native code being visited an obstacle to replays, unless it is excluded."""
        if not self.vouches_for(native.name):
            self.bar(obstacle_of(native))

    def bar(self, obstacle: Obstacle) -> None:
        """Put an obstacle behind the visited value's gates, or in `gates.met` if it has none."""
        if isinstance(self.way, int):
            self.gates.bar(self.way, obstacle)
        else:
            self.gates.met.append(obstacle)

    def vouches_for(self, name: str) -> bool:
        """Return whether `exclude=` names a function, or a package that it is in."""
        return bool(self._excluded_names) and stop_types.in_packages(name, self._excluded_names)

    def raise_if_refused(self) -> None:
        if self.gates.met:
            raise self.refusal(self.gates.met)

    def refusal(self, obstacles: Sequence[Obstacle], place: str = "") -> CannotReplay:
        """Return the `CannotReplay` that skips a check because of some obstacles.

        Its advice also lists the obstacles that the step may run into later, so that one change to
        `exclude=` is enough.
        """
        return refusal_for(obstacles, place, self._obstacles_ahead(), self._excluded_names)

    def _obstacles_ahead(self) -> Iterator[Obstacle]:
        yield from self.gates.obstacles_ahead
        refused = filter(None, map(natives.of_package, sorted(self.libraries)))
        yield from (obstacle_of(each) for each in refused if not self.vouches_for(each.name))

    def has_seen(self, value: object) -> bool:
        return id(value) in self._seen

    def seen(self) -> Iterable[object]:
        """Return every object that the walk has found or that is excluded."""
        return self._seen.values()

    def is_new(self, value: object) -> bool:
        """Mark a value that the caller saves itself as seen, and return whether it was new."""
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def add(self, path: str, value: Any, gate: Way = None) -> None:
        """Queue a value to be visited. `gate` is the gate that leads to it, if there is one."""
        if type(value) in PLAIN or issubclass(type(value), np.generic):
            if self.keeps_plain:
                self.plain.append((path, value))
        elif issubclass(type(value), torch.nn.Module):
            self._pending.appendleft((path, value, None))  # so that it names its parameters
        elif value is not containers.MISSING:
            self._pending.append((path, value, gate or self.way))

    def bind(self, path: str, binding: Binding, gate: Way = None) -> None:
        """Add a `Binding` to the state that is restored, and queue its value to be visited."""
        self.holders.append(binding)
        self.add(path, binding.value, gate)

    def bind_name(self, path: str, namespace: dict[str, Any], name: str) -> Any:
        """Save one entry of a namespace, and return the value that was saved."""
        key = (id(namespace), name)
        if key not in self._bound:
            binding = Binding.in_namespace(path, namespace, name)
            self.holders.append(binding)
            self._bound[key] = binding.value
        return self._bound[key]

    def note_attributes(self, read: Iterable[str], stored: Iterable[str]) -> None:
        """Record attribute names that the step uses, to look up in Python modules and trainers."""
        before = len(self._attributes) + len(self._stored)
        self._attributes.update(read)
        self._stored.update(stored)
        self._new_names |= len(self._attributes) + len(self._stored) > before

    @property
    def has_pending(self) -> bool:
        return bool(self._pending) or (self._new_names and bool(self._by_name))

    def by_name(self, path: str, namespace: dict[str, Any]) -> None:
        """Register a Python module's or trainer's namespace, to visit the names the step uses."""
        self._by_name.append((path, namespace, set()))
        self._new_names = True

    def mapping(
        self, path: str, target: dict[Any, Any], namer: Any = None, owner: type | None = None
    ) -> None:
        """Save a dict, and queue its keys and its values.

        Args:
            path: The path of the dict, or of the object whose attributes it holds.
            target: The dict.
            namer: The function that joins `path` and a key, by default as `path[key]`.
            owner: The class of the object whose attributes these are. Each is then behind a gate.
        """
        namer = namer or self._item_name
        if type(target) is dict and not target:
            self._empties.add(target, (namer, path))
            return
        holder = containers.SavedMapping(path, target, namer)
        self.holders.append(holder)
        keeps_plain, seen, empties = self.keeps_plain, self._seen, self._empties
        may_be_in_bulk = not self._excluded_names  # a path in `exclude` may name any of them
        for key, value in zip(holder.keys, holder.values, strict=True):
            kind = type(value)
            if type(key) not in PLAIN:
                self.add(f"{path}.keys()", key)
            if kind is OrderedDict and not value and may_be_in_bulk:
                if id(value) not in seen:
                    seen[id(value)] = value
                    empties.add(value, (namer, path, key))
            elif keeps_plain or kind not in PLAIN:
                is_attribute = owner is not None and type(key) is str
                gate = AttributeGate(owner, key, id(value)) if is_attribute else None  # type: ignore[arg-type]
                self.add(namer(path, key), value, gate)

    def items(self, path: str, values: Sequence[Any]) -> None:
        """Queue the items of a sequence, unless all are constants."""
        if not values:
            return
        kinds = set(map(type, values))
        if self.keeps_plain and len(values) > 8 and kinds <= {int, float, bool}:
            self.arrays.append((path, np.array(values, dtype=np.float64)))
        elif self.keeps_plain or not containers.are_constant(values, kinds):
            for index, value in enumerate(values):
                self.add(f"{path}[{index}]", value)


def _item_name(tensor_names: dict[int, str], path: str, key: Any) -> str:
    name = tensor_names.get(id(key))
    return item_name(path, key) if name is None else f"{path}[{name}]"
