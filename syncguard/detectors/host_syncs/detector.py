"""Lists a step's host syncs by line, and tests whether each one hides a race."""

from __future__ import annotations

from collections import defaultdict
from copy import deepcopy
from dataclasses import replace

from syncguard.base import stacks
from syncguard.base.errors import StepRaised
from syncguard.detectors.host_syncs import causes
from syncguard.detectors.host_syncs.removal import SyncRemoval
from syncguard.detectors.races.search import RaceHistory, Search
from syncguard.findings import Finding, Site
from syncguard.replay.operator_trace import OperatorTrace
from syncguard.replay.plan import SYNCHRONIZED, Plan, Trace, Wait, Work
from syncguard.replay.replayer import Replayer, nothing

HIDES_A_RACE, NO_RACE, NOT_TESTED = "hides a race", "no race within this step", "not tested"
_MAX_TESTED = 8
_MAX_OPERATOR_TRACES = 16
_REMOVABLE = ("", "_local_scalar_dense", "equal", "_to_copy")


class HostSyncDetector:
    def __init__(self) -> None:
        self._counts = {0}
        self._listed: set[tuple[str, int]] = set()

    def has_news(self, trace: Trace) -> bool:
        """A survey costs a replay, so one is taken only for a number of waits not seen before."""
        return len(trace.waits) not in self._counts and len(self._counts) <= _MAX_OPERATOR_TRACES

    def list(
        self,
        operator_trace: OperatorTrace,
        search: Search,
        replayer: Replayer,
        known: RaceHistory,
        provoke: bool,
    ) -> list[Finding]:
        normal = search.normal.trace
        self._counts.add(len(normal.waits))
        # With every operator watched the host is slower, and so it waits less.
        timed = (
            normal if len(normal.waits) == len(operator_trace.trace.waits) else operator_trace.trace
        )
        by_line: dict[tuple[str, int], list[tuple[Site, Wait]]] = defaultdict(list)
        for wait, timing in zip(operator_trace.trace.waits, timed.waits, strict=True):
            stack, operation = operator_trace.trace.origin(wait)
            site = stacks.site_of("waits", stack, operation, "host")
            if stack and (site.file, site.line) not in self._listed:
                by_line[site.file, site.line].append((site, replace(wait, seconds=timing.seconds)))
        self._listed.update(by_line)
        lines = sorted(by_line.values(), key=lambda line: -sum(w.seconds for _, w in line))
        # A lifted sync provokes a correct program, which must not cost it a crash or a hang.
        may_test = provoke and not operator_trace.opaque and replayer.coordinator.size == 1
        findings, tested = [], 0
        for line in lines:
            finding = _finding(line)
            if may_test and tested < _MAX_TESTED and _can_remove(finding, line):
                finding, tested = _tested(finding, replayer, known), tested + 1
            findings.append(finding)
        return findings


def _finding(line: list[tuple[Site, Wait]]) -> Finding:
    site, longest = max(line, key=lambda pair: pair[1].seconds)
    cause = causes.cause_of(longest, site.source)
    library = causes.library_frame(site.stack)
    return Finding(
        kind="host-sync",
        message=f"Python waits for the GPU at {stacks.where(site)}: {cause.why}.",
        fix="" if library else cause.fix,
        sites=(site,),
        evidence={
            "count": len(line),
            "wait_ms": round(1e3 * sum(wait.seconds for _, wait in line), 3),
            "cause": cause.why,
            "library": stacks.library_of(library.file) if library else "",
            "library_function": library.function if library else "",
            "verdict": NOT_TESTED,
        },
    )


def _can_remove(finding: Finding, line: list[tuple[Site, Wait]]) -> bool:
    return not finding.evidence["library"] and all(
        wait.operation in _REMOVABLE and wait.copy is not Work.BLOCKING_UPLOAD for _, wait in line
    )


def _tested(finding: Finding, replayer: Replayer, known: RaceHistory) -> Finding:
    """A step may need its wait in order to run at all, as it does before `elapsed_time`."""
    site = finding.sites[0]
    # What varies once the wait is gone says nothing about the real step's noise.
    apart = replace(
        known, noise=deepcopy(known.noise), workarounds=[*known.workarounds], seen=set()
    )
    replayer.alteration = SyncRemoval(site).applied
    try:
        replayer.replay(SYNCHRONIZED, compare=nothing)
        without_sync = replayer.replay(Plan(describe=True), compare=nothing).trace
        frames = filter(None, (stacks.innermost(wait.stack) for wait in without_sync.waits))
        if without_sync.raised or (site.file, site.line) in {
            (each.file, each.line) for each in frames
        }:
            return finding
        search = Search(replayer, apart, provoke=True)
        race = search.run()
    except StepRaised:
        if not replayer.survives_errors:
            raise
        return finding
    finally:
        replayer.alteration, replayer.workarounds = None, known.workarounds
    if race is None:
        verdict = NOT_TESTED if search.inconclusive or search.normal.trace.raised else NO_RACE
        return replace(finding, evidence={**finding.evidence, "verdict": verdict})
    return replace(
        finding,
        message=f"{finding.message} Without this wait there is a {race.kind}.",
        fix=f"Keep this wait until the race behind it is fixed. {race.fix}",
        sites=(site, *race.sites),
        evidence={**finding.evidence, "verdict": HIDES_A_RACE, "race": race.kind},
    )
