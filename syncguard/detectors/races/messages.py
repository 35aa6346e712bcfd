"""Turns a located race into a finding, and says how later replays can look past it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from syncguard.base import stacks
from syncguard.base.stacks import location
from syncguard.detectors.races.blame import Blame
from syncguard.detectors.races.confirm import Race
from syncguard.findings import Finding, Site
from syncguard.replay.plan import Trace, Work, Workaround
from syncguard.replay.sketch import Values
from syncguard.state.object_graph import ObjectGraph

_MAX_NAMES = 20
ROLES = {
    "stream-race": ("late", "overtook"),
    "early-host-read": ("copied", "read"),
    "early-host-write": ("uploaded", "written"),
}
MESSAGES = {
    "stream-race": "One stream uses memory that another stream may still be working on.",
    "early-host-read": "The CPU reads a tensor before its non-blocking copy is known to be done.",
    "early-host-write": "The CPU overwrites pinned memory whose upload may still be queued.",
}
REUSED = "Memory is freed and handed out again while another stream may still be using it."


def workaround_for(race: Race, again: bool) -> Workaround:
    """A wait where the fix would go, or a sync after the late launch if that was not enough."""
    late = race.trace.launches[race.window.late]
    if race.window.overtaker is None or again:
        return Workaround(late.place)
    return Workaround(race.trace.launches[race.window.overtaker].place, awaited=late.stream)


def race_finding(
    race: Race, normal_was_wrong: bool, normal: Values, graph: ObjectGraph, method: str
) -> Finding:
    sites = _sites(race, graph.layers)
    delay_ms = round(1e3 * race.window.failing.delays.get(race.window.late, 0.0))
    shown = _best_to_show(race)
    blame = Blame.of(race.kind, sites)
    provoked = f"{sites[0].lane} delayed by {delay_ms} ms" if delay_ms else "no delay"
    rows = [
        ("synchronized", 0, 1, race.right),
        ("normal", int(normal_was_wrong), 1, normal),
        (provoked, race.trials, race.trials, race.wrong),
        (f"the same, with a sync before {location(blame.sites[1])}", 0, race.trials, race.control),
    ]
    evidence: dict[str, Any] = {
        "replays": [_row(*row, shown) for row in rows],
        "values": race.reached[:_MAX_NAMES],
        "value_count": len(race.reached),
        "without_delay": normal_was_wrong or not delay_ms,
        "delay_ms": delay_ms,
        "method": method,
        **blame.evidence,
    }
    if shown:
        evidence["value_name"] = shown
    if not delay_ms:
        evidence["notes"] = ["With no delay, the first site is the last work that could be late."]
        if race.window.overtaker is None and race.window.failing.line is None:
            evidence["notes"].append("The host's access is shortly before the second site.")
    return Finding(
        kind=race.kind,
        message=REUSED if race.memory_reused else MESSAGES[race.kind],
        fix=blame.preface + _fix(race, blame.sites, graph.streams),
        sites=sites,
        evidence=evidence,
    )


def _best_to_show(race: Race) -> str:
    numbers = [name for name in race.reached if race.right.scalar(name) is not None]
    return numbers[0] if numbers else ""


def _row(name: str, wrong: int, runs: int, values: Values, shown: str) -> dict[str, Any]:
    row: dict[str, Any] = {"name": name, "wrong": wrong, "runs": runs}
    if (value := values.scalar(shown)) is not None:
        row["value"] = value if math.isfinite(value) else str(value)
    return row


def _sites(race: Race, layers: Mapping[int, str]) -> tuple[Site, Site]:
    trace, window, roles = race.trace, race.window, ROLES[race.kind]
    late = _launch_site(roles[0], trace, window.late, layers)
    if window.overtaker is not None:
        return late, _launch_site(roles[1], trace, window.overtaker, layers)
    line, following = window.failing.line, window.failing.end // 2
    if line and line <= len(trace.lines):
        stack = trace.lines[line - 1]
    else:  # still on the line of the last launch, or somewhere before that of the next
        index = following if line is None else following - 1
        stack = trace.launches[min(index, len(trace.launches) - 1)].stack
    return late, stacks.site_of(roles[1], stack, lane="host")


def _launch_site(role: str, trace: Trace, index: int, layers: Mapping[int, str]) -> Site:
    launch = trace.launches[index]
    stack, operation = trace.origin(launch)
    layer = layers.get((trace.forward_of(launch) or launch).module, "")
    return stacks.site_of(role, stack, operation, _stream_label(trace, launch.stream), layer)


def _stream_label(trace: Trace, stream: int) -> str:
    handle = trace.handles[stream]
    if handle is None:
        return "stream inside the operator"
    if handle == 0:
        return "default stream"
    return f"side stream {sum(map(bool, trace.handles[: stream + 1]))}"


def _fix(race: Race, sites: Sequence[Site], streams: Mapping[int, str]) -> str:
    first, second = location(sites[0]), location(sites[1])
    trace, window = race.trace, race.window
    late = trace.launches[window.late]
    if race.kind != "stream-race":
        return host_fix(race.kind, sites[0], sites[1], may_block=late.work is not Work.GRAPH)
    if is_collective(sites[0]):
        return collective_fix(sites[0], sites[1])
    awaited = _stream_name(trace, late.stream, streams)
    if race.memory_reused:
        return reuse_fix(sites[0], awaited)
    overtaker = trace.launches[window.overtaker or 0]
    if overtaker.stream == late.stream or trace.handles[overtaker.stream] is None:
        return (
            f"The operator at {second} works on a stream of its own, which must first\n"
            f"wait_stream for the current one. If it is not yours, call\n"
            f"torch.cuda.current_stream().synchronize() just before it."
        )
    if trace.handles[late.stream] is None:
        return f"The operator at {first} must make the current stream wait_stream for its own."
    waiter = _stream_name(trace, overtaker.stream, streams)
    fix = wait_fix(sites[0], sites[1], waiter, awaited)
    before = trace.launches[window.late - 1] if window.late else None
    if before is not None and before.stream == late.stream and window.late in trace.records:
        fix += f"\nAn event is recorded just before {first}. If that is the one waited for, "
        fix += "record it after that line."
    return fix


def host_fix(kind: str, copy: Site, access: Site, may_block: bool = True) -> str:
    first, second = location(copy), location(access) if access.line else "writing there again"
    drop = f"Drop non_blocking=True at {first}.\n" if may_block else ""
    if kind == "early-host-write":
        return (
            f"{drop}To keep the overlap, use a new pinned tensor, or "
            f"record an event after that upload\nand call event.synchronize() before {second}."
        )
    return (
        f"{drop}To keep the overlap, record an event after {first}\nand call "
        f"event.synchronize() before {second}."
    )


def collective_fix(late: Site, early: Site) -> str:
    return f"Call wait() on the work that {location(late)} returns, before {location(early)}."


def reuse_fix(late: Site, stream: str) -> str:
    return (
        f"Before freeing a tensor that {location(late)} uses, "
        "tell the allocator about that stream:\n"
        f"tensor.record_stream({stream})"
    )


def wait_fix(late: Site, early: Site, waiter: str, awaited: str) -> str:
    return f"Between {location(late)} and {location(early)}:\n{waiter}.wait_stream({awaited})"


def is_collective(site: Site) -> bool:
    return any(frame.file.endswith("distributed_c10d.py") for frame in site.stack)


def _stream_name(trace: Trace, stream: int, known: Mapping[int, str]) -> str:
    handle = trace.handles[stream]
    if handle == 0:
        return "torch.cuda.default_stream()"
    return known.get(handle or 0) or _stream_label(trace, stream).replace(" ", "_")
