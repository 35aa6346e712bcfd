"""Saves the contents of mutable Python objects, and puts them back in place, keeping aliases.

Containers are read and written through their base type, because subclasses such as transformers'
ModelOutput forbid or redefine the usual methods.
"""

from __future__ import annotations

import itertools
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from operator import is_
from typing import Any

import torch

from syncguard.base import python_private

MISSING: Any = object()
PLAIN = frozenset((int, float, bool, str, bytes, complex, type(None), range))
Entries = Iterator[tuple[str, Any]]
Namer = Callable[[str, Any], str]


class StateHolder:
    """A `StateHolder` saves one piece of Python state when it is made, and can put it back."""

    __slots__ = ()

    def changes(self) -> Entries:
        """Yield the path and the new value of each entry that differs from the saved state."""
        return iter(())

    def restore(self) -> object:
        """Restore the saved state, and return the objects that this removed from it.

        The caller keeps them alive, so that no finalizer runs yet.
        """
        return None

    def contents(self) -> dict[Any, Any]:
        """Return the state as it is now, by key, so that two moments can be compared."""
        return {}

    def keep(self, entries: dict[Any, Any]) -> None:
        """Add some entries of `contents` to the saved state, so that rollbacks keep them."""


def attribute_name(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def item_name(path: str, key: Any) -> str:
    return f"{path}[{key!r}]" if isinstance(key, str | int) else f"{path}[<{type(key).__name__}>]"


def are_constant(values: Iterable[Any], kinds: set[type]) -> bool:
    """Return whether all values are numbers, strings or the like, or all are tuples of those.

    A dataset's list of files is an example. `PLAIN` has the types that count.

    Args:
        values: The values.
        kinds: The set of their types.
    """
    if kinds == {tuple}:
        kinds = set(map(type, itertools.chain.from_iterable(values)))
    return kinds <= PLAIN


def _same(now: Any, saved: list[Any]) -> bool:
    return len(now) == len(saved) and all(map(is_, now, saved))


class SavedMapping(StateHolder):
    """A `SavedMapping` holds the entries of a dict, in their order."""

    __slots__ = ("_base", "_namer", "_path", "_target", "keys", "values")

    def __init__(self, path: str, target: dict[Any, Any], namer: Namer = item_name) -> None:
        self._path, self._target, self._namer = path, target, namer
        self._base: Any = OrderedDict if isinstance(target, OrderedDict) else dict
        self.keys = list(self._base.keys(target))
        self.values = list(self._base.values(target))

    def _unchanged(self) -> bool:
        if not self.keys:
            return not dict.__len__(self._target)
        keys, values = self._base.keys(self._target), self._base.values(self._target)
        return _same(values, self.values) and _same(keys, self.keys)

    def changes(self) -> Entries:
        if not self._unchanged():
            saved = dict(zip(self.keys, self.values, strict=True))
            for key, value in list(self._base.items(self._target)):
                if saved.get(key, MISSING) is not value:
                    yield self._namer(self._path, key), value

    def restore(self) -> object:
        if self._unchanged():
            return None
        base, target, displaced = self._base, self._target, self.contents()
        saved = dict(zip(self.keys, self.values, strict=True))
        for key in [key for key in base.keys(target) if key not in saved]:
            base.__delitem__(target, key)
        if not _same(base.keys(target), self.keys):  # otherwise other threads never see a gap
            base.clear(target)
        for key, value in saved.items():
            base.__setitem__(target, key, value)
        return displaced

    def contents(self) -> dict[Any, Any]:
        return dict(self._base.items(self._target))

    def keep(self, entries: dict[Any, Any]) -> None:
        saved = dict(zip(self.keys, self.values, strict=True)) | entries
        self.keys, self.values = list(saved), list(saved.values())


class SavedEmptyDicts(StateHolder):
    """`SavedEmptyDicts` saves many empty dicts, and empties them again in a rollback.

    Each `nn.Module` has a dozen, so they are handled in bulk.
    """

    def __init__(self) -> None:
        self.targets: list[Any] = []
        self._places: list[tuple[Any, ...]] = []
        self._kept: dict[tuple[int, Any], Any] = {}

    def add(self, target: dict[Any, Any], place: tuple[Any, ...]) -> None:
        """Save an empty dict. Its entries' paths are built only if it is filled, which is rare.

        Args:
            target: The dict.
            place: A function that builds paths, then the dict's path, or its owner's path and key.
        """
        self.targets.append(target)
        self._places.append(place)

    def _filled(self) -> Iterator[int]:
        return itertools.compress(itertools.count(), self.targets)

    def changes(self) -> Entries:
        for index in self._filled():
            namer, path, *own_key = self._places[index]
            if own_key:
                namer, path = item_name, namer(path, *own_key)
            for key, value in list(self.targets[index].items()):
                yield namer(path, key), value

    def restore(self) -> object:
        displaced = self.contents()
        for index in list(self._filled()):
            self.targets[index].clear()
        for (index, key), value in self._kept.items():
            self.targets[index][key] = value
        return displaced or None

    def contents(self) -> dict[Any, Any]:
        return {(i, key): value for i in self._filled() for key, value in self.targets[i].items()}

    def keep(self, entries: dict[Any, Any]) -> None:
        self._kept |= entries


class SavedSequence(StateHolder):
    """A `SavedSequence` holds the items of a list or a deque."""

    __slots__ = ("_base", "_path", "_target", "values")

    def __init__(self, path: str, target: Any, base: Any) -> None:
        self._path, self._target, self._base = path, target, base
        self.values = self._now()

    def _now(self) -> list[Any]:
        return list(self._base.__iter__(self._target))

    def changes(self) -> Entries:
        now, saved = self._now(), self.values
        if not _same(now, saved):
            for index, value in enumerate(now):
                if index >= len(saved):  # counted from the end, to keep its name as the list grows
                    yield f"{self._path}[{index - len(now)}]", value
                elif value is not saved[index]:
                    yield f"{self._path}[{index}]", value

    def restore(self) -> object:
        if _same(now := self._now(), self.values):
            return None
        self._base.clear(self._target)
        self._base.extend(self._target, self.values)
        return now

    def contents(self) -> dict[Any, Any]:
        return dict(enumerate(self._now()))

    def keep(self, entries: dict[Any, Any]) -> None:
        for index, value in entries.items():
            self.values[index : index + 1] = [value]


class SavedSet(StateHolder):
    """A `SavedSet` holds the members of a set. Refilling the set need not bring back its order."""

    __slots__ = ("_has_gaps", "_size", "_target", "path", "values")

    def __init__(self, path: str, target: set[Any]) -> None:
        self.path, self._target = path, target
        self.values = list(set.__iter__(target))
        self._size = set.__sizeof__(target)
        self._has_gaps = python_private.has_lost_members(target)

    def survives(self, method: str) -> bool:
        """Return whether a rollback can restore the set after `method`, with any fixed order."""
        if not all(map(_has_fixed_hash, self.values)):
            return True  # its order differs from run to run anyway
        return method != "pop" and not self._has_gaps and self._exact_filling() is not None

    def _exact_filling(self) -> Iterable[Any] | None:
        """Return the members in a form that gives the set its old order and size, or None.

        A list makes the table grow step by step, and a dict makes it grow at once.
        """
        for members in (self.values, dict.fromkeys(self.values)):
            twin = set(members)
            if _same(twin, self.values) and twin.__sizeof__() == self._size:
                return members
        return None

    def restore(self) -> object:
        target, now = self._target, list(set.__iter__(self._target))
        gained_gaps = python_private.has_lost_members(target) and not self._has_gaps
        if _same(now, self.values) and not gained_gaps:
            return None
        set.clear(target)
        set.update(target, self._exact_filling() or self.values)
        return now

    def contents(self) -> dict[Any, Any]:
        return dict.fromkeys(set.__iter__(self._target))

    def keep(self, entries: dict[Any, Any]) -> None:
        self.values += entries


def _has_fixed_hash(value: object) -> bool:
    """Return whether a value has the same hash in every run of the program."""
    if isinstance(value, tuple | frozenset):
        return all(map(_has_fixed_hash, value))
    if isinstance(value, str | bytes):
        return os.environ.get("PYTHONHASHSEED", "").isdigit()
    return type(value).__hash__ not in (object.__hash__, torch.Tensor.__hash__)


class SavedClass(StateHolder):
    """A `SavedClass` holds an object's `__class__`, which a parametrization replaces."""

    __slots__ = ("_kind", "_target")

    def __init__(self, target: object) -> None:
        self._target, self._kind = target, type(target)

    def restore(self) -> None:
        if type(self._target) is not self._kind:
            object.__setattr__(self._target, "__class__", self._kind)


class Binding(StateHolder):
    """A `Binding` holds the value of a global, a class attribute, a slot or a closure's cell."""

    __slots__ = ("_delete", "_get", "_path", "_set", "value")

    def __init__(
        self,
        path: str,
        get: Callable[[], Any],
        set: Callable[[Any], object],
        delete: Callable[[], object],
    ) -> None:
        self._path, self._get, self._set, self._delete = path, get, set, delete
        self.value = self._now()

    @classmethod
    def in_namespace(cls, path: str, namespace: dict[str, Any], name: str) -> Binding:
        return cls(
            path,
            lambda: namespace[name],
            lambda value: namespace.__setitem__(name, value),
            lambda: namespace.pop(name),
        )

    @classmethod
    def through(cls, path: str, descriptor: Any, owner: object) -> Binding:
        """Return a binding that saves and restores an object's slot, cell or native field."""
        return cls(
            path,
            lambda: descriptor.__get__(owner),
            lambda value: descriptor.__set__(owner, value),
            lambda: descriptor.__delete__(owner),
        )

    @property
    def is_stored(self) -> bool:
        """Return whether the value is kept somewhere, and not computed for each read."""
        return self._now() is self.value and type(self.value) not in (int, float)

    def _now(self) -> Any:
        try:
            return self._get()
        except (AttributeError, KeyError, ValueError):
            return MISSING

    def changes(self) -> Entries:
        if (now := self._now()) is not self.value and now is not MISSING:
            yield self._path, now

    def restore(self) -> object:
        if (now := self._now()) is self.value:
            return None
        self._delete() if self.value is MISSING else self._set(self.value)
        return now

    def contents(self) -> dict[Any, Any]:
        return {None: self._now()}

    def keep(self, entries: dict[Any, Any]) -> None:
        self.value = entries[None]


class SavedClassAttributes(StateHolder):
    """`SavedClassAttributes` holds the attributes of a class itself."""

    def __init__(self, target: type) -> None:
        self._target = target
        self.saved = dict(vars(target))

    def changes(self) -> Entries:
        for name, value in list(vars(self._target).items()):
            if self.saved.get(name, MISSING) is not value:
                yield f"{self._target.__name__}.{name}", value

    def restore(self) -> object:
        now = self.contents()
        for name in now.keys() - self.saved.keys():
            type.__delattr__(self._target, name)
        for name, value in self.saved.items():
            if vars(self._target).get(name, MISSING) is not value:
                type.__setattr__(self._target, name, value)
        return None if _same(now.values(), list(self.saved.values())) else now

    def contents(self) -> dict[Any, Any]:
        return dict(vars(self._target))

    def keep(self, entries: dict[Any, Any]) -> None:
        self.saved |= entries


class Opaque(StateHolder):
    """An `Opaque` saves and restores state through a getter and a setter, and never compares it."""

    def __init__(self, get: Callable[[], Any], set: Callable[[Any], object]) -> None:
        self._set, self._state = set, get()

    def restore(self) -> None:
        self._set(self._state)
