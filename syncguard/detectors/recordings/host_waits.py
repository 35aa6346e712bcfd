"""Finds the host syncs in a recording, with their real durations, including those replays miss."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator

from syncguard.base import stacks
from syncguard.cuda.driver_calls import Flag, Kind
from syncguard.cuda.events import Work
from syncguard.cuda.recording import Entry
from syncguard.detectors.host_syncs.messages import sync_finding
from syncguard.detectors.recordings import sync_costs
from syncguard.detectors.recordings.timeline import Timeline
from syncguard.findings import Finding, Site
from syncguard.replay.plan import Wait

_SYNCS = (Kind.SYNC_EVENT, Kind.SYNC_STREAM, Kind.SYNC_ALL)
_NOT_A_WAIT = Flag.OWN | Flag.POLL | Flag.IMPLIED
_NUMBER_BYTES = 8


def _waits(timeline: Timeline, serials: Collection[int]) -> Iterator[tuple[Site, Wait]]:
    """Yield the waits of the loop's own thread, in these steps and after each of them."""
    starts = (each for each in timeline.entries if each.kind == Kind.STEP_START)
    waits = list(_waits_of(timeline, {each.thread for each in starts if each.a in serials}))
    sync_costs.add_costs(timeline, waits)
    for wait in waits:
        if wait.stack and timeline.latest_step(wait.position) in serials:
            yield stacks.site_of("waits", wait.stack, "", "host"), wait


def _waits_of(timeline: Timeline, threads: Collection[int]) -> Iterator[Wait]:
    """Yield the host syncs of the given threads and of autograd's thread.

    Each one's `position` is the index of its entry in the recording.
    """
    latest: dict[int, Entry] = {}
    for index, entry in enumerate(timeline.entries):
        if entry.flags & _NOT_A_WAIT or not (
            entry.thread in threads or entry.flags & Flag.AUTOGRAD
        ):
            continue
        before, latest[entry.thread] = latest.get(entry.thread), entry
        if entry.kind not in _SYNCS:
            continue
        wait = Wait(index, entry.c / 1e9, stack=timeline.stack(index))
        if before is not None and before.stack == entry.stack:
            if before.kind in _SYNCS:
                continue  # the copy itself has waited
            if before.kind == Kind.COPY:
                wait.seconds = (entry.time - before.time) / 1e9
                is_download = before.flags & (Flag.TO_PINNED | Flag.TO_PAGEABLE)
                wait.copy = Work.BLOCKING_DOWNLOAD if is_download else Work.BLOCKING_UPLOAD
                if before.flags & Flag.TO_PINNED and before.c <= _NUMBER_BYTES:
                    wait.operation, wait.is_truth_value = "_local_scalar_dense", before.c == 1
                wait.is_unpinned = bool(before.flags & Flag.FROM_PAGEABLE)
        yield wait


def by_line(timeline: Timeline, serials: Collection[int]) -> dict[Hashable, list[Wait]]:
    """Map each source line to its host syncs in that one of these steps where they cost least.

    Garbage collection, or another process on the host, only ever adds to a cost.
    """
    lines: dict[Hashable, dict[int, list[Wait]]] = defaultdict(lambda: defaultdict(list))
    for site, wait in _waits(timeline, serials):
        if timeline.is_in_step(wait.position):
            lines[site.innermost_line][timeline.latest_step(wait.position)].append(wait)
    return {
        line: min(steps.values(), key=lambda waits: sum(wait.cost or 0 for wait in waits))
        for line, steps in lines.items()
    }


def recurring(
    timeline: Timeline, serials: Collection[int], in_steps: bool, step_seconds: float
) -> list[Finding]:
    """Return a finding for each line that waits in most iterations.

    Lines inside the step count only with `in_steps`, since otherwise a replay lists them.
    """
    lines: dict[tuple[str, int], dict[int, list[tuple[Site, Wait]]]] = defaultdict(dict)
    for site, wait in _waits(timeline, serials):
        if in_steps or not timeline.is_in_step(wait.position):
            by_step = lines[site.innermost_line]
            by_step.setdefault(timeline.latest_step(wait.position), []).append((site, wait))
    often = (each for each in lines.values() if 2 * len(each) > len(serials))
    typical = (sorted(each.values(), key=len)[len(each) // 2] for each in often)
    return [sync_finding(each, step_seconds) for each in typical]
