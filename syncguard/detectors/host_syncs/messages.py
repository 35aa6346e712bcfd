"""Builds the finding for the host syncs at one source line."""

from __future__ import annotations

from collections.abc import Sequence

from syncguard.base import stacks
from syncguard.detectors.host_syncs import causes
from syncguard.findings import Finding, Site
from syncguard.replay.plan import Wait

HIDES_A_RACE, NO_RACE, NOT_TESTED = "hides a race", "no race within this step", "not tested"


def sync_finding(
    line: list[tuple[Site, Wait]], step_seconds: float, timed: Sequence[Wait] = ()
) -> Finding:
    """Return the finding for one line's host syncs, in a step that took `step_seconds`.

    `timed` holds the same syncs as measured in a real step. Their times are used if there are any,
    since a replay's host is slow and so waits too little.
    """
    timed = timed or [wait for _, wait in line]
    costs = [wait.cost for wait in timed if wait.cost is not None]
    site, longest = max(line, key=lambda pair: pair[1].seconds)
    library = site.library
    cause = causes.cause_of(longest)
    return Finding(
        kind="host-sync",
        message=f"Python waits for the GPU at {stacks.location(library or site)}: {cause.why}.",
        fix="" if library else cause.fix,
        sites=(site,),
        evidence={
            "count": len(line),
            "wait_ms": round(1e3 * sum(wait.seconds for wait in timed), 3),
            **({"cost_ms": round(1e3 * sum(costs), 3)} if costs else {}),
            "step_ms": round(1e3 * step_seconds, 3),
            "cause": cause.why,
            "library": library.package if library else "",
            "library_function": library.function if library else "",
            "verdict": NOT_TESTED,
        },
    )
