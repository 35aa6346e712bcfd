"""Finds every object that a step can reach from a few roots, and saves their Python state.

Objects are followed through their attributes, and functions through their closures. The user's own
functions are also followed to the globals that they use. Other libraries' functions are followed
when a replay calls them, so the graph can grow while one runs. That is safe because every object is
visited before a replay changes it, and nothing is visited twice. `policy.py` has the rule for each
type, `visitors.py` applies it, and `gates.py` decides which objects are left for later.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import BuiltinFunctionType
from typing import Any

from syncguard.state import containers, visitors
from syncguard.state.containers import attribute_name
from syncguard.state.graph_contents import GraphContents
from syncguard.state.instances import outside
from syncguard.state.obstacles import Obstacle

_MAX_OBJECTS = 5_000_000
_LONGEST_PATH = 400  # or the paths into a long chain of objects would take quadratic memory


class ObjectGraph(GraphContents):
    """An `ObjectGraph` walks the objects reachable from some roots, and runs each one's visitor."""

    def visit(self, entries: Iterable[tuple[str, Any]]) -> ObjectGraph:
        """Walk from some roots, each given with its path, and return the graph."""
        for path, root in entries:
            self.roots.append((path, root))
            self.add(path, root)
            self._drain()
        return self.finish()

    def finish(self, wanted: Callable[[Any], bool] | None = None) -> ObjectGraph:
        """Visit the queued values and those behind open gates, and return the graph.

        Args:
            wanted: The parked values for which this is true are followed too.
        """
        while True:
            self._drain()
            self._follow_names()
            if self._pending:
                continue
            if not (released := self.gates.release(wanted)):
                break
            for path, value in released:
                self.way = None
                kind: type = type(value)
                visitors.visitor_for(kind)(self, path, value)
        if self._empties.targets:
            self.holders.append(self._empties)
            self._empties = containers.SavedEmptyDicts()
        self.way = None
        return self

    def _drain(self) -> None:
        """Visit each pending value, and all that those visits add."""
        pending, seen, known, gates = self._pending, self._seen, self._known, self.gates
        while pending:
            path, value, way = pending.popleft()
            if path in self._excluded_names:
                self._exclude(value)
            elif id(value) in seen:
                gates.add_way(value, way)
            elif id(value) not in known:
                seen[id(value)] = value
                if len(path) > _LONGEST_PATH:
                    path = f"{path[: _LONGEST_PATH // 4]}...{path[-_LONGEST_PATH // 4 :]}"
                self.way = None if self.data_only else gates.enter(value, way)
                kind: type = type(value)
                stops = issubclass(kind, self._stop_at_types)
                (outside if stops else visitors.visitor_for(kind))(self, path, value)
            if len(seen) > _MAX_OBJECTS:
                what = f"reaches over {_MAX_OBJECTS:,} objects"
                self.gates.met.append(Obstacle(what, path.partition("[")[0]))
                pending.clear()
        self.way = None

    def _follow_names(self) -> None:
        if not self._new_names:
            return
        self._new_names = False
        for path, namespace, followed in self._by_name:
            names = self._attributes.intersection(list(namespace))
            if "__name__" in namespace:  # what a module gains is not taken away with the rest
                names |= self._stored
            for name in sorted(each for each in names - followed if not each.startswith("__")):
                followed.add(name)
                value = self.bind_name(inner := attribute_name(path, name), namespace, name)
                # Any object may have a method of that name, and the fence sees this one's calls.
                if not ("__name__" in namespace and issubclass(type(value), BuiltinFunctionType)):
                    self.add(inner, value, name)
