"""Lists a step's host syncs by line, and tests whether each one hides a race."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace

from syncguard.base import stacks
from syncguard.base.errors import StepRaised
from syncguard.detectors.host_syncs.messages import HIDES_A_RACE, NO_RACE, NOT_TESTED, sync_finding
from syncguard.detectors.host_syncs.removal import SyncRemoval
from syncguard.detectors.races import delays
from syncguard.detectors.races.detector import race_history
from syncguard.detectors.races.search import RaceHistory, Search
from syncguard.findings import Finding, Site
from syncguard.replay.operator_trace import OperatorTrace
from syncguard.replay.plan import SYNCHRONIZED, Plan, Trace, Wait, Work
from syncguard.replay.replayer import Replayer
from syncguard.runtime.detector import CheckContext, ReplayAnalysis
from syncguard.runtime.loop_state import LoopState
from syncguard.runtime.results import AnalysisResult

_MAX_TESTED = 8
_MAX_TRACES = 16
_REMOVABLE = ("", "_local_scalar_dense", "equal", "_to_copy")


class _Listed:
    """`_Listed` remembers which of a loop's host syncs have been reported.

    It holds their source lines, and the number of syncs in each step that was listed.
    """

    def __init__(self, loop: LoopState) -> None:
        self.counts = {0}
        self.lines: set[tuple[str, int]] = set()


class HostSyncDetector(ReplayAnalysis):
    """This analysis lists a step's host syncs, and replays the step without the longest ones."""

    name, part = "host sync checks", "host-syncs"

    def run(self, check: CheckContext) -> AnalysisResult:
        """Report the step's host syncs by line, unless an earlier listed step had as many syncs.

        A step is not listed twice, since finding the syncs' operators costs a replay.
        """
        listed, normal, hints = check.loop.memory(_Listed), check.normal().trace, check.hints
        is_new = len(normal.waits) not in listed.counts and len(listed.counts) <= _MAX_TRACES
        traced = check.operator_trace(is_new and hints.real_waits is not None)
        if traced is None or not is_new or hints.real_waits is None:
            return AnalysisResult()
        listed.counts.add(len(normal.waits))
        # With every operator watched the host is slower, and so it waits less.
        timed = normal if len(normal.waits) == len(traced.trace.waits) else traced.trace
        by_line: dict[tuple[str, int], list[tuple[Site, Wait]]] = defaultdict(list)
        for wait, timing in zip(traced.trace.waits, timed.waits, strict=True):
            stack, operation = traced.trace.origin(wait)
            site = stacks.site_of("waits", stack, operation, "host")
            if stack and site.innermost_line not in listed.lines:
                by_line[site.innermost_line].append((site, replace(wait, seconds=timing.seconds)))
        listed.lines.update(by_line)
        real = hints.real_waits() if by_line else {}
        step_seconds = check.loop.schedule.step_seconds if real else timed.seconds
        syncs = [
            (sync_finding(line, step_seconds, real.get(place, ())), line)
            for place, line in by_line.items()
        ]
        syncs.sort(key=lambda sync: -sync[0].evidence["wait_ms"])
        return AnalysisResult(tuple(_with_verdicts(check, traced, syncs)))


def _with_verdicts(
    check: CheckContext, traced: OperatorTrace, syncs: list[tuple[Finding, list[tuple[Site, Wait]]]]
) -> Iterator[Finding]:
    """Yield the host syncs' findings, each saying whether it hides a race if that can be tested."""
    replayer, tests_left = check.replayer, _MAX_TESTED
    # A removed sync provokes a correct program, which must not cost it a crash or a hang.
    may_test = check.options.provoke and not traced.opaque and replayer.coordinator.size == 1
    for finding, line in syncs:
        if not (may_test and _can_remove(finding, line)):
            yield finding
        elif not any(_may_protect(wait, traced.trace, replayer) for _, wait in line):
            yield replace(finding, evidence={**finding.evidence, "verdict": NO_RACE})
        elif (tests_left := tests_left - 1) >= 0:
            yield _tested(finding, replayer, check.loop.memory(race_history))
        else:
            yield finding


def _may_protect(wait: Wait, trace: Trace, replayer: Replayer) -> bool:
    """Return whether removing a host sync could let later work in the step overtake earlier work.

    The host can overtake only a copy, and a launch only the work of another stream.
    """
    earlier, later = trace.launches[: wait.position], trace.launches[wait.position :]
    if replayer.method == "operators" or any(
        delays.runs_beside_host(launch, replayer.is_batch) for launch in earlier
    ):
        return True
    return bool(later) and len(trace.handles) > 1


def _can_remove(finding: Finding, line: list[tuple[Site, Wait]]) -> bool:
    site = finding.sites[0]
    return (
        site.library is None
        and stacks.is_users(site.file)
        and all(
            wait.operation in _REMOVABLE and wait.copy is not Work.BLOCKING_UPLOAD
            for _, wait in line
        )
    )


def _tested(finding: Finding, replayer: Replayer, known: RaceHistory) -> Finding:
    """Replay the step without a host sync, and return its finding with whether it hides a race.

    The finding is returned unchanged if the step needs the wait in order to run at all, as it does
    before `elapsed_time`.
    """
    site = finding.sites[0]
    # What varies once the wait is gone says nothing about the real step's noise.
    apart = replace(
        known, noise=deepcopy(known.noise), workarounds=[*known.workarounds], seen=set()
    )
    replayer.alteration = SyncRemoval(site).applied
    try:
        replayer.replay(SYNCHRONIZED, compare=())
        without_sync = replayer.replay(Plan(describe=True), compare=()).trace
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
