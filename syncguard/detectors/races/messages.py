"""Turns a confirmed race into a finding, and into a wait that avoids it in later replays."""

from __future__ import annotations

import math
from typing import Any

from syncguard.base.stacks import location
from syncguard.detectors.races.builder import LocatedRace, RaceSide, lane_of
from syncguard.detectors.races.confirm import Race
from syncguard.findings import Finding
from syncguard.replay.plan import Trace, Work, Workaround
from syncguard.replay.sketch import Values
from syncguard.state.object_graph import ObjectGraph

_MAX_NAMES = 20


def workaround_for(race: Race, again: bool) -> Workaround:
    """Return the wait that avoids a race in later replays, placed where the fix would go.

    It is a sync after the late launch instead if host code overtook, or if the race came `again`.
    """
    late = race.trace.launches[race.window.late]
    if race.window.overtaker is None or again:
        return Workaround(late.place)
    return Workaround(race.trace.launches[race.window.overtaker].place, awaited=late.stream)


def race_finding(
    race: Race, normal_was_wrong: bool, normal: Values, graph: ObjectGraph, method: str
) -> Finding:
    """Return the finding for a confirmed race, with the table of its replays as evidence."""
    located = _located(race, graph)
    delay_ms = round(1e3 * race.window.failing.delays.get(race.window.late, 0.0))
    shown = _first_wrong_scalar(race)
    provoked = f"{located.late.lane} delayed by {delay_ms} ms" if delay_ms else "no delay"
    control = f"the same, with a sync before {location(located.blame.sites[1])}"
    rows = [
        ("synchronized", 0, 1, race.right),
        ("normal", int(normal_was_wrong), 1, normal),
        (provoked, race.trials, race.trials, race.wrong),
        (control, 0, race.trials, race.control),
    ]
    evidence: dict[str, Any] = {
        "replays": [_row(*row, shown) for row in rows],
        "values": race.reached[:_MAX_NAMES],
        "value_count": len(race.reached),
        "without_delay": normal_was_wrong or not delay_ms,
        "delay_ms": delay_ms,
        "method": method,
    }
    if shown:
        evidence["value_name"] = shown
    if not delay_ms:
        evidence["notes"] = ["With no delay, the first site is the last work that could be late."]
        if race.window.overtaker is None and race.window.failing.line is None:
            evidence["notes"].append("The host's access is shortly before the second site.")
    return located.finding(evidence)


def _first_wrong_scalar(race: Race) -> str:
    numbers = [name for name in race.reached if race.right.scalar(name) is not None]
    return numbers[0] if numbers else ""


def _row(name: str, wrong: int, runs: int, values: Values, shown: str) -> dict[str, Any]:
    row: dict[str, Any] = {"name": name, "wrong": wrong, "runs": runs}
    if (value := values.scalar(shown)) is not None:
        row["value"] = value if math.isfinite(value) else str(value)
    return row


def _located(race: Race, graph: ObjectGraph) -> LocatedRace:
    trace, index, overtaker = race.trace, race.window.late, race.window.overtaker
    late = trace.launches[index]
    stays_on_stream = index > 0 and trace.launches[index - 1].stream == late.stream
    return LocatedRace(
        race.kind,
        _launch_side(trace, index, graph),
        _host_side(race) if overtaker is None else _launch_side(trace, overtaker, graph),
        reuses_memory=race.memory_reused,
        is_graph=late.work is Work.GRAPH,
        follows_event=stays_on_stream and index in trace.records,
    )


def _launch_side(trace: Trace, index: int, graph: ObjectGraph) -> RaceSide:
    launch = trace.launches[index]
    stack, operation = trace.origin(launch)
    handle = trace.handles[launch.stream]
    side_streams = sum(map(bool, trace.handles[: launch.stream + 1]))
    return RaceSide(
        stack,
        lane=lane_of(side_streams if handle else handle),
        stream=launch.stream,
        variable=graph.streams.get(handle or 0, ""),
        operation=operation,
        layer=graph.layers.get((trace.forward_of(launch) or launch).module, ""),
    )


def _host_side(race: Race) -> RaceSide:
    """Return the host code that overtakes a copy, as closely as bisection has narrowed it."""
    trace, line, following = race.trace, race.window.failing.line, race.window.failing.end // 2
    if line and line <= len(trace.lines):
        return RaceSide(trace.lines[line - 1])
    # It is still on the line of the last launch, or somewhere before the line of the next.
    index = following if line is None else following - 1
    return RaceSide(trace.launches[min(index, len(trace.launches) - 1)].stack)
